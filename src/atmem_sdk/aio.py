"""Async versions of `Memory` and `Task`. Each call runs its sync version on a worker thread."""

import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    overload,
)

from atmem_sdk.memory import CopyResult, Location, Memory
from atmem_sdk.runtime.agent_handler import AgentHandler
from atmem_sdk.runtime.item_runner import ItemRunner
from atmem_sdk.runtime.options import BindOptions, RunOptions
from atmem_sdk.runtime.report import RunReport
from atmem_sdk.state import Entry, Item, State, Values
from atmem_sdk.task import Task
from atmem_sdk.worker import run_in_thread

if TYPE_CHECKING:
    from pydantic import BaseModel

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")
M = TypeVar("M", bound="BaseModel")


def _wrap_task_method(
    method: Callable[Concatenate[Task[Any], P], R],
) -> Callable[Concatenate["AsyncTask[Any]", P], Coroutine[Any, Any, R]]:
    @functools.wraps(method)
    async def wrapper(self: "AsyncTask[Any]", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await run_in_thread(functools.partial(method, self.sync, *args, **kwargs))

    return wrapper


def _wrap_memory_method(
    method: Callable[Concatenate[Memory, P], R],
) -> Callable[Concatenate["AsyncMemory", P], Coroutine[Any, Any, R]]:
    @functools.wraps(method)
    async def wrapper(self: "AsyncMemory", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await run_in_thread(lambda: method(self._get_memory(), *args, **kwargs))

    return wrapper


class AsyncTask(Generic[T]):
    """The async version of `Task`. A cancelled call may still have been applied.

    Attributes:
        sync: The underlying `Task`.
    """

    def __init__(self, task: Task[T]) -> None:
        self.sync, self.name, self.uid = task, task.name, task.uid
        self.run, self.actor = task.run, task.actor

    @property
    def last_view_id(self) -> tuple[int, float] | None:
        return self.sync.last_view_id

    @property
    def worker_id(self) -> int:
        return self.sync.worker_id

    history = _wrap_task_method(Task.history)
    now = _wrap_task_method(Task.now)
    blockers = _wrap_task_method(Task.blockers)
    add = _wrap_task_method(Task.add)
    add_many = _wrap_task_method(Task.add_many)
    amend = _wrap_task_method(Task.amend)
    renew = _wrap_task_method(Task.renew)
    start = _wrap_task_method(Task.start)
    finish = _wrap_task_method(Task.finish)
    fail = _wrap_task_method(Task.fail)
    retry_failed = _wrap_task_method(Task.retry_failed)
    approve_item = _wrap_task_method(Task.approve_item)
    reject_item = _wrap_task_method(Task.reject_item)
    unbind_tool = _wrap_task_method(Task.unbind_tool)
    skip = _wrap_task_method(Task.skip)
    reopen = _wrap_task_method(Task.reopen)
    resolve = _wrap_task_method(Task.resolve)
    complete = _wrap_task_method(Task.complete)
    update = _wrap_task_method(Task.update)
    transact = _wrap_task_method(Task.transact)
    record_tool_call = _wrap_task_method(Task.record_tool_call)
    pause_tool_call = _wrap_task_method(Task.pause_tool_call)
    get_tool_call_sequence = _wrap_task_method(Task.get_tool_call_sequence)
    view = _wrap_task_method(Task.view)
    observe = _wrap_task_method(Task.observe)

    # These return the item type, which a type checker cannot follow through `_wrap_task_method`.

    async def state(self) -> State[T]:
        return await run_in_thread(lambda: self.sync.state)

    async def at(self, version: int) -> State[T]:
        return await run_in_thread(self.sync.at, version)

    async def in_doubt(self) -> list[Item[T]]:
        return await run_in_thread(self.sync.in_doubt)

    async def list_failed(self) -> list[Item[T]]:
        return await run_in_thread(self.sync.list_failed)

    async def list_awaiting_approval(self) -> list[Item[T]]:
        return await run_in_thread(self.sync.list_awaiting_approval)

    async def bind_tool(
        self, function: Callable[..., R], *, id_argument: str, **options: Unpack[BindOptions]
    ) -> Callable[..., R]:
        bind = self.sync.bind_tool
        return await run_in_thread(lambda: bind(function, id_argument=id_argument, **options))

    async def run_items(
        self, handler: Callable[[Item[T]], Any] | AgentHandler, **options: Unpack[RunOptions]
    ) -> RunReport:
        return await ItemRunner(self.sync, handler, options).arun()

    async def claim(self, *, lease: float = 300, key: str | None = None) -> Item[T] | None:
        return await run_in_thread(self.sync.claim, lease=lease, key=key)

    async def iter_history(self, after: int = 0, **options: Any) -> AsyncIterator[Entry]:
        entries = await run_in_thread(lambda: self.sync.iter_history(after, **options))
        while entry := await run_in_thread(lambda: next(entries, None)):
            yield entry

    async def export(self) -> list[bytes]:
        return await run_in_thread(lambda: list(self.sync.export()))

    async def fork(self, name: str, *, version: int | None = None) -> "AsyncTask[T]":
        return AsyncTask(await run_in_thread(self.sync.fork, name, version=version))

    def pin_worker(self) -> "AsyncTask[T]":
        return AsyncTask(self.sync.pin_worker())

    def new_run(self) -> "AsyncTask[T]":
        return AsyncTask(self.sync.new_run())


class AsyncMemory:
    """The async version of `Memory`, with the same arguments. It connects on first use."""

    def __init__(self, database: Location, **options: Any) -> None:
        self.namespace: str = options.get("namespace", "default")
        self._open_memory: Callable[[], Memory] = functools.partial(Memory, database, **options)
        self._memory: Memory | None = None
        self._lock = threading.Lock()

    def in_namespace(self, namespace: str) -> "AsyncMemory":
        other = AsyncMemory(":memory:", namespace=namespace)
        other._open_memory = lambda: self._get_memory().in_namespace(namespace)
        return other

    def _get_memory(self) -> Memory:
        with self._lock:
            self._memory = self._memory or self._open_memory()
            return self._memory

    @overload
    async def task(self, name: str, *, item_type: type[M], **options: Any) -> AsyncTask[M]: ...

    @overload
    async def task(
        self, name: str, *, item_type: None = None, **options: Any
    ) -> AsyncTask[Values]: ...

    async def task(self, name: str, **options: Any) -> AsyncTask[Any]:
        return AsyncTask(await run_in_thread(lambda: self._get_memory().task(name, **options)))

    async def restore(self, lines: Iterable[bytes], **options: Any) -> AsyncTask[Values]:
        return AsyncTask(await run_in_thread(lambda: self._get_memory().restore(lines, **options)))

    tasks = _wrap_memory_method(Memory.tasks)
    prune = _wrap_memory_method(Memory.prune)
    delete = _wrap_memory_method(Memory.delete)
    assign_request = _wrap_memory_method(Memory.assign_request)
    find_request = _wrap_memory_method(Memory.find_request)
    list_requests = _wrap_memory_method(Memory.list_requests)
    delete_requests = _wrap_memory_method(Memory.delete_requests)
    create_token = _wrap_memory_method(Memory.create_token)
    create_initial_token = _wrap_memory_method(Memory.create_initial_token)
    revoke_token = _wrap_memory_method(Memory.revoke_token)
    find_token = _wrap_memory_method(Memory.find_token)
    list_tokens = _wrap_memory_method(Memory.list_tokens)
    list_namespaces = _wrap_memory_method(Memory.list_namespaces)
    check_tasks = _wrap_memory_method(Memory.check_tasks)
    grant_access = _wrap_memory_method(Memory.grant_access)
    check_connection = _wrap_memory_method(Memory.check_connection)
    get_database_name = _wrap_memory_method(Memory.get_database_name)
    get_schema_revision = _wrap_memory_method(Memory.get_schema_revision)

    async def copy_tasks(self, target: "AsyncMemory", **options: Any) -> list[CopyResult]:
        return await run_in_thread(
            lambda: self._get_memory().copy_tasks(target._get_memory(), **options)
        )

    async def copy_tokens(self, target: "AsyncMemory", **options: Any) -> list[CopyResult]:
        return await run_in_thread(
            lambda: self._get_memory().copy_tokens(target._get_memory(), **options)
        )

    async def close(self) -> None:
        if self._memory:
            await run_in_thread(self._memory.close)

    async def __aenter__(self) -> Self:
        await run_in_thread(self._get_memory)
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
