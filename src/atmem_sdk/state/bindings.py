"""The rules of tool bindings: how they are declared, and what a model may then write."""

from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.state import limits
from atmem_sdk.state.state import State
from atmem_sdk.state.update import MODEL_KEYS, ToolBinding, Update
from atmem_sdk.state.values import quote

_HARVEST_KEYS = ("add", "amend", "sources", "fields", "widen", "lock")


def rebind(state: State[Any], update: Update) -> tuple[ToolBinding, ...]:
    """Return the task's bindings after `unbind` and `bind`. A tool bound again keeps its index."""
    tools = {tool.name: tool for tool in state.tools if tool.name not in update.unbind}
    tools |= {tool.name: tool for tool in update.bind}
    if len(tools) > limits.MAX_TOOLS:
        raise Refused(f"A task has at most {limits.MAX_TOOLS} bound tools.", "limit_exceeded")
    without_step = [name for name, tool in tools.items() if tool.step is None]
    if 0 < len(without_step) < len(tools):
        raise Refused(
            f"The tools {quote(without_step)} are bound without a step, and would finish an item "
            f"before the steps of {quote([name for name in tools if name not in without_step])}. "
            "Give every tool a step, or remove a binding with unbind_tool.",
            "conflict",
        )
    return tuple(tools.values())


def get_model_keys(state: State[Any]) -> tuple[str, ...]:
    """Return the update keys that a model may write. Every binding must allow an exception."""
    if not state.tools:
        return MODEL_KEYS
    denied = {"start", "finish", "reopen", *(["add"] if state.has_supplied_items else [])}
    denied -= set.intersection(*({*tool.allow_model} for tool in state.tools))
    denied.update(_HARVEST_KEYS if "add" in denied else ())
    return tuple(key for key in MODEL_KEYS if key not in denied)


def check_model_update(state: State[Any], update: Update) -> None:
    """Refuse a model's update that would bypass the task's bound tools."""
    allowed = get_model_keys(state)
    if keys := [key for key in MODEL_KEYS if key not in allowed and getattr(update, key)]:
        tools = " or ".join(tool.name for tool in state.tools)
        raise Refused(
            f"You cannot write {quote(keys)} in this task. Call {tools} for each listed item, "
            "and the memory records it.",
            "not_permitted",
        )
    # A model cannot know the outcome of an attempt, so it may not hide one or change its values.
    for id in [*(part.id for part in update.skip), *(part.id for part in update.amend)]:
        record = state.item_records.get(id)
        if record and record.attempt and record.attempt.kind != "reservation":
            raise Refused(
                f"You cannot skip or amend item {quote(id)}: a call for it is running or in "
                "doubt. Go on to another item.",
                "not_permitted",
            )
