"""Handlers for `fork()`, so that both processes can keep using an open `Memory`."""

import os
import threading
import weakref
from typing import Protocol


class Pausable(Protocol):
    def pause(self) -> None: ...
    def resume(self, *, in_child: bool) -> None: ...


class LockOwner(Protocol):
    lock: threading.RLock


PAUSE_DURING_FORK: weakref.WeakSet[Pausable] = weakref.WeakSet()
RESET_LOCK_IN_CHILD: weakref.WeakSet[LockOwner] = weakref.WeakSet()
"""A thread that holds one of these locks at a fork does not exist in the child to release it."""

_fork_lock = threading.Lock()
_paused: list[Pausable] = []


def _pause_before_fork() -> None:
    _fork_lock.acquire()
    _paused[:] = PAUSE_DURING_FORK
    for resource in _paused:
        resource.pause()


def _resume_after_fork(*, in_child: bool) -> None:
    while _paused:
        _paused.pop().resume(in_child=in_child)
    for owner in RESET_LOCK_IN_CHILD if in_child else ():
        owner.lock = threading.RLock()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_before_fork,
        after_in_parent=lambda: _resume_after_fork(in_child=False),
        after_in_child=lambda: _resume_after_fork(in_child=True),
    )
