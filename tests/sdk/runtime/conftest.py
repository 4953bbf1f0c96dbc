"""Both databases, shared by the tests of a module, and both the sync and the async API."""

import asyncio
import functools
import uuid

import pytest
from benchmarks import postgres as scratch

from atmem_sdk import AsyncTask, Memory, RetryPolicy


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def database_url(request, tmp_path_factory):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path_factory.mktemp('runtime') / 'tasks.db'}"
    else:
        with scratch.create_database(request.getfixturevalue("postgres")) as url:
            yield url


@pytest.fixture(scope="module")
def shared_memory(database_url):
    with Memory(database_url, sync=False) as memory:
        yield memory


@pytest.fixture
def create_task(shared_memory):
    """Creates a task whose items have the IDs "0", "1" and so on. It has no backoff."""

    def create(item_count=3, *, retry_policy=None, item_type=None, **values):
        policy = retry_policy or RetryPolicy(backoff_seconds=0)
        task = shared_memory.task(uuid.uuid4().hex, retry_policy=policy, item_type=item_type)
        rows = [{"number": str(n), "amount": "12.50"} | values for n in range(item_count)]
        task.add_many(rows, id_field="number")
        return task

    return create


@pytest.fixture
def task(create_task):
    return create_task()


@pytest.fixture
def restarted_task(database_url, task):
    """The task as another process sees it, with its own run and its own verifiers."""
    with Memory(database_url, sync=False) as memory:
        yield memory.task(task.name)


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


def make_async(function):
    @functools.wraps(function)
    async def call(*args, **kwargs):
        await asyncio.sleep(0)
        return function(*args, **kwargs)

    return call


@pytest.fixture
def bind_tool(is_async):
    """Binds a function as it is or as a coroutine function, and returns a blocking call."""

    def bind(task, function, **options):
        if not is_async:
            return task.bind_tool(function, id_argument="number", **options)
        if options.get("verify"):
            options["verify"] = make_async(options["verify"])
        binding = AsyncTask(task).bind_tool(make_async(function), id_argument="number", **options)
        tool = asyncio.run(binding)
        return functools.wraps(tool)(lambda *args, **kwargs: asyncio.run(tool(*args, **kwargs)))

    return bind


@pytest.fixture
def run_items(is_async):
    """Runs a blocking handler with threads as workers, or with coroutines."""

    def run(task, handler, **options):
        if is_async:
            return asyncio.run(AsyncTask(task).run_items(handler, **options))
        return task.run_items(handler, **options)

    return run
