"""Decides whether a call of a bound tool may run. Bound functions and the adapters share this."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from atmem_sdk.errors import Refused
from atmem_sdk.state import values
from atmem_sdk.state.arguments import are_equal, check_arguments
from atmem_sdk.state.record import Record
from atmem_sdk.state.state import State
from atmem_sdk.state.transitions import REFUSALS
from atmem_sdk.state.update import ApprovalRequest, AttemptStart, ToolBinding, Update
from atmem_sdk.state.values import Values, quote

_EXPLANATIONS = {
    "started": "another call is working on it. Do not call it again.",
    "in_doubt": (
        "an earlier call may already have taken effect, and a person must check that. Do not "
        "call it again."
    ),
    "finished": "it is already finished. Do not call it again.",
    "skipped": "it was skipped. Do not call it again.",
}
"""These replace the general explanations, which suggest updates that a model may not write."""


class ToolCallPlan(Struct, frozen=True, gc=False):
    """An accepted call.

    Attributes:
        update: Starts its attempt, or requests its approval.
        corrections: The item's own spelling of arguments that the call spells differently.
    """

    update: Update
    corrections: Values


def get_item_id(tool: ToolBinding, arguments: Mapping[str, Any]) -> str:
    """Return the ID that a call's JSON arguments name."""
    id = arguments.get(tool.id_argument)
    if type(id) is str and id:
        return id
    if isinstance(id, bool) or not isinstance(id, str | int) or id == "":
        raise Refused(f"{tool.name} needs an item's ID as text in {quote(tool.id_argument)}.")
    return str(id)


def plan_tool_call(
    state: State[Any],
    now: float,
    start: AttemptStart,
    arguments: Values,
    *,
    run: str,
    held_token: int | None = None,
) -> ToolCallPlan:
    """Return the update that lets a call run, or that makes it wait for approval.

    Args:
        state: The current state.
        now: The current time.
        start: The attempt that the call would be.
        arguments: The call's arguments, as JSON values.
        run: The caller's run.
        held_token: The token of an attempt that the caller holds, which the call replaces.

    Raises:
        Refused: The call may not run. With the code `item_in_doubt`, a check may change that.
    """
    id, record, tool = start.id, state.item_records.get(start.id), state.get_tool(start.tool)
    if tool is None:
        raise Refused(f"{start.tool} is no longer bound to this task.", "not_permitted")
    if record is None:
        raise Refused(
            f"No item has the ID {quote(id)[:600]}. Call {tool.name} only for listed items, with "
            "the ID exactly as it is listed.",
            "unknown_item",
        )
    attempt, stage = record.attempt, record.get_stage(run, now)
    is_replacing = attempt is not None and attempt.token == held_token
    if not (is_replacing or stage in ("remaining", "in_doubt")):
        raise _build_stage_refusal(record, tool, run, now)
    if tool.step:
        _check_step(state, record, tool)
    corrections = check_arguments(record, arguments, tool.id_argument)
    if stage == "in_doubt" and not is_replacing:
        raise _build_stage_refusal(record, tool, run, now)
    tokens = {id: attempt.token} if attempt and is_replacing else {}
    if tool.requires_approval and not _check_approval(record, tool, arguments):
        requests = [ApprovalRequest(id, tool.name, arguments | corrections)]
        update = Update(release=[*tokens], request_approval=requests, attempt_tokens=tokens)
    elif tokens:
        update = Update(release=[id], begin=[start], attempt_tokens=tokens)
    else:
        update = Update(begin=[start])
    return ToolCallPlan(update, corrections)


def _build_stage_refusal(record: Record, tool: ToolBinding, run: str, now: float) -> Refused:
    stage = record.get_stage(run, now)
    code, explanation = REFUSALS[stage]
    explanation = _EXPLANATIONS.get(stage) or explanation.format(
        seconds=record.get_remaining_seconds(now)
    )
    return Refused(f"Cannot call {tool.name} for item {quote(record.id)}: {explanation}", code)


def _check_step(state: State[Any], record: Record, tool: ToolBinding) -> None:
    if (next_step := state.get_next_step(record)) == tool.step:
        return
    next_tools = " or ".join(each.name for each in state.tools if each.step == next_step)
    instruction = f" Call {next_tools} next." if next_tools else ""
    if tool.step in dict(record.execution.steps):
        message = f"Item {quote(record.id)} has already finished the step {quote(tool.step)}."
        raise Refused(message + instruction, "step_finished")
    message = f"Item {quote(record.id)} has not finished the step {quote(next_step)}."
    raise Refused(message + instruction, "step_out_of_order")


def _check_approval(record: Record, tool: ToolBinding, arguments: Values) -> bool:
    """Return whether this call is approved. Refuses other arguments than the approved ones."""
    approval = record.execution.approval
    if approval is None or approval.tool != tool.name:
        return False
    approved = values.decode(approval.arguments)
    if not all(are_equal(approved.get(k), arguments.get(k)) for k in approved | arguments):
        raise Refused(
            f"{tool.name} was approved for item {quote(record.id)} with the arguments "
            f"{quote(approved)[:2000]}. Call it with exactly those.",
            "argument_mismatch",
        )
    return True
