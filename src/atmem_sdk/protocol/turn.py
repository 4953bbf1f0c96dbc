"""The decision of a turn: what becomes of a model's reply. It does no I/O.

The episode loop and every adapter first apply the reply's update, and then call `decide_turn`.
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from atmem_sdk.errors import Refused
from atmem_sdk.protocol.item_prompt import describe_tool_calls
from atmem_sdk.protocol.parse import Dialect, read_json
from atmem_sdk.protocol.reply import ScannedReply
from atmem_sdk.state import State, Update
from atmem_sdk.state.collection import ATTEMPTED, AWAITING_APPROVAL, FAILED
from atmem_sdk.state.values import quote

RawUpdate: TypeAlias = str | Mapping[str, Any]
"""An update as a model wrote it: JSON text, or a tool call's parsed arguments."""
Intent: TypeAlias = Literal["act", "stop", "give_up"]
Ending: TypeAlias = Literal["done", "failed", "paused", "gave_up", "incomplete", "refused"]
FeedbackCode: TypeAlias = Literal["refused", "saved", "stop_rejected", "call_refused"]

SAVED = "Saved."
"""The result of a call to the memory tool."""
MAX_STOP_ATTEMPTS = 3
MAX_REFUSED_CALL_REPLIES = 5
MAX_WAIT_SECONDS = 120.0

_REFUSED = "Refused, so nothing was saved and no action was taken."
_CALLS_NOT_RUN = "No tool call in this reply was run. Make the other calls again, without these."
_MAX_LISTED_ITEMS = 10


class ToolCall(Struct, frozen=True):
    """A model's call of one of the agent's tools. `arguments` is JSON text or its value."""

    id: str
    name: str
    arguments: RawUpdate


class ParsedReply(Struct, frozen=True):
    """A reply, independent of its provider's format.

    Attributes:
        text: Its text, including its block if it has one.
        updates: The arguments of its calls to the memory tool, or the memory property's value.
        intent: What its action means, or None if it has no action. Text with no action is then
            a stop, and an update with no text is saved and answered.
        is_truncated: A limit or a filter ended it. Clients close the brackets of truncated
            arguments, so its updates may look complete.
        external_calls: Its calls of tools that the agent runs itself. Those of bound tools are
            checked, and their attempts started, before the reply is released.
    """

    text: str = ""
    updates: Sequence[RawUpdate] = ()
    intent: Intent | None = None
    is_truncated: bool = False
    external_calls: Sequence[ToolCall] = ()


class AppliedReply(Struct, frozen=True):
    """A reply whose update has been applied.

    Attributes:
        text: Its text without the block.
        update: The accepted update, if it had one.
    """

    parsed: ParsedReply
    text: str
    update: Update | None


class TurnSettings(Struct, frozen=True, kw_only=True):
    """The settings that affect a turn's decision.

    Attributes:
        dialect: How the model writes updates.
        guard: Whether to reject a stop while there are blockers. Otherwise that stop is released
            at once, with the ending `incomplete`.
        completes_task: Whether a stop with no blockers marks the task complete.
        max_refusals: The run ends after this many refused replies in a row.
    """

    dialect: Dialect = "delta"
    guard: bool = True
    completes_task: bool = True
    max_refusals: int | None = 3


class TurnCounters(Struct, frozen=True, kw_only=True):
    """What a run's earlier turns contribute to the next decision.

    Attributes:
        refusal_count: Refused replies in a row.
        refused_call_count: Replies in a row with a refused call of a bound tool.
        stop_count: Attempts to stop since `settled_count` last rose.
        settled_count: The maximum number of settled items and sources at any attempt to stop.
    """

    refusal_count: int = 0
    refused_call_count: int = 0
    stop_count: int = 0
    settled_count: int = -1


