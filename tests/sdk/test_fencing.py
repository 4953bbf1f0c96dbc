"""Claims and fencing between the threads, coroutines and processes of one or several Memory."""

import asyncio
import multiprocessing
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import get_args

import pytest

from atmem_sdk import AsyncTask, Memory, Refused
from atmem_sdk.errors import RefusalCode

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@contextmanager
def open_thread_worker(task):
    with ThreadPoolExecutor(1) as executor:
        yield lambda name, *args, **kwargs: executor.submit(
            getattr(task, name), *args, **kwargs
        ).result()


@contextmanager
def open_coroutine_worker(task):
    async def serve_calls():
        while call := await calls.get():
            name, args, kwargs = call
            try:
                results.put_nowait(await getattr(AsyncTask(task), name)(*args, **kwargs))
            except Refused as refusal:
                results.put_nowait(refusal)

    def call_method(name, *args, **kwargs):
        calls.put_nowait((name, args, kwargs))
        return raise_if_refused(runner.run(results.get()))

    calls, results = asyncio.Queue(), asyncio.Queue()
    with asyncio.Runner() as runner:
        server = runner.get_loop().create_task(serve_calls())
        yield call_method
        server.cancel()


@contextmanager
def open_forked_worker(task):
    def serve_calls():
        while call := child_end.recv():
            name, args, kwargs = call
            try:
                child_end.send(getattr(task, name)(*args, **kwargs))
            except Refused as refusal:
                child_end.send(refusal)

    def call_method(name, *args, **kwargs):
        parent_end.send((name, args, kwargs))
        assert parent_end.poll(60)
        return raise_if_refused(parent_end.recv())

    parent_end, child_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=serve_calls, daemon=True)
    process.start()
    yield call_method
    parent_end.send(None)
    process.join(60)


def open_run_worker(task):
    return open_thread_worker(task.new_run())


def raise_if_refused(result):
    if isinstance(result, Refused):
        raise result
    return result


@pytest.fixture
def task(memory):
    task = memory.task("refunds")
    task.add({}, id="r0")
    return task


@pytest.fixture(
    params=[open_thread_worker, open_coroutine_worker, open_forked_worker, open_run_worker]
)
def workers(request, task):
    """Two functions that each call a method of `task` as one worker."""
    with ExitStack() as stack:
        yield [stack.enter_context(request.param(task)) for _ in range(2)]


def get_refusal_code(function, *args, **kwargs):
    with pytest.raises(Refused) as caught:
        function(*args, **kwargs)
    return caught.value.code


def test_a_superseded_worker_cannot_change_the_item_and_its_finish_is_late(task, workers):
    stale_worker, current_worker = workers
    stale_item = stale_worker("claim", lease=0.001)
    time.sleep(0.01)
    task.resolve("r0", done=False)
    assert current_worker("claim").attempt_token == stale_item.attempt_token + 1
    for _ in ("while it is claimed", "after it is finished"):
        state = task.state
        for call in (
            ("skip", "r0", "x"),
            ("reopen", "r0", "x"),
            ("fail", "r0", "x"),
            ("renew", "r0"),
        ):
            for token in (None, stale_item.attempt_token):
                code = get_refusal_code(stale_worker, *call, attempt_token=token)
                assert code == "attempt_superseded"
        assert task.state == state and task.claim() is None
        current_worker("finish", "r0")
    assert not task.state.items["r0"].late
    stale_worker("finish", "r0")
    assert (task.state.items["r0"].status, task.state.items["r0"].late) == ("finished", True)


def test_a_start_and_a_claim_key_belong_to_one_worker(task, workers):
    first_worker, second_worker = workers
    task.add_many([{"id": "r1"}, {"id": "r2"}], id_field="id")
    first_worker("start", "r0")
    first_worker("start", "r0")
    assert get_refusal_code(second_worker, "start", "r0") in ("item_held", "item_in_doubt")
    assert first_worker("claim", key="poll-1") == first_worker("claim", key="poll-1")
    assert get_refusal_code(second_worker, "claim", key="poll-1") == "key_reused"
    task.skip("r1", "cancelled")
    assert get_refusal_code(first_worker, "claim", key="poll-1") == "attempt_superseded"


def test_a_pinned_handle_is_one_worker_on_any_thread(task):
    pinned = task.pin_worker()
    with open_thread_worker(pinned) as worker:
        assert worker("claim", key="poll-1") == pinned.claim(key="poll-1")


def test_a_token_hands_a_claim_to_another_process(task, db):
    token = task.claim().attempt_token
    with Memory(db) as other_memory:
        other_task = other_memory.task(task.name)
        assert get_refusal_code(other_task.fail, "r0", "declined") == "item_held"
        assert get_refusal_code(other_task.finish, "r0", attempt_token=9) == "attempt_superseded"
        other_task.renew("r0", attempt_token=token)
        other_task.finish("r0", result={"receipt": 7}, attempt_token=token)
    item = task.state.items["r0"]
    assert (item.result, item.late) == ({"receipt": 7}, False)


def test_two_claims_of_one_item_that_pool_threads_finish_are_flagged_as_late(task):
    task.claim(lease=0.001)
    time.sleep(0.01)
    task.resolve("r0", done=False)
    task.claim()
    for _ in range(2):
        with open_thread_worker(task) as worker:
            worker("finish", "r0")
    assert task.state.items["r0"].late


def test_an_operator_s_action_is_refused_only_if_its_item_has_changed(task):
    operator, seen_version = task.new_run(), task.state.version
    task.add({}, id="r1")
    task.finish(task.claim().id)
    code = get_refusal_code(operator.reopen, "r0", "unpaid", expected_version=seen_version)
    assert code == "version_conflict"
    operator.skip("r1", "duplicate", expected_version=seen_version + 1)
    operator.reopen("r0", "bounced", expected_version=task.state.version)
    assert [item.status for item in task.state.items.values()] == ["remaining", "skipped"]


def test_every_refusal_code_is_documented():
    page = (Path(__file__).parents[2] / "docs/concepts.md").read_text()
    documented_codes = re.findall(r"^\| `([a-z_]+)` \|", page, re.MULTILINE)
    assert tuple(documented_codes) == get_args(RefusalCode)


def test_an_empty_keyed_claim_writes_nothing(task):
    task.finish("r0")
    version = task.state.version
    assert (task.claim(key="poll-1"), task.state.version) == (None, version)


def test_a_reopened_claim_goes_behind_the_other_items(task):
    task.add({}, id="r1")
    task.reopen(task.claim().id, "account is closed")
    assert [task.claim().id, task.claim().id] == ["r1", "r0"]


@pytest.mark.parametrize(
    ("method_name", "outcome"), [("skip", "some_skipped"), ("fail", "some_failed")]
)
def test_a_complete_task_s_outcome_shows_what_was_not_finished(task, method_name, outcome):
    getattr(task, method_name)("r0", "gateway timeout")
    assert task.state.outcome == "incomplete"
    task.complete()
    assert task.state.outcome == outcome
    task.reopen("r0", "try again")
    task.update({"finish": ["r0"], "complete": True})
    assert task.state.outcome == "all_finished"
