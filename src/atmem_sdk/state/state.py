"""The state of a task at one version, and the queries on it."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice, takewhile
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from msgspec import Struct, field

from atmem_sdk.state import query, values
from atmem_sdk.state.collection import (
    ATTEMPTED,
    AWAITING_APPROVAL,
    FAILED,
    FINISHED,
    OPEN,
    REQUEUED,
    SKIPPED,
    RecordCollection,
)
from atmem_sdk.state.record import NO_EXECUTION, ApprovalRecord, Record, Stage, Status
from atmem_sdk.state.update import Phase, RetryPolicy, ToolBinding
from atmem_sdk.state.values import quote

T = TypeVar("T")
SourceStatus: TypeAlias = Literal["unread", "read", "skipped"]
RecordKind: TypeAlias = Literal["item", "source"]
TaskOutcome: TypeAlias = Literal["incomplete", "all_finished", "some_skipped", "some_failed"]
SOURCE_STATUS: dict[Status, SourceStatus] = {
    "remaining": "unread",
    "finished": "read",
    "skipped": "skipped",
}


class InvalidItemError(ValueError):
    """Stored values no longer pass the validators of the task's `item_type`.

    Attributes:
        unvalidated_values: An instance of the type that holds the stored JSON values.
    """

    def __init__(self, message: str, unvalidated_values: object) -> None:
        super().__init__(message)
        self.unvalidated_values = unvalidated_values


class Approval(Struct, frozen=True):
    """A tool call that needs a person's approval."""

    tool: str
    arguments: dict[str, Any]
    is_approved: bool


class Item(Struct, Generic[T], frozen=True):
    """One unit of work.

    Attributes:
        reason: Why it was last skipped or reopened.
        late: A slow worker finished it after it had been reissued or skipped, so it may have
            been handled twice.
        result: What the attempt that finished it returned.
        error: The error of its last unsuccessful attempt, until an attempt succeeds. If its
            values no longer pass the `item_type`, this says so and `values` is not validated.
        failure_count: The unsuccessful attempts at its current step.
        attempt_token: The fencing token of its unsettled attempt, if it has one.
        idempotency_key: A UUID-formatted key that all attempts at one step share. It is empty
            before the first attempt, and changes when a finished item is reopened.
        step_results: The result of each finished step, by the step's name.
        approval: The call that waits for approval, or that was approved and has not succeeded.
    """

    id: str
    values: T
    status: Status = "remaining"
    reason: str | None = None
    late: bool = False
    result: Any = None
    error: str | None = None
    failure_count: int = 0
    attempt_token: int | None = None
    idempotency_key: str = ""
    step_results: dict[str, Any] = {}
    approval: Approval | None = None


class Source(Struct, frozen=True):
    """A file, thread or page to collect items from."""

    id: str
    status: SourceStatus
    reason: str | None = None


class Constraint(Struct, frozen=True):
    """A condition on the whole task, given by the caller or noted by the model."""

    text: str
    by: Literal["caller", "model"]


class Schema(Struct, frozen=True):
    """The items' fields.

    Attributes:
        by_caller: The caller locked it, so a model cannot widen it.
        json_schema: The JSON Schema of the task's `item_type`, if it has one.
    """

    fields: tuple[str, ...] = ()
    locked: bool = False
    by_caller: bool = False
    json_schema: dict[str, Any] | None = None


class Counts(Struct, frozen=True):
    """Items by status."""

    remaining: int = 0
    finished: int = 0
    skipped: int = 0
    failed: int = 0


class Blocker(Struct, frozen=True):
    """A remaining item or an unread source."""

    kind: RecordKind
    id: str

    def __str__(self) -> str:
        return f"{self.kind} {quote(self.id)}"


class _RecordMapping(Mapping[str, T]):
    def __init__(self, collection: RecordCollection, convert: Callable[[Record], T]) -> None:
        self._collection, self._convert = collection, convert

    def __getitem__(self, id: str) -> T:
        if (record := self._collection.get(id)) is None:
            raise KeyError(id)
        return self._convert(record)

    def __contains__(self, id: object) -> bool:
        return isinstance(id, str) and self._collection.get(id) is not None

    def __iter__(self) -> Iterator[str]:
        return (record.id for record in self._collection)

    def __len__(self) -> int:
        return len(self._collection)

    def __repr__(self) -> str:
        return repr(dict(self)) if len(self) <= 20 else f"<{len(self)} by ID>"


