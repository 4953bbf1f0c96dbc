"""The names of a conversation thread's tasks: `thread`, `thread#2`, `thread#3` and so on."""

import re

_TASK_NAME = re.compile(r"((?:[^#]|##)+)(?:#([^#]+))?")


def format_task_name(thread_id: str, suffix: int | str) -> str:
    """Return the name of a thread's task. `suffix` is the task's number, from 1."""
    # Without the escape, the thread "a#2" would share a task with the thread "a".
    escaped_id = thread_id.replace("#", "##")
    return escaped_id if suffix == 1 else f"{escaped_id}#{suffix}"


def split_task_name(task_name: str) -> tuple[str, str | None] | None:
    """Return the thread ID and the suffix in `task_name`, or None if it does not have that form."""
    match = _TASK_NAME.fullmatch(task_name)
    return (match[1].replace("##", "#"), match[2]) if match else None


def parse_task_name(task_name: str) -> tuple[str, int] | None:
    """Return the thread ID and the task number, or None if `task_name` is not a thread's task."""
    match split_task_name(task_name):
        case thread_id, None:
            return thread_id, 1
        case thread_id, str(suffix) if re.fullmatch("[2-9]|[1-9][0-9]{1,17}", suffix):
            return thread_id, int(suffix)
    return None
