"""The changes of an item's stage: attempts, their outcomes, retries and approvals."""

from typing import Any

from msgspec.structs import replace

from atmem_sdk.errors import Refused
from atmem_sdk.state import fencing, limits, values
from atmem_sdk.state.items import ItemDraft
from atmem_sdk.state.record import ApprovalRecord, Attempt, Execution, Record, Stage, Status
from atmem_sdk.state.state import State
from atmem_sdk.state.transitions import TRANSITIONS, Event, build_refusal
from atmem_sdk.state.update import (
    ApprovalRequest,
    AttemptStart,
    Entry,
    Failure,
    FailureKind,
    IdWithReason,
    Lease,
    Resolve,
)
from atmem_sdk.state.values import quote

_MAX_PAST_ATTEMPTS = 32  # An item that is retried indefinitely must not grow.
# An item that is requeued with no delay must also be available to a process whose clock is behind.
_CLOCK_SKEW_SECONDS = 1.0
_FAILURE_EVENTS: dict[FailureKind, Event] = {
    "retryable": "retry",
    "permanent": "fail",
    "in_doubt": "abandon",
    "verified_not_done": "resolve as not done",
}


class LifecycleDraft(ItemDraft):
    """One entry's changes to the items, with a method for each key that changes a stage."""

    __slots__ = ("state",)

    def __init__(self, state: State[Any], entry: Entry) -> None:
        super().__init__(state.item_records, state.schema, entry)
        self.state = state

    # Starting attempts

    def start(self, id: str) -> None:
        record = self.get_record(id, "start")
        if self._check_event(record, "start") != "started":
            kind: Any = "claim" if self.entry.by == "caller" else "model_start"
            self._add_attempt(record, None, kind)

    def claim(self, lease: Lease) -> None:
        record = self.get_record(lease.id, "claim")
        self._check_event(record, "claim")
        self._add_attempt(record, self.entry.at + lease.seconds)

    def begin(self, start: AttemptStart) -> None:
        record, tool = self.get_record(start.id, "claim"), self.state.get_tool(start.tool)
        self._check_event(record, "claim")
        details = start.kind, False, start.tool, tool and tool.step, start.call_id
        self._add_attempt(record, self.entry.at + start.seconds, *details)

    def renew(self, lease: Lease) -> None:
        entry, record = self.entry, self.get_record(lease.id, "renew")
        attempt = record.attempt
        has_token = lease.id in entry.update.attempt_tokens
        if not has_token:
            self._check_event(record, "renew")
        if attempt is None or not (has_token or attempt.run == entry.run):
            raise Refused(
                f"Cannot renew item {quote(record.id)}: this worker does not hold its claim. "
                "Stop working on it.",
                "attempt_superseded",
            )
        self._update_record(record, attempt=replace(attempt, expires_at=entry.at + lease.seconds))

    def _add_attempt(self, record: Record, expires_at: float | None, *details: Any) -> None:
        entry, execution = self.entry, record.execution
        token, key_seed = execution.last_token + 1, execution.key_seed or f"{entry.run} {entry.at}"
        self.changed[record.id] = replace(
            record,
            attempt=Attempt(entry.run, entry.worker, expires_at, token, *details),
            # An attempt that is still there is a reservation whose lease has ended.
            past_attempts=self._end_attempt(record, "claim")
            if record.attempt
            else record.past_attempts,
            execution=replace(execution, last_token=token, key_seed=key_seed, available_at=None),
            version=entry.version,
        )

    # Settling items

    def finish(self, id: str) -> None:
        """Finish an item. With the token of a step's attempt, finish that step."""
        entry, record = self.entry, self.get_record(id, "finish")
        attempt, token = record.attempt, entry.update.attempt_tokens.get(id)
        if token is None:
            attempt, is_late = None, bool(record.past_attempts) and fencing.is_late(record, entry)
        elif attempt and attempt.token == token:
            is_late = False
        else:
            attempt = self._find_past_attempt(record, token)
            if attempt and not attempt.is_revoked:
                return  # Its holder has already reported how it ended.
            is_late = token < record.execution.last_token or record.status in ("skipped", "failed")
        if is_late and not record.late:
            record = self._update_record(record, late=True)
        if not (is_late and record.status == "skipped"):
            self._record_success(record, "finish", attempt.step if attempt else None)

    def resolve(self, resolution: Resolve) -> None:
        event: Event = "resolve as done" if resolution.done else "resolve as not done"
        record = self.get_record(resolution.id, event)
        if resolution.done:
            self._record_success(record, event, record.attempt.step if record.attempt else None)
        elif self._check_event(record, event) != "remaining":
            self._set_status(record, event, "remaining", record.execution)

    def _record_success(self, record: Record, event: Event, step: str | None) -> None:
        execution = record.execution
        if self._check_event(record, event) == "finished":
            return
        if step and step in dict(execution.steps):
            return
        result = self._encode_result(record.id) if self.entry.update.results else None
        steps = (*execution.steps, (step, result or b"null")) if step else execution.steps
        is_last = not step or dict(steps).keys() >= set(self.state.steps)
        if result or execution.last_token or execution.error or execution.approval:
            result = result if is_last else None
            execution = Execution(execution.last_token, execution.key_seed, result, steps=steps)
        self._set_status(record, event, "finished" if is_last else "remaining", execution)

    def fail(self, failure: Failure) -> None:
        now, event = self.entry.at, _FAILURE_EVENTS[failure.kind]
        record = self.get_record(failure.id, event)
        if (stage := self._check_event(record, event)) == "failed":
            return
        if failure.kind == "in_doubt" and record.attempt:
            # The failure is counted once a check has shown that the attempt had no effect.
            execution = replace(record.execution, error=failure.error)
            self._update_record(
                record, attempt=replace(record.attempt, expires_at=now), execution=execution
            )
            return
        if failure.kind == "verified_not_done" and stage != "in_doubt":
            raise build_refusal(record, stage, event, now)
        policy, failure_count = self.state.retry_policy, record.execution.failure_count + 1
        execution = replace(record.execution, error=failure.error, failure_count=failure_count)
        if failure.kind == "permanent" or failure_count >= policy.max_attempts:
            self._set_status(record, event, "failed", replace(execution, available_at=None))
            return
        if failure.kind == "retryable":
            delay = failure.retry_after_seconds
            delay = policy.get_delay_seconds(failure_count) if delay is None else delay
            execution = replace(execution, available_at=now + (delay or -_CLOCK_SKEW_SECONDS))
        self._set_status(record, event, "remaining", execution)

    def skip(self, change: IdWithReason, event: Event) -> None:
        record = self._get_record_for_reason(change, event)
        if self._check_event(record, event) != "skipped":
            execution = _clear_waits(record.execution)
            self._set_status(record, event, "skipped", execution, change.reason)

    def reopen(self, change: IdWithReason) -> None:
        record = self._get_record_for_reason(change, "reopen")
        if (stage := self._check_event(record, "reopen")) == "remaining":
            return
        execution = _clear_waits(record.execution)
        if stage == "finished" and execution.last_token:
            execution = Execution(execution.last_token)  # All steps run again, with a new key.
        elif execution.failure_count and stage in ("failed", "skipped"):
            execution = replace(execution, failure_count=0)
        elif execution.result:
            execution = replace(execution, result=None)
        elif stage == "started" and record.attempt and record.attempt.expires_at is not None:
            # Otherwise the next claim would return the same item, and block the queue.
            execution = replace(execution, available_at=self.entry.at - _CLOCK_SKEW_SECONDS)
        self._set_status(record, "reopen", "remaining", execution, change.reason)

    def release(self, id: str) -> None:
        """End the writer's own attempt, which had no effect. The item goes behind the others."""
        record = self.get_record(id, "release")
        if id not in self.entry.update.attempt_tokens:
            raise Refused(f"Cannot release item {quote(id)} without its attempt token.")
        self._check_event(record, "release")
        execution = replace(record.execution, available_at=self.entry.at - _CLOCK_SKEW_SECONDS)
        self._set_status(record, "release", "remaining", execution, record.reason)

    # Approval

    def request_approval(self, request: ApprovalRequest) -> None:
        record = self.get_record(request.id, "request approval for")
        self._check_event(record, "request approval for")
        approval = ApprovalRecord(
            request.tool, values.encode_item_values(request.id, request.arguments)
        )
        execution = replace(record.execution, approval=approval, available_at=None)
        self._set_status(record, "request approval for", "remaining", execution, record.reason)

    def approve(self, id: str) -> None:
        record = self.get_record(id, "approve")
        approval = record.execution.approval
        if approval and approval.is_approved:
            return
        self._check_event(record, "approve")
        approval = approval and replace(approval, is_approved=True)
        self._update_record(record, execution=replace(record.execution, approval=approval))

    # Shared rules

    def _check_event(self, record: Record, event: Event) -> Stage:
        """Return the item's stage for the writer, if that stage allows the event."""
        entry, attempt = self.entry, record.attempt
        stage = record.get_stage(entry.run, entry.at)
        if attempt and stage != "remaining":
            if entry.update.attempt_tokens.get(record.id) == attempt.token:
                stage = record.get_stage(attempt.run, entry.at)
            elif stage == "started" and not (
                attempt.is_manual or fencing.is_author(attempt, entry)
            ):
                stage = "claimed"
        if event not in TRANSITIONS[stage]:
            raise build_refusal(record, stage, event, entry.at)
        return stage

    def _set_status(
        self,
        record: Record,
        event: Event,
        status: Status,
        execution: Execution,
        reason: str | None = None,
    ) -> None:
        """End the item's attempt, if it has one, and give it a status."""
        entry = self.entry
        if record.is_settled_by_caller and entry.by == "model":
            raise Refused(
                f"Cannot {event} item {quote(record.id)}: the user marked it {record.status}, and "
                "only the user can change that. Go on to another item.",
                "not_permitted",
            )
        self.changed[record.id] = replace(
            record,
            status=status,
            is_settled_by_caller=status != "remaining" and entry.by == "caller",
            reason=reason,
            attempt=None,
            past_attempts=self._end_attempt(record, event)
            if record.attempt or record.past_attempts
            else (),
            execution=execution,
            version=entry.version,
        )

    def _end_attempt(self, record: Record, event: Event) -> tuple[Attempt, ...]:
        """Return the record's `past_attempts` once the event has ended its attempt."""
        entry, attempt, past = self.entry, record.attempt, record.past_attempts
        is_revoked = False
        if attempt:
            is_resolution = event in ("resolve as done", "resolve as not done", "claim")
            is_revoked = is_resolution or not fencing.is_holder(attempt, entry, record.id)
            past += (replace(attempt, is_revoked=True) if is_revoked else attempt,)
        # `fencing.is_late` ignores a takeover marker, so one cannot stand for the skip.
        if event == "skip" and (
            past[-1].kind == "takeover" or not fencing.is_author(past[-1], entry)
        ):
            past += (Attempt(entry.run, entry.worker, kind="skip"),)
        elif is_revoked:
            past += (Attempt(entry.run, entry.worker, kind="takeover"),)
        return past[-_MAX_PAST_ATTEMPTS:]

    def _find_past_attempt(self, record: Record, token: int) -> Attempt | None:
        attempt = next((past for past in record.past_attempts if past.token == token), None)
        # The step of an attempt that is no longer retained is unknown.
        if not 0 < token <= record.execution.last_token or (not attempt and self.state.steps):
            raise Refused(
                f"Cannot finish item {quote(record.id)}: it has no attempt with the token {token}.",
                "attempt_superseded",
            )
        return attempt

    def _get_record_for_reason(self, change: IdWithReason, event: Event) -> Record:
        record = self.get_record(change.id, event)
        if not change.reason.strip():
            raise Refused(f"Cannot {event} item {quote(change.id)} without a reason. Say why.")
        return record

    def _encode_result(self, id: str) -> bytes | None:
        if (result := self.entry.update.results.get(id)) is None:
            return None
        if len(encoded := values.encode(result)) > limits.MAX_RESULT_BYTES:
            raise Refused(
                f"The result of item {quote(id)} has {len(encoded):,} bytes; the maximum is "
                f"{limits.MAX_RESULT_BYTES:,}. Store a reference to it instead.",
                "limit_exceeded",
            )
        if encoded.count(b"[") + encoded.count(b"{") > limits.MAX_DEPTH:
            values.require_json(id, {"result": result})
        return encoded

    def _update_record(self, record: Record, **changes: Any) -> Record:
        saved = self.changed[record.id] = replace(record, version=self.entry.version, **changes)
        return saved


def _clear_waits(execution: Execution) -> Execution:
    """Return the execution without its backoff and its approval."""
    if execution.available_at is None and execution.approval is None:
        return execution
    return replace(execution, available_at=None, approval=None)
