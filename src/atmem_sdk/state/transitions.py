"""The state machine of an item, as a table. A test compares the diagram in the docs with it."""

from typing import Literal, TypeAlias

from atmem_sdk.errors import RefusalCode, Refused
from atmem_sdk.state.record import Record, Stage
from atmem_sdk.state.values import quote

Event: TypeAlias = Literal[
    "start",
    "claim",
    "renew",
    "finish",
    "skip",
    "reopen",
    "release",
    "fail",
    "retry",
    "abandon",
    "resolve as done",
    "resolve as not done",
    "request approval for",
    "approve",
    "reject",
]

_OPERATOR_EVENTS: dict[Event, Stage] = {
    "finish": "finished",
    "skip": "skipped",
    "reopen": "remaining",
}
TRANSITIONS: dict[Stage, dict[Event, Stage]] = {
    "remaining": {
        "start": "started",
        "claim": "started",
        **_OPERATOR_EVENTS,
        "resolve as not done": "remaining",
        "fail": "failed",
        "retry": "backoff",
        "release": "remaining",
        "request approval for": "awaiting_approval",
    },
    "started": {
        "start": "started",
        "renew": "started",
        **_OPERATOR_EVENTS,
        "release": "remaining",
        "fail": "failed",
        "retry": "backoff",
        "abandon": "in_doubt",
    },
    "claimed": {"finish": "finished", "skip": "skipped"},
    "in_doubt": {
        "renew": "started",
        **_OPERATOR_EVENTS,
        "resolve as done": "finished",
        "resolve as not done": "remaining",
        "release": "remaining",
        "fail": "failed",
        "retry": "backoff",
        "abandon": "in_doubt",
    },
    "backoff": {**_OPERATOR_EVENTS, "fail": "failed"},
    "awaiting_approval": {**_OPERATOR_EVENTS, "approve": "remaining", "reject": "skipped"},
    "finished": {"finish": "finished", "resolve as done": "finished", "reopen": "remaining"},
    "skipped": {"skip": "skipped", "reopen": "remaining"},
    "failed": {**_OPERATOR_EVENTS, "fail": "failed"},
}
"""The next stage, by current stage and event. An event that a stage does not list is refused."""

REFUSALS: dict[Stage, tuple[RefusalCode, str]] = {
    "remaining": (
        "item_not_started",
        "nobody has started or claimed it. Start, finish or skip it.",
    ),
    "started": ("item_held", "this run is working on it. Finish, skip or reopen it."),
    "claimed": (
        "item_held",
        "another worker has claimed it, for {seconds:,} more seconds. Leave it until then, and "
        "work on a different item.",
    ),
    "in_doubt": (
        "item_in_doubt",
        "it is in doubt: it was tried before and may already be done. Look at the result first, "
        "then finish it if it is done, or reopen it with a reason if it is not.",
    ),
    "backoff": (
        "item_in_backoff",
        "its last attempt failed, and it can be retried in {seconds:,} seconds. Work on a "
        "different item until then.",
    ),
    "awaiting_approval": (
        "item_awaiting_approval",
        "it is waiting for a person's approval. Work on a different item.",
    ),
    "finished": (
        "item_finished",
        "it is already finished. Go on to another item, or reopen it with a reason if it was not "
        "really done.",
    ),
    "skipped": (
        "item_skipped",
        "it was skipped. Go on to another item, or reopen it with a reason first.",
    ),
    "failed": ("item_failed", "it has failed, and only the user can retry it."),
}


def build_refusal(record: Record, stage: Stage, event: Event, now: float) -> Refused:
    """Return the error for an event that `stage` does not allow."""
    code, explanation = REFUSALS[stage]
    if event in ("approve", "reject"):
        explanation = "it is not waiting for approval."
    explanation = explanation.format(seconds=record.get_remaining_seconds(now))
    return Refused(f"Cannot {event} item {quote(record.id)}: {explanation}", code)
