"""The rules for adding and amending items: identity and the schema."""

from msgspec.structs import replace

from atmem_sdk.errors import Refused
from atmem_sdk.state import limits, values
from atmem_sdk.state.collection import RecordCollection
from atmem_sdk.state.record import Record
from atmem_sdk.state.schema import require_fields, with_fields
from atmem_sdk.state.state import Schema
from atmem_sdk.state.update import Add, Amend, Entry
from atmem_sdk.state.values import Values, compute_fingerprint, quote


class ItemDraft:
    """One entry's changes to the items, buffered until all of them have been accepted."""

    __slots__ = ("changed", "collection", "entry", "schema")

    def __init__(self, collection: RecordCollection, schema: Schema, entry: Entry) -> None:
        self.collection, self.schema, self.entry = collection, schema, entry
        self.changed: dict[str, Record] = {}

    def add(self, adds: list[Add]) -> None:
        changed, get_stored = self.changed, self.collection.get
        remaining_capacity = limits.MAX_ITEMS - len(self.collection)
        by_caller = self.entry.by == "caller"
        for add in adds:
            id, item_values = add.id, add.values
            if existing := changed.get(id) or get_stored(id):
                self._check_repeated_add(existing, item_values)
                continue
            if len(changed) >= remaining_capacity:
                raise Refused(
                    f"A task holds at most {limits.MAX_ITEMS:,} items. Start another task.",
                    "limit_exceeded",
                )
            changed[id] = Record(id, values.encode_item_values(id, item_values), by_caller)
            self._check_fields(id, item_values, require_all=True)
            if not (by_caller or add.distinct):
                self._check_not_duplicate(add)

    def _check_not_duplicate(self, add: Add) -> None:
        if duplicate := self.collection.find_duplicate(compute_fingerprint(add.values)):
            raise Refused(
                f"Item {quote(add.id)} has the same values as item {quote(duplicate.id)}, which "
                f"is {duplicate.status}. If it is that same entry seen again, leave it out. If it "
                'is a second, separate entry, add it with "distinct": true.',
                "duplicate_item",
            )

    def _check_repeated_add(self, existing: Record, item_values: Values) -> None:
        if values.encode(item_values) == existing.values:
            return
        stored_values = values.decode(existing.values)
        if compute_fingerprint(item_values) not in (
            compute_fingerprint(stored_values),
            *existing.former_fingerprints,
        ):
            raise Refused(
                f"Item {quote(existing.id)} already exists with other values: "
                f"{quote(stored_values)[:300]}. Amend it to correct it, or give the new item an "
                "ID of its own.",
                "duplicate_item",
            )

    def amend(self, amend: Amend) -> None:
        record = self.get_record(amend.id, "amend")
        self._check_fields(amend.id, amend.values, require_all=False)
        stored_values = values.decode(record.values)
        merged = stored_values | amend.values
        encoded = values.encode_item_values(amend.id, merged)
        old_fingerprint = compute_fingerprint(stored_values)
        if compute_fingerprint(merged) == old_fingerprint:
            return
        if record.is_supplied and self.entry.by == "model":
            raise Refused(
                f"Item {quote(record.id)} has values that the user supplied, and you cannot "
                "change them. Use them as they are, or skip the item with a reason.",
                "not_permitted",
            )
        execution = record.execution
        self.changed[record.id] = replace(
            record,
            version=self.entry.version,
            # An approval covers the values that the approver saw.
            execution=replace(execution, approval=None) if execution.approval else execution,
            values=encoded,
            is_supplied=record.is_supplied or self.entry.by == "caller",
            former_fingerprints=record.former_fingerprints
            if old_fingerprint in record.former_fingerprints
            else (*record.former_fingerprints, old_fingerprint),
        )

    def _check_fields(self, id: str, item_values: Values, *, require_all: bool) -> None:
        """Validate the fields against a locked schema, or add them to an unlocked one."""
        if tuple(item_values) == self.schema.fields:
            return
        if self.schema.locked:
            require_fields(self.schema, id, item_values, require_all=require_all)
        else:
            self.schema = with_fields(self.schema, item_values)

    def get_record(self, id: str, verb: str) -> Record:
        """Return an item with this entry's changes so far, unless the writer's view is stale."""
        if record := self.changed.get(id):
            return record
        if (record := self.collection.get(id)) is None:
            raise Refused(
                f"Cannot {verb} item {quote(id)}: no item has that ID. Copy the ID exactly as it "
                "is listed, with any zeros in front. If the item is new, add this one first.",
                "unknown_item",
            )
        expected_version = self.entry.update.expected_version
        if expected_version is not None and record.version > expected_version:
            raise Refused(
                f"Cannot {verb} item {quote(id)}: it changed at version {record.version}, after "
                f"the expected version {expected_version}. Look at the item again.",
                "version_conflict",
            )
        return record