class State(Struct, Generic[T], frozen=True):
    """A task at one version. It is immutable, so any thread may keep and read it.

    Attributes:
        environment: The identity of the environment that an agent works on this task in.
        complete: It was marked complete, and no work has arrived since. See also `outcome`.
        retry_policy: How failing items are retried.
        tools: The bound tools, in the order in which they were first bound.
        has_supplied_items: The caller has added at least one item.
    """

    version: int = 0
    goal: str | None = None
    environment: str | None = None
    phase: Phase = "harvest"
    constraints: tuple[Constraint, ...] = ()
    schema: Schema = Schema()
    complete: bool = False
    retry_policy: RetryPolicy = RetryPolicy()
    tools: tuple[ToolBinding, ...] = ()
    has_supplied_items: bool = False
    item_records: RecordCollection = field(default_factory=RecordCollection)
    source_records: RecordCollection = field(default_factory=RecordCollection)
    read_values: Callable[[bytes], Any] = values.decode

    @property
    def items(self) -> Mapping[str, Item[T]]:
        """The items by ID, in the order in which they were added."""
        return _RecordMapping(self.item_records, self.build_item)

    @property
    def sources(self) -> Mapping[str, Source]:
        """The sources by name, in the order in which they were added."""
        return _RecordMapping(
            self.source_records, lambda r: Source(r.id, SOURCE_STATUS[r.status], r.reason)
        )

    @property
    def counts(self) -> Counts:
        """How many items have each status."""
        counts = self.item_records.counts
        return Counts(
            self.item_records.remaining_count, counts[FINISHED], counts[SKIPPED], counts[FAILED]
        )

    @property
    def outcome(self) -> TaskOutcome:
        """`all_finished` only if the task is complete, and nothing was skipped or has failed."""
        if not self.complete:
            return "incomplete"
        if self.item_records.counts[FAILED]:
            return "some_failed"
        has_skipped = self.item_records.counts[SKIPPED] or self.source_records.counts[SKIPPED]
        return "some_skipped" if has_skipped else "all_finished"

    @property
    def steps(self) -> tuple[str, ...]:
        """The steps of the bound tools, in order."""
        return tuple(dict.fromkeys(tool.step for tool in self.tools if tool.step))

    @property
    def active(self) -> bool:
        """Whether the task has any item, constraint or source."""
        return bool(self.item_records or self.source_records or self.constraints)

    def build_item(self, record: Record) -> Item[T]:
        """Return the public `Item` for `record`, with its values decoded."""
        execution = record.execution
        steps = execution.steps
        try:
            item_values, error = self.read_values(record.values), execution.error
        except InvalidItemError as invalid:
            item_values, error = invalid.unvalidated_values, str(invalid)
        if execution is NO_EXECUTION:
            return Item(
                record.id, item_values, record.status, record.reason, record.late, None, error
            )
        return Item(
            record.id,
            item_values,
            record.status,
            record.reason,
            record.late,
            execution.result and values.decode_any(execution.result),
            error,
            execution.failure_count,
            record.attempt.token if record.attempt else None,
            _derive_idempotency_key(record),
            {step: values.decode_any(result) for step, result in steps} if steps else {},
            _convert_approval(execution.approval) if execution.approval else None,
        )

    def get_record(self, id: str) -> Record | None:
        """Return the stored record of the item `id`, or None if there is no such item."""
        return self.item_records.get(id)

    def get_index(self, id: str, kind: RecordKind = "item") -> int:
        """Return an item's or source's index in insertion order. Raises `KeyError` if unknown."""
        return self._get_collection(kind).get_index(id)

    def select_records(
        self,
        kind: RecordKind = "item",
        *,
        stage: Stage | None = None,
        containing: str | None = None,
        run: str = "",
        now: float = 0.0,
    ) -> Iterator[Record]:
        """Iterate over the stored records of the items or the sources, in insertion order.

        Args:
            kind: Whether to select items or sources.
            stage: Select only the records at this stage.
            containing: Select only the records whose ID, values or reason contain this text, in
                any letter case.
            run: The run for which `stage` is evaluated.
            now: The time at which `stage` is evaluated, from `Task.now`.
        """
        return query.select_records(self._get_collection(kind), stage, containing, run, now)

    def _get_collection(self, kind: RecordKind) -> RecordCollection:
        return self.item_records if kind == "item" else self.source_records

    def count_stages(self, run: str, now: float) -> dict[Stage, int]:
        """Return the number of items at each stage, for `run` at the time `now`."""
        return query.count_stages(self.item_records, run, now)

    def count_sources(self) -> dict[SourceStatus, int]:
        """Return the number of sources that have each status."""
        counts = self.source_records.counts
        return {"unread": counts[OPEN], "read": counts[FINISHED], "skipped": counts[SKIPPED]}

    def count_attempts(self) -> int:
        """Return the number of items that have an unsettled attempt."""
        return self.item_records.counts[ATTEMPTED]

    def count_blockers(self) -> int:
        """Return the number of unread sources and remaining items."""
        return self.source_records.remaining_count + self.item_records.remaining_count

    def find_validation_error(self, id: str) -> str | None:
        """Return why an item's stored values no longer pass the `item_type`, if they do not."""
        try:
            if self.read_values is not values.decode and (record := self.item_records.get(id)):
                self.read_values(record.values)
        except InvalidItemError as invalid:
            return str(invalid)
        return None

    def get_tool(self, name: str | None) -> ToolBinding | None:
        """Return the binding of the tool with this name, if it has one."""
        for tool in self.tools:
            if tool.name == name:
                return tool
        return None

    def get_next_step(self, record: Record) -> str | None:
        """Return the first step that the item has not finished, or None if there is none."""
        finished_steps = dict(record.execution.steps)
        return next((step for step in self.steps if step not in finished_steps), None)

    def iter_available(self, now: float) -> Iterator[Record]:
        """Yield the items that an attempt may start on. Requeued items follow the others."""

        def is_available(record: Record) -> bool:
            return record.get_stage("", now) == "remaining"

        collection = self.item_records
        yield from collection.iter_by_status(OPEN)
        yield from takewhile(is_available, collection.iter_requeued())
        yield from filter(is_available, collection.iter_reservations())

    def blockers(self) -> Iterator[Blocker]:
        """Yield the unread sources, and then the remaining items."""
        yield from (
            Blocker("source", record.id) for record in self.source_records.iter_by_status(OPEN)
        )
        groups = map(
            self.item_records.iter_by_status, (ATTEMPTED, OPEN, REQUEUED, AWAITING_APPROVAL)
        )
        yield from (Blocker("item", record.id) for record in chain.from_iterable(groups))

    def get_failures(self) -> dict[str, str]:
        """Return the errors of the failed items, by ID."""
        return {
            record.id: record.execution.error or ""
            for record in self.item_records.iter_by_status(FAILED)
        }

    def why_skipped(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return two mappings from ID to reason: for the skipped items and the skipped sources."""
        items, sources = (
            {record.id: record.reason or "" for record in collection.iter_by_status(SKIPPED)}
            for collection in (self.item_records, self.source_records)
        )
        return items, sources

    def why_blocked(self) -> str | None:
        """Return a message of bounded length that names the blockers, or None if there are none."""
        total = self.count_blockers()
        if not total:
            return None
        listed = [str(blocker) for blocker in islice(self.blockers(), 10)]
        suffix = f" and {total - len(listed):,} more" if total > len(listed) else ""
        return (
            f"The task is not complete. Still open: {', '.join(listed)}{suffix}. "
            "Handle each and record it, or skip it with a reason."
        )


def _convert_approval(record: ApprovalRecord) -> Approval:
    return Approval(record.tool, values.decode(record.arguments), record.is_approved)


def _derive_idempotency_key(record: Record) -> str:
    execution = record.execution
    if not execution.key_seed:
        return ""
    identity = f"{len(execution.steps)} {execution.key_seed}\0{record.id}"
    key = hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()
    return f"{key[:8]}-{key[8:12]}-4{key[13:16]}-8{key[17:20]}-{key[20:]}"
