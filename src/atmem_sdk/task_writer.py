"""The methods of `Task` that change it. Each builds an `Update`, which `_write` stores."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from msgspec.structs import replace

from atmem_sdk.protocol.parse import convert_json
from atmem_sdk.request_key import build_request_key
from atmem_sdk.state import (
    Add,
    Amend,
    Entry,
    Failure,
    IdWithReason,
    Item,
    Lease,
    Resolve,
    State,
    Update,
    claims,
)
from atmem_sdk.state.rows import convert_row, get_row_id
from atmem_sdk.state.update import Author
from atmem_sdk.store.catalog import TaskCatalog
from atmem_sdk.store.replica import RequestKey, TaskReplica
from atmem_sdk.task_reader import TaskReader
from atmem_sdk.worker import get_worker_id

if TYPE_CHECKING:
    from atmem_sdk.item_type import ItemType

T = TypeVar("T")
BuildUpdate: TypeAlias = Callable[[State[Any], float], Update]
"""Builds an update from the current state and time. It is called again after a version conflict."""


class TaskWriter(TaskReader[T]):
    """The base of `Task` that writes to it, as one run and one actor."""

    def __init__(
        self,
        catalog: TaskCatalog,
        replica: TaskReplica,
        item_type: "ItemType[Any] | None",
        run: str,
        actor: str | None,
    ) -> None:
        super().__init__(catalog, replica, item_type, run)
        self.actor = actor
        self._pinned_worker_id = 0
        self._item_class = item_type.model if item_type else None

    @property
    def worker_id(self) -> int:
        """The ID of the calling thread or asyncio task, or of the pinned worker."""
        return self._pinned_worker_id or get_worker_id()

    def add(self, values: T | Mapping[str, Any], *, id: str, key: str | None = None) -> None:
        """Add an item. Adding it again with the same values has no effect.

        Args:
            values: A mapping of JSON values, or an instance of the task's `item_type`.
            id: An ID that is unique within the task.
            key: An idempotency key.
        """
        self.update(Update(add=[Add(id, convert_row(values, self._item_class))]), key=key)

    def add_many(
        self, rows: Iterable[T | Mapping[str, Any]], *, id_field: str, key: str | None = None
    ) -> None:
        """Add items atomically.

        Args:
            rows: The values of each item, as for `add`.
            id_field: The field that contains each item's ID, as text or an integer.
            key: An idempotency key.
        """
        adds = [
            Add(get_row_id(row, id_field, row_number), convert_row(row, self._item_class))
            for row_number, row in enumerate(rows, 1)
        ]
        self.update(Update(add=adds), key=key)

    def amend(self, id: str, values: Mapping[str, Any], *, key: str | None = None) -> None:
        """Replace the given `values` of the item `id`, and keep its other values."""
        self.update(Update(amend=[Amend(id, dict(values))]), key=key)

    def claim(self, *, lease: float = 300, key: str | None = None) -> Item[T] | None:
        """Start a leased attempt on the next available item.

        An item whose values no longer pass the `item_type` is marked as failed and passed over.

        Args:
            lease: The number of seconds after which the item is in doubt, unless it is renewed.
            key: An idempotency key.

        Returns:
            The item with its `attempt_token`, or None if no item is available now.
        """
        build_claim = partial(claims.build_claim, lease)
        while True:
            request_key = None if key is None else build_request_key(key, ["claim", lease])
            try:
                entry, state = self._write(build_claim, "caller", request_key)
            except claims.NoItemAvailable:
                return None
            if entry.update.claim is None:  # A key that an earlier release stored for no item.
                return None
            item = state.build_item(claims.get_claimed_record(state, entry, entry.update.claim.id))
            if not (error := item.error and state.find_validation_error(item.id)):
                return item
            self.fail(item.id, error, attempt_token=item.attempt_token)
            key = key and f"{key[:400]} {entry.version}"

    def renew(
        self,
        id: str,
        *,
        lease: float = 300,
        attempt_token: int | None = None,
        key: str | None = None,
    ) -> None:
        """Extend this worker's lease on the item `id` to `lease` seconds from now."""
        self._update_item(Update(renew=Lease(id, lease)), id, attempt_token, None, key)

    def start(self, id: str, *, key: str | None = None) -> None:
        """Start an attempt with no lease on the item `id`, unless another worker holds it."""
        self.update(Update(start=[id]), key=key)

    def finish(
        self,
        id: str,
        *,
        result: Any = None,
        attempt_token: int | None = None,
        key: str | None = None,
    ) -> None:
        """Record that an item is done. A repeated call has no effect.

        Args:
            id: The item's ID.
            result: A JSON value, which is stored as `item.result`.
            attempt_token: The fencing token of the attempt.
            key: An idempotency key.
        """
        update = (
            Update(finish=[id]) if result is None else Update(finish=[id], results={id: result})
        )
        self._update_item(update, id, attempt_token, None, key)

    def fail(
        self,
        id: str,
        error: str,
        *,
        retryable: bool = False,
        attempt_token: int | None = None,
        key: str | None = None,
    ) -> None:
        """Record that an attempt had no effect.

        Args:
            id: The item's ID.
            error: The text that is stored as `item.error`.
            retryable: Retry the item under the task's `RetryPolicy`. Otherwise it is `failed`.
            attempt_token: The fencing token of the attempt.
            key: An idempotency key.
        """
        failure = Failure(id, error, "retryable" if retryable else "permanent")
        self._update_item(Update(fail=[failure]), id, attempt_token, None, key)

    def skip(
        self,
        id: str,
        reason: str,
        *,
        attempt_token: int | None = None,
        expected_version: int | None = None,
        key: str | None = None,
    ) -> None:
        """Record that the item `id` will not be done. `reason` must not be blank."""
        self._update_item(
            Update(skip=[IdWithReason(id, reason)]), id, attempt_token, expected_version, key
        )

    def reopen(
        self,
        id: str,
        reason: str,
        *,
        attempt_token: int | None = None,
        expected_version: int | None = None,
        key: str | None = None,
    ) -> None:
        """Make the item `id` remaining again. `reason` must not be blank.

        An item that this worker had claimed is queued behind the others.
        """
        self._update_item(
            Update(reopen=[IdWithReason(id, reason)]), id, attempt_token, expected_version, key
        )

    def resolve(
        self, id: str, *, done: bool, expected_version: int | None = None, key: str | None = None
    ) -> None:
        """Settle an item in doubt, or its step in doubt, after checking the external system.

        Args:
            id: The item's ID.
            done: Whether the attempt took effect. If not, the item becomes available again.
            expected_version: Refuse the call if the item changed after this version.
            key: An idempotency key.
        """
        self.update(Update(resolve=[Resolve(id, done)], expected_version=expected_version), key=key)

    def retry_failed(self, *, expected_version: int | None = None, key: str | None = None) -> int:
        """Make every failed item remaining, reset its failure count, and return their number."""

        def reopen_failed(state: "State[Any]", now: float) -> Update:
            failed = [IdWithReason(id, "Retried after a failure") for id in state.get_failures()]
            version = state.version if expected_version is None else expected_version
            return Update(reopen=failed, expected_version=version)

        request_key = build_request_key(key, ["retry_failed", expected_version])
        return len(self._write(reopen_failed, "caller", request_key)[0].update.reopen)

    def approve_item(
        self, id: str, *, expected_version: int | None = None, key: str | None = None
    ) -> None:
        """Approve the pending call on the item `id`. The call runs when it is next made."""
        self.update(Update(approve=[id], expected_version=expected_version), key=key)

    def reject_item(
        self, id: str, reason: str, *, expected_version: int | None = None, key: str | None = None
    ) -> None:
        """Reject the pending call on the item `id`, and skip the item with `reason`."""
        self.update(
            Update(reject=[IdWithReason(id, reason)], expected_version=expected_version), key=key
        )

    def _update_item(
        self, update: Update, id: str, token: int | None, version: int | None, key: str | None
    ) -> None:
        if token is not None or version is not None:
            tokens = {} if token is None else {id: token}
            update = replace(update, attempt_tokens=tokens, expected_version=version)
        self.update(update, key=key)

    def complete(self, *, key: str | None = None) -> None:
        """Mark the task complete. `State.outcome` then tells whether the work succeeded.

        Raises:
            Refused: An item is remaining, or a source is unread.
        """
        self.update(Update(complete=True), key=key)

    def update(self, update: Update | Mapping[str, Any], *, key: str | None = None) -> None:
        """Apply any number of changes atomically.

        Args:
            update: An `Update`, or a mapping with its keys, such as `{"sources": ["inbox"]}`.
            key: An idempotency key.
        """
        converted = (
            update
            if isinstance(update, Update)
            else convert_json(update, Update, "The update", "invalid_argument")
        )
        self._write(lambda *_: converted, "caller", build_request_key(key, converted))

    def transact(
        self,
        build_update: BuildUpdate,
        *,
        key: str | None = None,
        request: object = None,
        on_commit: Callable[[Update, State[Any]], object] | None = None,
    ) -> tuple[Update, State[T]]:
        """Write an update that depends on the current state, with no write in between.

        Args:
            build_update: Takes the state and the time. It may be called more than once.
            key: An idempotency key. A repeat returns the earlier update and the latest state.
            request: A JSON value that describes the call. `key` is refused with another one.
            on_commit: Called with the result before any other thread can read the new state.

        Returns:
            The update that was written, and the state after it.
        """
        request_key = build_request_key(key, request)
        with self._replica.lock:
            entry, state = self._write(build_update, "caller", request_key)
            if on_commit:
                on_commit(entry.update, state)
        return entry.update, state

    def _write(
        self, build_update: BuildUpdate, by: Author, key: RequestKey | None
    ) -> tuple[Entry, State[T]]:
        """Build, validate and store an entry. Returns it, or the earlier one with `key`."""
        worker, request = self._pinned_worker_id or get_worker_id(), key and key.request_digest

        def build_entry(state: "State[Any]", now: float) -> Entry:
            update = build_update(self._attach_item_type(state), now)
            if state.schema.json_schema and (update.add or update.amend):
                # Imported here so that an untyped task never imports pydantic.
                from atmem_sdk.item_type import normalize_update

                update = normalize_update(update, state, self._item_type)
            return Entry(state.version + 1, update, now, by, self.run, worker, request, self.actor)

        entry, state = self._replica.write_entry(build_entry, key)
        if key and by == "caller":
            claims.check_key_owner(entry, key.name, self.run, worker)
        return entry, self._attach_item_type(state)
