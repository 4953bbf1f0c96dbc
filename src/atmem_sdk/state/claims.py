"""Which item a claim takes, and who may repeat a claim by its idempotency key."""

from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.state.collection import OPEN
from atmem_sdk.state.fencing import find_own_attempt
from atmem_sdk.state.record import Record
from atmem_sdk.state.state import State
from atmem_sdk.state.update import Entry, Lease, Update


class NoItemAvailable(Refused):
    """Aborts a claim. As with any refusal, the writer first catches up with the log."""


def build_claim(lease_seconds: float, state: State[Any], now: float) -> Update:
    """Return the update that claims the next available item."""
    record = state.item_records.find_first(OPEN) or next(state.iter_available(now), None)
    if record is None:
        raise NoItemAvailable("No item is available.")
    return Update(claim=Lease(record.id, lease_seconds))


def get_claimed_record(state: State[Any], entry: Entry, id: str) -> Record:
    """Return the record that `entry` claimed. With a repeated key, `state` may be much later."""
    record = state.item_records.get(id)
    assert record, "items are never removed"
    if record.version == entry.version:
        return record
    attempts = record.list_attempts()
    own = find_own_attempt([attempt for attempt in attempts if attempt.token], entry)
    if own is None or own.is_revoked or own is not attempts[-1]:
        message = f"The claim on item {id!r} has been superseded. Use a new key."
        raise Refused(message, "attempt_superseded")
    return record


def check_key_owner(entry: Entry, key: str, run: str, worker: int) -> None:
    """Refuse to repeat `entry` for another worker if it started an attempt."""
    update = entry.update
    if (entry.run, entry.worker) != (run, worker) and (
        update.claim or update.start or update.begin
    ):
        raise Refused(
            f"Another worker took an item with the idempotency key {key!r}, at version "
            f"{entry.version}. Use a new key.",
            "key_reused",
        )
