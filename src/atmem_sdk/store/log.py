"""One task's rows: its append-only log and its latest snapshot."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from atmem_sdk.errors import DamagedLog, Refused, StoreError, TaskNotFound
from atmem_sdk.logger import logger
from atmem_sdk.state import Entry, State, apply_entry
from atmem_sdk.state.limits import MAX_VERSION
from atmem_sdk.state.update import decode_entry
from atmem_sdk.store import formats
from atmem_sdk.store.database import Database, Execute
from atmem_sdk.store.statements import get_statements

R = TypeVar("R")

MAX_BATCH_SIZE = 1_000
_FIRST_BATCH_SIZE = 8
_BATCH_BYTES = 4 * 2**20
_MAX_SNAPSHOT_BYTES = 900_000_000  # Neither database stores a gigabyte in one value.


class TaskAddress(NamedTuple):
    id: int
    namespace: str
    name: str


class LogHead(Struct, frozen=True, gc=False):
    """A state, and the timestamp of the last entry that was applied to it."""

    state: State[Any]
    timestamp_us: int


class LogRow(Struct, frozen=True, gc=False):
    """A decoded entry, with the other columns of its row and its JSON."""

    entry: Entry
    key: str | None
    timestamp_us: int
    json: bytes


class LogDivergedError(Exception):
    """The log no longer contains a head's entry, after a restore from backup or a failover."""


def build_head(state: State[Any], entry: Entry, timestamp_us: int) -> LogHead:
    """Return the head after `entry`. A no-op entry, logged for its key, still takes a version."""
    is_behind = state.version != entry.version
    return LogHead(replace(state, version=entry.version) if is_behind else state, timestamp_us)


def apply_row(head: LogHead, row: LogRow) -> LogHead:
    return build_head(apply_entry(head.state, row.entry), row.entry, row.timestamp_us)


