"""The items that the current handler of `run_items` holds, as bound tools see them."""

from contextvars import ContextVar
from typing import Any

from atmem_sdk.runtime.leases import HeldAttempt
from atmem_sdk.task import Task


class WorkerScope:
    """The batch that one worker of a run is handling. The worker reuses it for each batch.

    Attributes:
        ids: The batch. A bound tool refuses other items.
        attempts: The attempts that the worker still holds, by ID. A bound tool replaces one with
            its own.
        advanced_ids: The items of which a bound tool has finished a step.
        errors: The unexpected exceptions of the batch.
    """

    def __init__(self, task: Task[Any]) -> None:
        self.task = task
        self.reset([])

    def reset(self, attempts: list[HeldAttempt]) -> None:
        """Begin a batch."""
        self.attempts = {attempt.id: attempt for attempt in attempts}
        self.ids = frozenset(self.attempts)
        self.advanced_ids: set[str] = set()
        self.errors: list[BaseException] = []


CURRENT_SCOPE: ContextVar[WorkerScope | None] = ContextVar("scope", default=None)


def get_scope(task: Task[Any]) -> WorkerScope | None:
    """Return the scope of the calling handler, if it is handling items of `task`."""
    scope = CURRENT_SCOPE.get()
    if scope is None or not scope.ids:
        return None
    other = scope.task
    is_same = (other.uid, other.namespace, other.name) == (task.uid, task.namespace, task.name)
    return scope if is_same else None
