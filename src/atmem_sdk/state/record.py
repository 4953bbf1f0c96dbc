"""The stored record of one item or source.

Every rule about an attempt reads only the item's own record and the task's configuration, and
fencing tokens count per item. Attempts on different items are therefore independent.
"""

import math
from typing import Literal, TypeAlias

from msgspec import Struct

from atmem_sdk.state.update import AttemptKind

Status: TypeAlias = Literal["remaining", "finished", "skipped", "failed"]
Stage: TypeAlias = Literal[
    "remaining",
    "started",
    "claimed",
    "in_doubt",
    "backoff",
    "awaiting_approval",
    "finished",
    "skipped",
    "failed",
]
ManualKind: TypeAlias = Literal["claim", "model_start"]
"""Attempts from `start` and `claim`, which their holder may hand to another thread."""
MarkerKind: TypeAlias = Literal["skip", "takeover"]
"""Entries of `Record.past_attempts` that only identify who ended another worker's attempt."""


class Attempt(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One worker's attempt on an item.

    Attributes:
        expires_at: The end of its lease. Without one it lasts for its run.
        token: Its fencing token, which is greater than that of each earlier attempt on the item.
        is_revoked: It was ended by someone other than its holder, who may still report on it.
    """

    run: str
    worker: int
    expires_at: float | None = None
    token: int = 0
    kind: ManualKind | AttemptKind | MarkerKind = "claim"
    is_revoked: bool = False
    tool: str | None = None
    step: str | None = None
    call_id: str | None = None

    @property
    def is_manual(self) -> bool:
        return self.kind in ("claim", "model_start")


class ApprovalRecord(Struct, frozen=True, array_like=True, gc=False):
    """A tool call that needs approval, with its arguments as JSON."""

    tool: str
    arguments: bytes
    is_approved: bool = False


class Execution(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What the attempts on an item have produced. Items with no attempt share one instance.

    Attributes:
        last_token: The fencing token of the latest attempt.
        key_seed: Identifies the first attempt. The idempotency key is derived from it.
        result: JSON.
        available_at: When a requeued item may be attempted again. It also orders such items.
        steps: The name and JSON result of each finished step.
    """

    last_token: int = 0
    key_seed: str = ""
    result: bytes | None = None
    error: str | None = None
    failure_count: int = 0
    available_at: float | None = None
    steps: tuple[tuple[str, bytes], ...] = ()
    approval: ApprovalRecord | None = None

    @property
    def is_awaiting_approval(self) -> bool:
        return self.approval is not None and not self.approval.is_approved


NO_EXECUTION = Execution()


class Record(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The stored form of an item or a source. The field order is part of the snapshot format.

    Attributes:
        values: JSON text, which is compact and immutable.
        is_supplied: The caller supplied the values.
        is_settled_by_caller: The caller set its final status, so a model cannot change it.
        attempt: The unsettled attempt.
        past_attempts: The earlier attempts and markers.
        former_fingerprints: Fingerprints of the values that it had before it was amended.
        late: A worker finished it after that worker's attempt had been superseded.
        version: The version of the entry that last changed it after it was added.
    """

    id: str
    values: bytes = b"{}"
    is_supplied: bool = False
    status: Status = "remaining"
    is_settled_by_caller: bool = False
    reason: str | None = None
    attempt: Attempt | None = None
    past_attempts: tuple[Attempt, ...] = ()
    former_fingerprints: tuple[bytes, ...] = ()
    late: bool = False
    version: int = 0
    execution: Execution = NO_EXECUTION

    def get_stage(self, run: str, now: float) -> Stage:
        """Return the item's stage for `run` at the time `now`.

        No run can tell whether another is alive, so another run's attempt with no lease is in
        doubt.
        """
        attempt, execution = self.attempt, self.execution
        if attempt is None:
            if execution is NO_EXECUTION or self.status != "remaining":
                return self.status
            if execution.is_awaiting_approval:
                return "awaiting_approval"
            # An item that was requeued with no failure is available even to a slower clock.
            is_delayed = execution.failure_count and now < (execution.available_at or 0)
            return "backoff" if is_delayed else "remaining"
        if attempt.expires_at is None:
            return "started" if attempt.run == run else "in_doubt"
        if now >= attempt.expires_at:
            return "remaining" if attempt.kind == "reservation" else "in_doubt"
        return "started" if attempt.run == run else "claimed"

    def get_remaining_seconds(self, now: float) -> int:
        """Return the seconds until its lease or backoff ends, rounded up, or else 0."""
        expires_at = self.attempt.expires_at if self.attempt else self.execution.available_at
        return 0 if expires_at is None else max(math.ceil(expires_at - now), 0)

    def list_attempts(self) -> tuple[Attempt, ...]:
        """Return the retained attempts and markers, oldest first."""
        return (*self.past_attempts, self.attempt) if self.attempt else self.past_attempts