class TaskLog:
    """Reads and writes one task's rows. It is stateless."""

    def __init__(
        self, database: Database, address: TaskAddress, execute: Execute | None = None
    ) -> None:
        self.database, self.address = database, address
        self.id, self.name = address.id, address.name
        self._execute = execute or database.execute
        self._sql = get_statements(database.backend)

    def append_entry(self, head: LogHead, key: str | None, timestamp_us: int, json: bytes) -> bool:
        """Append an entry, unless `head` is stale, `key` is in use or the task has been deleted.

        Returns:
            Whether the entry was stored.
        """
        row = {
            "task": self.id,
            "version": head.state.version,
            "previous": head.timestamp_us,
            "key": key,
            "stamp": timestamp_us,
            "data": formats.encode_frame(json),
        }
        return self._execute(self._sql.append_entry, row).row_count == 1

    def insert_rows(self, rows: list[LogRow]) -> None:
        """Append rows from another log. The caller must hold the task's lock."""
        parameters = [
            {
                "task": self.id,
                "version": row.entry.version,
                "key": row.key,
                "stamp": row.timestamp_us,
                "data": formats.encode_frame(row.json),
            }
            for row in rows
        ]
        self._execute(self._sql.insert_entry, parameters)

    def read_rows(
        self, after: int, to: int = MAX_VERSION, *, timestamp_us: int | None = None
    ) -> Iterator[LogRow]:
        """Yield the rows that follow the version `after`, up to the version `to`.

        Raises:
            LogDivergedError: The entry at `after` does not have `timestamp_us`.
            DamagedLog: An entry is missing or cannot be decoded.
            TaskNotFound: The task has been deleted.
        """
        while True:
            rows = self._select_rows(after, to)
            if timestamp_us not in (None, rows[0][0]):
                raise LogDivergedError
            if rows[0][1] is None:
                return
            for _, version, key, timestamp_us, stored in rows:
                after += 1
                yield self._decode_row(
                    after, key, timestamp_us, stored if version == after else None
                )
            if len(rows) < MAX_BATCH_SIZE:
                return

    def iter_entries(self, versions: range) -> Iterator[Entry]:
        """Yield the entries of consecutive `versions`, in ascending or descending order.

        Batches grow only while entries are small, and one entry is decoded at a time.
        """
        batch_size = _FIRST_BATCH_SIZE
        while batch := versions[:batch_size]:
            rows = self._select_rows(min(batch) - 1, max(batch))
            stored, byte_count = {row[1]: row[2:] for row in rows}, 0
            for version in batch:
                row = self._decode_row(version, *stored.get(version, (None, 0, None)))
                byte_count += len(row.json)
                yield row.entry
            versions = versions[batch_size:]
            batch_size = min(
                MAX_BATCH_SIZE, batch_size * 4, 1 + batch_size * _BATCH_BYTES // byte_count
            )

    def _select_rows(self, after: int, to: int) -> list[Any]:
        parameters = {"task": self.id, "version": after, "to": to, "limit": MAX_BATCH_SIZE}
        if not (rows := self._execute(self._sql.select_entries, parameters).rows):
            raise self._build_deleted_error()
        return rows

    def replay(self, head: LogHead, to: int = MAX_VERSION) -> Iterator[tuple[LogHead, LogRow]]:
        """Yield each row after `head`, with the head that results from applying it."""
        for row in self.read_rows(head.state.version, to, timestamp_us=head.timestamp_us):
            try:
                head = apply_row(head, row)
            except Refused:  # Its message can quote values, which must stay out of logs.
                raise self._build_damaged_error(row.entry.version, "it breaks a rule") from None
            yield head, row

    def replay_to(self, head: LogHead, version: int = MAX_VERSION) -> LogHead:
        """Return the head that results from applying the rows after `head`, up to `version`."""
        last = deque(self.replay(head, version), maxlen=1)
        return last[0][0] if last else head

    def find_entry_by_key(self, key: str) -> Entry | None:
        rows = self._execute(self._sql.find_entry_by_key, {"task": self.id, "key": key}).rows
        return self._decode_row(*rows[0]).entry if rows else None

    def _decode_row(
        self, version: int, key: str | None, timestamp_us: Any, stored: bytes | None
    ) -> LogRow:
        try:
            if stored is None:
                raise ValueError("it is missing")
            json = formats.decode_frame(stored)
            if (entry := decode_entry(json)).version != version:
                raise ValueError(f"the entry of version {entry.version} is stored instead")
            return LogRow(entry, key, timestamp_us, json)
        except (ValueError, TypeError) as error:
            raise self._build_damaged_error(version, error) from None

    def select_snapshot(self, to: int = MAX_VERSION) -> tuple[LogHead, int, bytes | None]:
        """Return the empty task's head, and the timestamp and bytes of a snapshot up to `to`."""
        parameters = {"task": self.id, "version": to} | self.address._asdict()
        rows = self._execute(self._sql.select_snapshot, parameters).rows
        for created_us, timestamp_us, stored in rows:
            return LogHead(State(), created_us), timestamp_us, stored
        raise self._build_deleted_error()

    def load_snapshot(self, to: int = MAX_VERSION) -> tuple[LogHead, int]:
        """Return the snapshot's head and size in bytes, or the empty head if it is unusable."""
        empty_head, timestamp_us, stored = self.select_snapshot(to)
        try:
            if stored is not None:
                state = formats.read_snapshot(stored)
                version = state.version
                # The query returns the creation time if the snapshot's entry does not exist.
                may_be_missing = version and timestamp_us == empty_head.timestamp_us
                if may_be_missing and not any(self.read_rows(version - 1, version)):
                    raise self._build_damaged_error(version, "it is missing")
                return LogHead(state, timestamp_us), len(stored)
        except (ValueError, TypeError) as error:
            logger.warning("Rebuilding the snapshot of the task %r: %s.", self.name, error)
        return empty_head, 0

    def save_snapshot(self, head: LogHead) -> int:
        """Store a snapshot if possible, and return its size in bytes."""
        stored = formats.write_snapshot(head.state)
        row = {"task": self.id, "version": head.state.version, "previous": head.timestamp_us}
        try:
            if len(stored) <= _MAX_SNAPSHOT_BYTES:
                self._execute(self._sql.save_snapshot, row | {"data": stored})
        except StoreError as error:  # The write that triggered this is durable, so it must succeed.
            logger.warning("No snapshot of the task %r was saved. %s", self.name, error)
        return len(stored)

    def drop_snapshot(self) -> None:
        self._execute(self._sql.drop_snapshot, {"task": self.id})

    def delete_task(self) -> None:
        """Delete the task's rows. The caller must hold the task's lock."""
        for statement in self._sql.delete_task:
            self._execute(statement, {"task": self.id})

    def lock(self) -> "TaskLog":
        """Block other writers until the current transaction ends, and return this log."""
        self._execute(self._sql.lock_task, {"task": self.id})
        return self

    def run_locked(self, operation: Callable[["TaskLog"], R]) -> R:
        """Run the idempotent `operation` in a transaction that holds the task's lock."""
        database = self.database
        return database.run_in_transaction(
            lambda execute: operation(TaskLog(database, self.address, execute).lock())
        )

    def _build_damaged_error(self, version: int, cause: object) -> DamagedLog:
        return DamagedLog(f"Cannot read version {version} of the task {self.name!r}: {cause}.")

    def _build_deleted_error(self) -> TaskNotFound:
        return TaskNotFound(f"The task {self.name!r} has been deleted.")