class TurnDecision(Struct, frozen=True, kw_only=True):
    """What becomes of a reply.

    Attributes:
        counters: The counters for the next turn.
        is_released: Whether the agent may take the reply's action.
        feedback: What to tell the model about a reply that is not released.
        ending: How the run ends, or None if it goes on.
        reason: The refusal, the question, the reason for giving up, or what is open or failed.
        update: An update that must be written for this decision to hold.
        wait_seconds: How long until an item can be attempted, if none can be now.
    """

    counters: TurnCounters = TurnCounters()
    is_released: bool = False
    feedback: str | None = None
    feedback_code: FeedbackCode | None = None
    ending: Ending | None = None
    reason: str | None = None
    update: Update | None = None
    wait_seconds: float = 0.0


def extract_update(reply: ParsedReply, scanned: ScannedReply, dialect: Dialect) -> RawUpdate:
    """Return everything that a reply writes as one update, to be saved or refused together.

    The result is an argument for `Task.observe`: the merged updates, or else the reply's text.

    Raises:
        Refused: The updates are truncated or malformed, or conflict with each other.
    """
    if reply.updates and reply.is_truncated:
        message = "The reply was cut short. Write it again in full, with fewer items."
        raise Refused(message, "invalid_reply")
    block = scanned.body()
    if not reply.updates:
        return "" if block is None else reply.text
    parts = [*([] if block is None else [block]), *reply.updates]
    if len(parts) > 1 and dialect == "snapshot":
        raise Refused("The reply has more than one snapshot. Write just one.", "invalid_reply")
    return _merge_updates(parts)


def decide_turn(
    state: State[Any],
    reply: AppliedReply | Refused,
    counters: TurnCounters,
    settings: TurnSettings,
    now: float = 0.0,
) -> TurnDecision:
    """Decide what becomes of a reply.

    Args:
        state: The task after the reply's update. It is read only if `needs_state` is true.
        reply: The reply, or the refusal of its format or its update.
        counters: From the previous decision of this run.
        settings: The run's settings.
        now: The time by which leases and backoffs run.
    """
    if isinstance(reply, Refused):
        counters = replace(counters, refusal_count=counters.refusal_count + 1)
        return TurnDecision(
            counters=counters,
            feedback=f"{_REFUSED} {reply}",
            feedback_code="refused",
            ending="refused" if counters.refusal_count == settings.max_refusals else None,
            reason=str(reply),
        )
    counters, update = replace(counters, refusal_count=0), reply.update
    if needs_state(reply):
        return _decide_stop(state, counters, settings, now)
    if update and (update.ask or update.give_up):
        ending: Ending = "paused" if update.ask else "gave_up"
        return TurnDecision(ending=ending, reason=update.ask or update.give_up)
    if reply.parsed.intent == "give_up":
        return TurnDecision(is_released=True, ending="gave_up", reason=reply.text)
    if reply.parsed.intent == "act":
        return TurnDecision(counters=replace(counters, refused_call_count=0), is_released=True)
    feedback = f"{SAVED} Go on with the task."
    return TurnDecision(counters=counters, feedback=feedback, feedback_code="saved")


def needs_state(reply: AppliedReply | Refused) -> bool:
    """Return whether a reply is an attempt to stop, which is decided from the current state."""
    if isinstance(reply, Refused) or (reply.update and (reply.update.ask or reply.update.give_up)):
        return False
    is_only_update = reply.update is not None and bool(reply.parsed.updates or not reply.text)
    return reply.parsed.intent == "stop" or (reply.parsed.intent is None and not is_only_update)


def decide_refused_calls(
    state: State[Any], problems: str, counters: TurnCounters, *, has_progress: bool
) -> TurnDecision:
    """Decide what becomes of a reply that would be released but for a call of a bound tool.

    Args:
        state: The current state.
        problems: Why the calls may not run.
        counters: From the previous decision of this run.
        has_progress: The check requested an approval, or settled an item in doubt.
    """
    count = 1 if has_progress else counters.refused_call_count + 1
    if count >= MAX_REFUSED_CALL_REPLIES:
        return TurnDecision(ending="incomplete", reason=state.why_blocked() or problems)
    return TurnDecision(
        counters=replace(counters, refusal_count=0, refused_call_count=count),
        feedback=f"{problems} {_CALLS_NOT_RUN}",
        feedback_code="call_refused",
    )


