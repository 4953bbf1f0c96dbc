"""Tracks the calls of tools that are not bound, by the items that their arguments name.

Without a binding, nothing says which call has the effect. A call that names an item therefore only
starts it, and the model still has to finish it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from atmem_sdk.protocol.instructions import TOOL_NAME
from atmem_sdk.protocol.turn import ToolCall
from atmem_sdk.state import State
from atmem_sdk.state.record import Record
from atmem_sdk.state.values import quote
from atmem_sdk.task import Task


class CallTracker:
    """The latest call for each item in one run, which the model may not simply repeat.

    Another call for the item in between, such as a check, allows the repeat. So does a `reopen`.
    """

    def __init__(self, task: Task[Any]) -> None:
        self._task = task
        self._latest_calls: dict[str, object] = {}

    def find_repeated_ids(self, calls: Sequence[ToolCall]) -> list[str] | None:
        """Return the items that the calls name, if every call is a repeat."""
        state, ids = self._task.state if self._latest_calls else None, []
        for call in calls:
            record = _find_named_record(state, call) if state else None
            if (
                not record
                or _is_open(record)
                or self._latest_calls.get(record.id) != _identify_call(call, record)
            ):
                return None
            ids.append(record.id)
        return ids or None

    def release_calls(
        self, state: State[Any], calls: Sequence[ToolCall]
    ) -> tuple[State[Any], dict[int, str]]:
        """Start the open items that the calls name.

        Returns:
            The new state, and the answer to each call that must not run, by its index.
        """
        records = filter(None, (_find_named_record(state, call) for call in calls))
        if ids := list(dict.fromkeys(record.id for record in records if _is_open(record))):
            self._task.observe({"start": ids})
            state = self._task.state
        answers = {}
        for index, call in enumerate(calls):
            if record := _find_named_record(state, call):
                identity = _identify_call(call, record)
                if self._latest_calls.get(record.id) == identity:
                    answers[index] = describe_repeat([record.id])
                self._latest_calls[record.id] = identity
        return state, answers


def describe_repeat(ids: list[str]) -> str:
    """Return what to tell a model that repeats its latest call for each of these items."""
    return (
        f"Not run: you have made this call already. If it worked, call {TOOL_NAME} with "
        f"{quote({'finish': list(dict.fromkeys(ids))})}. To repeat it on purpose, reopen the item."
    )


def _find_named_record(state: State[Any], call: ToolCall) -> Record | None:
    """Return the item that a call's text arguments name, if there is exactly one."""
    values = call.arguments.values() if isinstance(call.arguments, Mapping) else ()
    ids = {value for value in values if isinstance(value, str) and state.item_records.get(value)}
    return state.item_records.get(ids.pop()) if len(ids) == 1 else None


def _is_open(record: Record) -> bool:
    return record.get_stage("", 0.0) == "remaining"


def _identify_call(call: ToolCall, record: Record) -> object:
    return call.name, call.arguments, record.execution.last_token
