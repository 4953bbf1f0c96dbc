"""Determines which attempt an entry belongs to, and whether that attempt has been superseded.

An entry names its attempt by a fencing token. Without one, its run and worker identify it.
`check_fencing` is a precondition of a write and not a part of `apply`, because a log may hold
entries that an earlier release accepted without it.
"""

from collections.abc import Sequence
from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.state.record import Attempt, Record
from atmem_sdk.state.state import State
from atmem_sdk.state.transitions import Event
from atmem_sdk.state.update import Entry
from atmem_sdk.state.values import quote


def is_author(attempt: Attempt, entry: Entry) -> bool:
    """Return whether the entry comes from the worker that made the attempt."""
    return attempt.worker == entry.worker and attempt.run == entry.run


def is_holder(attempt: Attempt, entry: Entry, id: str) -> bool:
    """Return whether the entry's writer holds `attempt`, the unsettled attempt on item `id`."""
    if (token := entry.update.attempt_tokens.get(id)) is not None:
        return token == attempt.token
    is_live = attempt.expires_at is None or entry.at < attempt.expires_at
    return is_author(attempt, entry) or (attempt.run == entry.run and attempt.is_manual and is_live)


def find_own_attempt(attempts: Sequence[Attempt], entry: Entry) -> Attempt | None:
    """Return the worker's latest attempt, or else its run's: a claim may change threads."""
    run_attempts = [attempt for attempt in attempts if attempt.run == entry.run]
    matches = [
        attempt for attempt in run_attempts if attempt.worker == entry.worker
    ] or run_attempts
    return matches[-1] if matches else None


def is_late(record: Record, entry: Entry) -> bool:
    """Return whether a `finish` without a token comes after the item was reissued or skipped."""
    attempts = [attempt for attempt in record.list_attempts() if attempt.kind != "takeover"]
    if (own := find_own_attempt(attempts, entry)) is None:
        return False
    is_repeat = record.status == "finished" and _is_ambiguous(attempts[:-1], own, entry)
    return own is not attempts[-1] or is_repeat


def _is_ambiguous(attempts: Sequence[Attempt], own: Attempt, entry: Entry) -> bool:
    """Return whether a thread with no attempt of its own may have been handed a revoked one."""
    return own.worker != entry.worker and any(
        attempt.is_revoked and attempt.is_manual and attempt.run == entry.run
        for attempt in attempts
    )


def check_fencing(state: State[Any], entry: Entry) -> None:
    """Refuse an entry that would undo or repeat the work of another attempt.

    Raises:
        Refused: With the code `attempt_superseded` or `item_held`.
    """
    update, get_record = entry.update, state.item_records.get
    for id in update.start:
        if (record := get_record(id)) and record.attempt:
            _check_repeated_start(record, record.attempt, entry)
    if not (update.skip or update.reopen or update.fail or update.release or update.renew):
        return
    events: list[tuple[str, Event]] = [
        *((part.id, "skip") for part in update.skip),
        *((part.id, "reopen") for part in update.reopen),
        *((part.id, "fail") for part in update.fail),
        *((id, "release") for id in update.release),
    ]
    if update.renew:
        events.append((update.renew.id, "renew"))
    for id, event in events:
        if (record := get_record(id)) and _is_superseded(record, entry, event):
            raise Refused(
                f"Cannot {event} item {quote(id)}: this worker does not hold its claim, since "
                "its attempt has ended or was superseded. Stop working on it. If another attempt "
                "is yours, pass its attempt_token. An operator passes expected_version.",
                "attempt_superseded",
            )


def _check_repeated_start(record: Record, attempt: Attempt, entry: Entry) -> None:
    """Refuse to start another worker's item, except by a model whose caller claimed it."""
    if record.get_stage(entry.run, entry.at) != "started" or is_author(attempt, entry):
        return
    is_reopened = any(part.id == record.id for part in entry.update.reopen)
    if not is_reopened and not (attempt.kind == "claim" and entry.by != "caller"):
        raise Refused(
            f"Cannot start item {quote(record.id)}: another worker has started it. Work on a "
            "different item.",
            "item_held",
        )


def _is_superseded(record: Record, entry: Entry, event: Event) -> bool:
    if (token := entry.update.attempt_tokens.get(record.id)) is not None:
        return record.attempt is None or record.attempt.token != token
    attempts = record.list_attempts()
    own = find_own_attempt(attempts, entry)
    if own is None or (entry.update.expected_version is not None and event != "renew"):
        return False
    if not (own.is_manual or own.is_revoked or is_author(own, entry)):
        return False  # The runtime passes tokens, so this is not one of its attempts.
    if own is not attempts[-1]:
        return own.is_manual or own.is_revoked
    affects_other_attempt = event != "renew" and record.get_stage(entry.run, entry.at) in (
        "started",
        "finished",
    )
    return affects_other_attempt and _is_ambiguous(attempts, own, entry)