def _decide_stop(
    state: State[Any], counters: TurnCounters, settings: TurnSettings, now: float
) -> TurnDecision:
    """Apply the completion guard."""
    if (blockers := state.why_blocked()) is None:
        failures = _describe_failures(state)
        update = Update(complete=True) if settings.completes_task else None
        ending: Ending = "failed" if failures else "done"
        return TurnDecision(is_released=True, ending=ending, reason=failures, update=update)
    if not settings.guard:
        return TurnDecision(is_released=True, ending="incomplete", reason=blockers)
    if approvals := _describe_pending_approvals(state):
        return TurnDecision(ending="paused", reason=approvals)
    feedback = blockers
    if state.tools:
        feedback = f"The task is not complete. {describe_tool_calls(state)} for each open item."
    wait_seconds, is_backoff = _find_wait(state, now)
    # Each failure uses one of its item's attempts, so waits for a retry are bounded already.
    counters = counters if is_backoff else _count_stop(state, counters)
    if counters.stop_count >= MAX_STOP_ATTEMPTS:
        return TurnDecision(feedback=feedback, ending="incomplete", reason=blockers)
    return TurnDecision(
        counters=counters,
        feedback=feedback,
        feedback_code="stop_rejected",
        wait_seconds=wait_seconds,
    )


def _count_stop(state: State[Any], counters: TurnCounters) -> TurnCounters:
    collections = state.item_records, state.source_records
    settled_count = sum(len(collection) - collection.remaining_count for collection in collections)
    if settled_count > counters.settled_count:
        return replace(counters, stop_count=1, settled_count=settled_count)
    return replace(counters, stop_count=counters.stop_count + 1)


def _find_wait(state: State[Any], now: float) -> tuple[float, bool]:
    """Return the time until a backoff or a bound call's lease ends, and whether it is a backoff.

    The time is 0 if there is work to do now, or none within `MAX_WAIT_SECONDS`.
    """
    collection = state.item_records
    if state.source_records.remaining_count or next(state.iter_available(now), None):
        return 0.0, False
    requeued = collection.find_next_requeued()
    ends = [(requeued.execution.available_at or now, True)] if requeued else []
    ends += [
        (attempt.expires_at, False)
        for record in collection.iter_by_status(ATTEMPTED)
        if (attempt := record.attempt)
        and attempt.expires_at
        and attempt.expires_at > now
        and not attempt.is_manual
    ]
    end, is_backoff = min(ends, default=(now, False))
    return (end - now, is_backoff) if 0 < end - now <= MAX_WAIT_SECONDS else (0.0, False)


def _describe_pending_approvals(state: State[Any]) -> str | None:
    """Return a sentence for the user if only approvals block the task."""
    count = state.item_records.counts[AWAITING_APPROVAL]
    if count < state.item_records.remaining_count + state.source_records.remaining_count:
        return None
    ids = [
        record.id
        for record in islice(
            state.item_records.iter_by_status(AWAITING_APPROVAL), _MAX_LISTED_ITEMS
        )
    ]
    return f"Items that wait for approval: {count:,}, beginning with {quote(ids)}."


def _describe_failures(state: State[Any]) -> str | None:
    if not state.counts.failed:
        return None
    records = islice(state.item_records.iter_by_status(FAILED), _MAX_LISTED_ITEMS)
    errors = {record.id: (record.execution.error or "")[:200] for record in records}
    return f"Items that failed: {state.counts.failed:,}, beginning with {quote(errors)}."


def _merge_updates(parts: Sequence[RawUpdate]) -> dict[str, Any]:
    what = "The task_memory update"
    merged: dict[str, Any] = {}
    for part in parts:
        data = read_json(part.strip() or "{}", what) if isinstance(part, str) else part
        if not isinstance(data, Mapping):
            raise Refused(f"{what} must be a JSON object.", "invalid_reply")
        for name, value in data.items():
            earlier = merged.get(name)
            if isinstance(earlier, list) and isinstance(value, list):
                merged[name] = earlier + value
            elif earlier is None or earlier is False:
                merged[name] = value
            elif value not in (None, False, earlier):
                raise Refused(
                    f"The reply gives {name!r:.60} twice. Write one update.", "invalid_reply"
                )
    return merged
