"""The adapter's keys in graph state: a fixed-size reference to the task, and the current run."""

from collections.abc import Mapping
from typing import Annotated, Any, NotRequired, TypeAlias, TypedDict

from langgraph.channels import UntrackedValue
from langgraph.graph import MessagesState

from atmem_sdk import StoreError
from atmem_sdk.protocol.turn import Ending

FORMAT_VERSION = 1
UNTRACKED_CHANNEL = UntrackedValue(object, guard=False)

GraphState: TypeAlias = Mapping[str, Any]


class TaskReference(TypedDict):
    """The value of `state["task_memory"]`. Checkpoints store it, so its keys cannot change.

    Attributes:
        format: The format version of this dict.
        task: The name of the task.
        thread: The `thread_id`, if there is one.
        number: The 1-based index of the task among the thread's tasks.
        request: The ID of the user's latest message.
        version: The task's version after the model's last reply.
        once: A random ID for that reply if an item is started, and otherwise None. Each tool call
            of a reply that has an ID runs at most once.
        ending: How the run ended, or None while it continues.
        reason: The model's question, its reason for giving up, or what is open or has failed.
        skipped: At an ending, the number of skipped items and sources.
        failed: At an ending, the number of failed items.
        has_bound_tools: Whether the task had a bound tool after the model's last reply.
        tool_call_sequence: The task's `get_tool_call_sequence()` after the model's last reply.
    """

    format: int
    task: str
    thread: str | None
    number: int
    request: str | None
    version: int
    once: str | None
    ending: Ending | None
    reason: str | None
    skipped: int
    failed: NotRequired[int]
    has_bound_tools: NotRequired[bool]
    tool_call_sequence: NotRequired[int]


def create_reference(
    task_name: str, thread_id: str | None, task_number: int, request_id: str | None
) -> TaskReference:
    """Return the reference for a request that has no model reply yet."""
    return TaskReference(
        format=FORMAT_VERSION,
        task=task_name,
        thread=thread_id,
        number=task_number,
        request=request_id,
        version=0,
        once=None,
        ending=None,
        reason=None,
        skipped=0,
        failed=0,
        has_bound_tools=False,
        tool_call_sequence=0,
    )


def read_reference(state: GraphState) -> TaskReference | None:
    """Return `state["task_memory"]`, or None if it is not set.

    Raises:
        StoreError: Its format is not `FORMAT_VERSION`.
    """
    reference: TaskReference | None = state.get("task_memory") or None
    if reference and reference.get("format") != FORMAT_VERSION:
        raise StoreError(
            f"The graph's task_memory has format {reference.get('format')!r:.20}, and this version "
            f"of atmem-sdk reads format {FORMAT_VERSION}. Upgrade atmem-sdk."
        )
    return reference


def keep_latest(_: Any, new_value: Any) -> Any:
    """Return `new_value`. This reducer lets parallel workers all write the key in one step."""
    return new_value


class TaskState(MessagesState):
    """The state schema of a custom graph. Subclass it to add your own keys."""

    task_memory: NotRequired[Annotated[TaskReference, keep_latest]]
    task_memory_run: NotRequired[Annotated[Any, UNTRACKED_CHANNEL]]
