"""Records how an attempt ended, and checks attempts that are in doubt."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from atmem_sdk.errors import PermanentItemError, Refused, RetryableItemError
from atmem_sdk.logger import logger
from atmem_sdk.runtime.flow import CallNotStarted, Flow
from atmem_sdk.runtime.json_values import format_error, format_text
from atmem_sdk.runtime.leases import LEASES, HeldAttempt
from atmem_sdk.runtime.options import Verify
from atmem_sdk.state import Failure, Resolve, State, Update, limits
from atmem_sdk.state.record import Record
from atmem_sdk.task import Task
from atmem_sdk.task_writer import BuildUpdate

_NO_EFFECT = "The attempt was interrupted, and verify found no effect."


class ToolNotice(str):
    """What a bound tool returns when it has no result of its own. The text is for the model.

    Attributes:
        code: A `Refused.code`, or `verified_done`, `approval_requested` or `attempt_failed`.
    """

    code: str

    def __new__(cls, text: str, code: str = "") -> Self:
        notice = super().__new__(cls, text)
        notice.code = code
        return notice


def begin_attempts(
    task: Task[Any], build_update: BuildUpdate
) -> tuple[list[HeldAttempt], State[Any]]:
    """Write an update, and renew the lease of each attempt that it begins.

    No other thread can see such an attempt before `is_running_here` is true of it.
    """
    attempts: list[HeldAttempt] = []

    def hold_attempts(update: Update, state: "State[Any]") -> None:
        for start in update.begin:
            token = _get_latest_token(state, start.id, task.run)
            attempts.append(LEASES.acquire(HeldAttempt(task, start.id, token, start.seconds)))

    try:
        return attempts, task.transact(build_update, on_commit=hold_attempts)[1]
    except BaseException:  # After a KeyboardInterrupt, nothing else would stop the renewals.
        for attempt in attempts:
            LEASES.release(attempt)
        raise


def _get_latest_token(state: State[Any], id: str, run: str) -> int:
    """After a lost connection, `state` may already show later attempts of other runs."""
    record = state.item_records.get(id)
    assert record, "items are never removed"
    if record.attempt and record.attempt.run == run:
        return record.attempt.token
    return max(attempt.token for attempt in record.past_attempts if attempt.run == run)


def build_failure(id: str, error: BaseException) -> Failure | None:
    """Return what an exception from the user's code means, or None if that code never ran."""
    if isinstance(error, CallNotStarted):
        return None
    if isinstance(error, RetryableItemError):
        delay = None
        # The value often comes from a Retry-After header, which may also hold a date.
        with suppress(AttributeError, TypeError, ValueError):
            seconds: Any = error.retry_after_seconds
            delay = min(max(0.0, float(seconds)), limits.MAX_DURATION_SECONDS)
        return Failure(id, format_text(error) or format_error(error), "retryable", delay)
    if isinstance(error, PermanentItemError):
        return Failure(id, format_text(error) or format_error(error), "permanent")
    return Failure(id, format_error(error), "in_doubt")


def end_attempt(attempt: HeldAttempt, failure: Failure | None) -> None:
    """Record a failure, or else release the item. A superseded attempt records nothing."""
    LEASES.release(attempt)  # A later renewal would hide that the item is in doubt.
    tokens = {attempt.id: attempt.token}
    outcome: Mapping[str, Any] = {"fail": [failure]} if failure else {"release": [attempt.id]}
    try:
        attempt.task.update(Update(**outcome, attempt_tokens=tokens))
    except Refused as refusal:
        if refusal.code != "attempt_superseded":
            raise


def is_running_here(task: Task[Any], record: Record) -> bool:
    """Return whether this process is still running the item's attempt."""
    attempt = record.attempt
    return attempt is not None and LEASES.is_running(
        attempt.run, task.uid, record.id, attempt.token
    )


def find_verifier(
    task: Task[Any], state: State[Any], record: Record, fallback: Verify | None
) -> Verify | None:
    """Return the check for the item's attempt. `fallback` checks a whole item, and not a step.

    A tool's `verify` knows only that tool's effect. It also checks an attempt that no tool made,
    such as a claim, if the task has no other tool.
    """
    if (attempt := record.attempt) is None:
        return None
    if attempt.tool:
        return task.verifiers.get(attempt.tool) or (None if attempt.step else fallback)
    if fallback is None and len(state.tools) == 1 and not state.steps:
        return task.verifiers.get(state.tools[0].name)
    return fallback


def verify_item(task: Task[Any], id: str, fallback: Verify | None) -> Flow[bool | None]:
    """Settle an item in doubt by its `verify` function.

    Returns:
        Whether the attempt took effect, or None if this call did not settle the item.
    """
    state = task.state
    record = state.item_records.get(id)
    if record is None or record.get_stage(task.run, task.now()) != "in_doubt":
        return None
    verify = find_verifier(task, state, record, fallback)
    if verify is None or is_running_here(task, record) or state.find_validation_error(id):
        return None
    try:
        is_done = yield partial(verify, state.build_item(record))
        if is_done not in (True, False):
            raise TypeError(f"verify returned {type(is_done).__name__}, and not True or False")
    except Exception as error:
        logger.warning("verify raised %s in the task %r.", type(error).__name__, task.name)
        failure = Failure(id, f"verify raised {format_error(error)}", "in_doubt")
        is_done, outcome = None, dict[str, Any](fail=[failure])
    else:
        failure = Failure(id, record.execution.error or _NO_EFFECT, "verified_not_done")
        outcome = {"resolve": [Resolve(id, True)]} if is_done else {"fail": [failure]}
    try:
        # The answer is about the attempt as it was before the check.
        task.update(Update(**outcome, expected_version=state.version))
    except Refused as refusal:
        if refusal.code != "version_conflict":
            raise
        return None
    return None if is_done is None else bool(is_done)
