"""The identities that an entry records: its run, and its worker within that run."""

import asyncio
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

R = TypeVar("R")
P = ParamSpec("P")

WORKER: ContextVar[int] = ContextVar("worker", default=0)
"""Set where the calls of one worker arrive on many threads."""

_thread_state = threading.local()
_coroutine_ids: weakref.WeakKeyDictionary[asyncio.Task[Any], int] = weakref.WeakKeyDictionary()


def create_run_id() -> str:
    return secrets.token_urlsafe(9)


def create_worker_id() -> int:
    """Return a random ID. Native thread IDs repeat, over time and between containers."""
    return 2 + secrets.randbits(32)


def _reset_worker_id() -> None:
    vars(_thread_state).clear()
    WORKER.set(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_worker_id)


def get_worker_id() -> int:
    """Return the ID of the calling asyncio task or thread. A forked child has its own."""
    # `get_running_loop` raises on every synchronous write, which takes ten times as long.
    if (loop := asyncio._get_running_loop()) and (coroutine := asyncio.current_task(loop)):
        if coroutine not in _coroutine_ids:
            _coroutine_ids[coroutine] = create_worker_id()
        return _coroutine_ids[coroutine]
    worker_id: int = WORKER.get() or getattr(_thread_state, "worker_id", 0)
    if not worker_id:
        worker_id = _thread_state.worker_id = create_worker_id()
    return worker_id


def run_in_thread(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[R]:
    """Call `function` on a thread of the default executor, as the calling coroutine's worker."""
    return run_in_executor(None, partial(function, *args, **kwargs))


def run_in_executor(executor: Executor | None, function: Callable[[], R]) -> asyncio.Future[R]:
    """Like `run_in_thread`, with a given executor."""
    context = copy_context()
    context.run(WORKER.set, get_worker_id())
    return asyncio.get_running_loop().run_in_executor(executor, context.run, function)
