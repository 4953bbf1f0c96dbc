"""The assignment of a LangGraph thread's requests to tasks.

A thread's tasks are named `thread`, `thread#2` and so on. The database stores the assignments.
Graph state cannot store them, because a replay restores an earlier state.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from langgraph.types import Command, StateSnapshot

from atmem_adapters.langgraph.task_reference import TaskReference, read_reference
from atmem_sdk import Memory, State, Task, TaskNotFound
from atmem_sdk.thread_names import format_task_name, parse_task_name

_MAX_SCANNED_TASK_NAMES = 50
_MAX_SCANNED_REQUESTS = 100


def _format_fork_id(task_number: int) -> str:
    """Return the request ID under which a fork is stored."""
    return f"fork {task_number}"


class ThreadTasks:
    """The numbered tasks of one thread."""

    def __init__(self, memory: Memory, thread_id: object) -> None:
        self._memory, self._thread_id = memory, str(thread_id)

    def get_task_name(self, task_number: int) -> str:
        return format_task_name(self._thread_id, task_number)

    def find_latest_number(self) -> int:
        """Return the number of the latest request's task."""
        return next(self._iter_assigned_numbers(1), None) or self._find_highest_number()

    def find_next_number(self) -> int:
        """Return the number of the next request's task: one with open work, or an empty one."""
        number = self.find_latest_number()
        while (state := self._load_state(number)).complete and state.active:
            number += 1
        if state.active:
            return number
        candidates = dict.fromkeys(self._iter_assigned_numbers(_MAX_SCANNED_REQUESTS))
        # Restoring a pruned task restores its requests, but not those of the later tasks.
        if (highest_number := self._find_highest_number()) > number:
            candidates[highest_number] = None
        return next((n for n in candidates if self._load_state(n).why_blocked()), number)

    def assign_request(self, request_ids: Sequence[str]) -> int:
        """Return the task number of the request with any of these IDs, assigning it if new."""
        for request_id in request_ids:
            if record := self._memory.find_request(self._thread_id, request_id):
                return record.task_number
        return self._memory.assign_request(self._thread_id, request_ids, self.find_next_number())

    def is_request_superseded(self, request_id: str | None, reference: TaskReference) -> bool:
        """Return whether `reference` was set by a request or a fork that followed `request_id`."""
        reference_ids = reference["request"], _format_fork_id(reference["number"])
        return 0 < self._get_sequence(request_id) < max(map(self._get_sequence, reference_ids))

    def add_fork(self, source_name: str, version: int) -> int:
        """Copy a task at `version` as the thread's latest task, and return the copy's number."""
        number = self.find_latest_number() + 1
        while self._find_task(number):
            number += 1
        source = self._memory.task(source_name, create=False)
        source.fork(self.get_task_name(number), version=version)
        return self._memory.assign_request(self._thread_id, [_format_fork_id(number)], number)

    def _get_sequence(self, request_id: str | None) -> int:
        """Return the request's 1-based index in the thread, or 0 if it is not assigned."""
        record = self._memory.find_request(self._thread_id, request_id) if request_id else None
        return record.sequence if record else 0

    def _iter_assigned_numbers(self, limit: int) -> Iterator[int]:
        """Yield each request's task number, latest first. A fork supersedes all earlier ones."""
        for record in self._memory.list_requests(self._thread_id, limit=limit):
            yield record.task_number
            if record.request_key == _format_fork_id(record.task_number):
                return

    def _find_highest_number(self) -> int:
        """Search by name, since pruning can delete the assignments and leave an open task."""
        first_name = self.get_task_name(0)
        tasks = self._memory.tasks(after=first_name, limit=_MAX_SCANNED_TASK_NAMES)
        parsed_names = filter(None, (parse_task_name(task.name) for task in tasks))
        return max((number for id, number in parsed_names if id == self._thread_id), default=1)

    def _find_task(self, task_number: int) -> Task[Any] | None:
        try:
            return self._memory.task(self.get_task_name(task_number), create=False)
        except TaskNotFound:
            return None

    def _load_state(self, task_number: int) -> State[Any]:
        return task.state if (task := self._find_task(task_number)) else State()


def latest_task(memory: Memory, thread_id: object) -> Task[Any]:
    """Open the task of a thread's latest request.

    Args:
        memory: The memory that stores the thread's tasks.
        thread_id: The `thread_id` in the graph's config.

    Returns:
        The task.

    Raises:
        TaskNotFound: The thread has no task.
    """
    tasks = ThreadTasks(memory, thread_id)
    return memory.task(tasks.get_task_name(tasks.find_latest_number()), create=False)


def next_task(memory: Memory, thread_id: object, **options: Any) -> Task[Any]:
    """Open or create the task that a thread's next request will use.

    Args:
        memory: The memory that stores the thread's tasks.
        thread_id: The `thread_id` in the graph's config.
        **options: Further arguments of `Memory.task`, such as `item_type`.

    Returns:
        The task.
    """
    tasks = ThreadTasks(memory, thread_id)
    task: Task[Any] = memory.task(tasks.get_task_name(tasks.find_next_number()), **options)
    return task


def fork_task(memory: Memory, snapshot: StateSnapshot) -> Command[Any]:
    """Copy a task as it was at a checkpoint, and make the copy the thread's latest task.

    Args:
        memory: The memory that stores the thread's tasks.
        snapshot: The checkpoint, from `get_state` or `get_state_history`.

    Returns:
        The input with which a replay from `snapshot.config` uses the copy.

    Raises:
        TaskNotFound: The checkpoint precedes the first model reply, or its task was deleted.
    """
    reference = read_reference(snapshot.values)
    if reference is None:
        raise TaskNotFound("This checkpoint has no task yet. Choose a later one.")
    tasks = ThreadTasks(memory, reference["thread"])
    number = tasks.add_fork(reference["task"], reference["version"])
    # A fork has no tool-call records, so its pending calls run again.
    changes = {"task": tasks.get_task_name(number), "number": number, "tool_call_sequence": 0}
    return Command(update={"task_memory": {**reference, **changes}})
