"""The request-to-task table: which of a conversation thread's tasks each user request works on.

The rows belong to the thread, so they outlive the deletion of any one of its tasks.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import asdict

from atmem_sdk.errors import Refused
from atmem_sdk.state.limits import MAX_VERSION
from atmem_sdk.store.database import Database, Execute
from atmem_sdk.store.record_statements import get_request_statements

R = TypeVar("R")

_MAX_KEY_CHARS = 64
"""With the longest namespace and thread ID, a key must fit into a row of a Postgres index."""
PositiveInt: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_VERSION)]


class RequestRecord(Struct, frozen=True, tag="request", forbid_unknown_fields=True):
    """A request's assignment to a task. The field names are SQL columns and keys in exports.

    Attributes:
        sequence: The 1-based index of the record among those of its thread.
        request_key: The request's ID, or its SHA-256 unless it is short and printable ASCII.
        task_number: The number of the thread's task, from 1.
        created: The time of the assignment, in seconds since the epoch.
    """

    sequence: PositiveInt
    request_key: Annotated[str, Meta(max_length=_MAX_KEY_CHARS, pattern="^[ -~]+$")]
    task_number: PositiveInt
    created: float


def encode_request_id(request_id: str) -> str:
    """Return the `request_key` under which `request_id` is stored."""
    if 0 < len(request_id) <= _MAX_KEY_CHARS and request_id.isascii() and request_id.isprintable():
        return request_id
    return hashlib.sha256(request_id.encode(errors="surrogatepass")).hexdigest()


class RequestStore:
    """The request records of one thread. Every method is safe to retry."""

    def __init__(
        self, database: Database, namespace: str, thread_id: str, execute: Execute | None = None
    ) -> None:
        self._database, self._execute = database, execute or database.execute
        self._namespace, self._thread_id = namespace, thread_id
        self._thread_key = {"namespace": namespace, "thread": thread_id}
        self._sql = get_request_statements(database.backend)

    def find_record(self, request_id: str) -> RequestRecord | None:
        """Return the record of `request_id`, or None if it has not been assigned."""
        records = self._select(self._sql.select_by_key, request_key=encode_request_id(request_id))
        return records[0] if records else None

    def list_records(self, limit: int | None = None) -> list[RequestRecord]:
        """Return up to `limit` records, latest first."""
        limit = MAX_VERSION if limit is None else min(max(limit, 0), MAX_VERSION)
        return self._select(self._sql.select_latest, limit=limit)

    def list_task_records(self, task_number: int) -> list[RequestRecord]:
        """Return the records of the requests that were assigned to one task, oldest first."""
        return self._select(self._sql.select_by_task, task_number=task_number)

    def assign_task(self, request_ids: Sequence[str], task_number: int) -> int:
        """Assign all of `request_ids` unless one has a task, and return their task's number."""
        if isinstance(request_ids, str) or not request_ids:
            raise Refused(f"request_ids must be a non-empty list, not {request_ids!r:.80}.")
        if not 1 <= task_number <= MAX_VERSION:
            raise Refused(f"task_number must be from 1 to {MAX_VERSION}, not {task_number}.")
        now = self._database.now()
        return self.run_atomically(lambda store: store._append(request_ids, task_number, now))

    def run_atomically(self, operation: Callable[["RequestStore"], R]) -> R:
        """Call `operation` with a store on this thread that uses one transaction."""
        return self._database.run_in_transaction(
            lambda execute: operation(
                RequestStore(self._database, self._namespace, self._thread_id, execute)
            )
        )

    def _append(self, request_ids: Sequence[str], task_number: int, now: float) -> int:
        keys = dict.fromkeys(map(encode_request_id, request_ids))
        while True:
            # Read the sequence first: a writer that commits after this read takes the next number.
            last_sequence = max((record.sequence for record in self.list_records(1)), default=0)
            if existing := next(filter(None, map(self.find_record, request_ids)), None):
                return existing.task_number
            first, *others = (
                RequestRecord(sequence, key, task_number, now)
                for sequence, key in enumerate(keys, last_sequence + 1)
            )
            if self._insert([first]):
                self._insert(others)
                return task_number

    def merge_records(self, records: Iterable[RequestRecord]) -> bool:
        """Add the missing records from another database, and return whether there were any.

        Raises:
            Refused: The thread has different requests here. Nothing is written.
        """
        by_sequence = {record.sequence: record for record in self.list_records()}
        keys, missing = {record.request_key for record in by_sequence.values()}, []
        for record in records:
            if by_sequence.get(record.sequence) == record:
                continue
            if record.sequence in by_sequence or record.request_key in keys:
                raise Refused(
                    f"The thread {self._thread_id!r} has other requests in this "
                    f"database, which conflict with request {record.sequence}.",
                    "conflict",
                )
            by_sequence[record.sequence] = record
            keys.add(record.request_key)
            missing.append(record)
        return self._insert(missing)

    def delete_records(self) -> None:
        """Delete all of the thread's records."""
        self._execute(self._sql.delete_thread, self._thread_key)
        self._database.erase_deleted_rows()

    def _select(self, sql: str, **parameters: Any) -> list[RequestRecord]:
        rows = self._execute(sql, self._thread_key | parameters).rows
        return [RequestRecord(*row) for row in rows]

    def _insert(self, records: Sequence[RequestRecord]) -> bool:
        rows = [asdict(record) | self._thread_key for record in records]
        return bool(rows) and self._execute(self._sql.insert, rows).row_count > 0


def list_thread_ids(database: Database, namespace: str) -> list[str]:
    """Return the sorted IDs of the namespace's threads that have a request."""
    sql = get_request_statements(database.backend).select_threads
    return sorted(id for (id,) in database.execute(sql, {"namespace": namespace}).rows)


def prune_requests(database: Database, namespace: str, cutoff: float) -> bool:
    """Delete the records of threads with no request since `cutoff`. Return whether any existed."""
    sql = get_request_statements(database.backend).delete_idle_threads
    return database.execute(sql, {"namespace": namespace, "created": cutoff}).row_count > 0
