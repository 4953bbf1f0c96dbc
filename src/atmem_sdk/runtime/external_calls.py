"""Bound tools that the agent runs itself: a call is checked before it is released to the agent,
and its result is read from the agent's next request."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Sequence
from contextvars import ContextVar
from typing import Any

from msgspec import Struct

from atmem_sdk.errors import Refused
from atmem_sdk.protocol.parse import read_json
from atmem_sdk.protocol.turn import ToolCall
from atmem_sdk.runtime.attempts import verify_item
from atmem_sdk.runtime.flow import Call, run_flow
from atmem_sdk.runtime.json_values import convert_result, convert_to_json, format_text
from atmem_sdk.state import AttemptStart, Failure, State, ToolBinding, Update, Values
from atmem_sdk.state.collection import ATTEMPTED
from atmem_sdk.state.record import Record
from atmem_sdk.state.tool_calls import get_item_id, plan_tool_call
from atmem_sdk.state.update import FailureKind
from atmem_sdk.state.values import quote
from atmem_sdk.task import Task

LEASE_SECONDS = 300.0
"""Nothing renews the lease of a released call, since the agent may have died."""
AGENT_LOOP: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("agent_loop", default=None)
"""The event loop of an async agent, on which an async `verify` must run."""

_MAX_REPORTED_CALLS = 20
_DECLARED_FAILURES: dict[str, FailureKind] = {
    "RetryableItemError": "retryable",
    "PermanentItemError": "permanent",
}
_NO_ERROR = re.compile(r"""["']errors?["']\s*:\s*(?:null|None|[Ff]alse|\[\]|""|'')""")
_ERROR_WORDS = re.compile(
    r"error|exception|traceback|fail|timeout|timed out|refus|denied|declin|reject|cancel"
    r"""|unable|could not|cannot|["'](?:ok|success)["']\s*:\s*false""",
    re.IGNORECASE,
)


class ToolResult(Struct, frozen=True):
    """The agent's answer to a call.

    Attributes:
        call: The call itself, if the request repeats it. Not every provider's IDs are unique.
    """

    call_id: str
    text: str
    is_error: bool = False
    call: ToolCall | None = None


def parse_arguments(call: ToolCall) -> Values:
    """Return a call's arguments as JSON values. Raises `Refused` unless they are an object."""
    subject, raw_arguments = f"The arguments of {call.name}", call.arguments
    try:
        arguments = convert_to_json(
            read_json(raw_arguments or "{}", subject)
            if isinstance(raw_arguments, str)
            else raw_arguments
        )
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise Refused(f"{subject} must be a JSON object.", "invalid_reply")
    return arguments


def begin_calls(task: Task[Any], calls: Sequence[ToolCall]) -> str | None:
    """Start an attempt for each call of a bound tool, or for none.

    Returns:
        None if the calls may run. Otherwise, what to tell the model.
    """
    task.releasing_runs.add(task.run)
    problems: list[str] = []
    in_doubt_ids: list[str] = []

    def build_update(state: "State[Any]", now: float) -> Update:
        problems.clear()
        in_doubt_ids.clear()
        plans: dict[str, Update] = {}
        for call in calls:
            if tool := state.get_tool(call.name):
                id = ""
                try:
                    id = get_item_id(tool, arguments := parse_arguments(call))
                    if id in plans:
                        raise Refused(f"Item {quote(id)} has two calls. Make one at a time.")
                    start = AttemptStart(id, LEASE_SECONDS, "external_call", tool.name, call.id)
                    plans[id] = plan_tool_call(state, now, start, arguments, run=task.run).update
                except Refused as refusal:
                    problems.append(str(refusal))
                    in_doubt_ids.extend([id] if refusal.code == "item_in_doubt" else [])
        requests = [request for plan in plans.values() for request in plan.request_approval]
        problems.extend(f"Item {quote(r.id)} now waits for a person's approval." for r in requests)
        starts = [] if problems else [start for plan in plans.values() for start in plan.begin]
        return Update(request_approval=requests, begin=starts)

    task.transact(build_update)
    verdicts = [
        run_flow(verify_item(task, id, None), _run_call) for id in dict.fromkeys(in_doubt_ids)
    ]
    if any(verdict is not None for verdict in verdicts):
        task.transact(build_update)
    return " ".join(problems[:_MAX_REPORTED_CALLS]) or None


def _run_call(call: Call) -> Any:
    """Call a sync or an async `verify` from a worker thread and return its result."""

    async def wait_for(awaitable: Awaitable[Any]) -> Any:
        return await awaitable

    if not inspect.isawaitable(result := call()):
        return result
    if loop := AGENT_LOOP.get():
        return asyncio.run_coroutine_threadsafe(wait_for(result), loop).result()
    return asyncio.run(wait_for(result))


def record_results(task: Task[Any], results: Sequence[ToolResult]) -> None:
    """Settle the released calls that these results answer. A bound function settles its own."""

    def build_update(state: "State[Any]", now: float) -> Update:
        update = Update()
        for result in results:
            record = _find_released_record(state, result)
            if not (record and (attempt := record.attempt)) or record.id in update.attempt_tokens:
                continue
            update.attempt_tokens[record.id] = attempt.token
            if kind := _classify_failure(state.get_tool(attempt.tool), result):
                update.fail.append(Failure(record.id, format_text(result.text), kind))
            else:
                update.finish.append(record.id)
                update.results[record.id] = convert_result(result.text)
        return update

    task.transact(build_update)


def _find_released_record(state: State[Any], result: ToolResult) -> Record | None:
    candidates = state.item_records.iter_by_status(ATTEMPTED)
    if call := result.call:
        if (tool := state.get_tool(call.name)) is None:
            return None
        try:
            named = state.item_records.get(get_item_id(tool, parse_arguments(call)))
        except Refused:
            return None
        candidates = iter([named] if named else [])
    for record in candidates:
        attempt = record.attempt
        if attempt and (attempt.kind, attempt.call_id) == ("external_call", result.call_id):
            return record
    return None


def _classify_failure(tool: ToolBinding | None, result: ToolResult) -> FailureKind | None:
    """Return None for a success. A result that may be an error leaves its item in doubt."""
    opening = result.text.lstrip()[:300]
    prefix = tool.success_prefix if tool else None
    if prefix and result.text.lstrip().startswith(prefix) and not result.is_error:
        return None
    for name, kind in _DECLARED_FAILURES.items():
        if name in opening:
            return kind
    is_unclear = prefix or result.is_error or _ERROR_WORDS.search(_NO_ERROR.sub("", opening))
    return "in_doubt" if is_unclear else None
