"""Tool-call records, which let a framework's pending tool call run at most once.

They are separate from the log, so they change neither a task's state nor its version.
"""

import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from atmem_sdk.errors import TaskNotFound
from atmem_sdk.state.limits import MAX_NAME_CHARS, MAX_VERSION
from atmem_sdk.store.database import Execute
from atmem_sdk.store.log import TaskLog
from atmem_sdk.store.record_statements import get_tool_call_statements

ToolCallStatus: TypeAlias = Literal["started", "paused", "blocked"]
_Name: TypeAlias = Annotated[str, Meta(max_length=MAX_NAME_CHARS, pattern="^[^\0]+$")]
_Counter: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_VERSION)]


class ToolCallRecord(Struct, frozen=True, tag="tool_call", forbid_unknown_fields=True):
    """One attempt at a tool call. The field names are SQL columns and keys in exports.

    Attributes:
        call_key: Identifies the call within its task.
        attempt: The 0-based index of the attempt. Only a paused attempt has a successor.
        token: Random, so that a writer recognizes its own row after a lost connection.
        status: `started` if the tool may have run, and `paused` if it stopped in order to run
            again. `blocked` means that a repeat was refused, so the attempt can no longer pause.
        sequence: Greater than that of every record of the task that was written earlier.
    """

    call_key: _Name
    attempt: _Counter
    token: _Name
    status: ToolCallStatus
    sequence: _Counter = 0


class ToolCallStore:
    """The tool-call records of one task. Every method is safe to retry."""

    def __init__(self, log: TaskLog, execute: Execute | None = None) -> None:
        self._log, self._execute = log, execute or log.database.execute
        self._sql = get_tool_call_statements(log.database.backend)

    def begin_attempt(self, call_key: str) -> ToolCallRecord | None:
        """Record an attempt, or return None if an earlier one did not end in a pause."""
        record = ToolCallRecord(call_key, 0, secrets.token_hex(8), "started")
        while not self._execute(self._sql.insert_next, self._build_parameters(record)).row_count:
            existing = self._get_record(record)
            if existing.token == record.token:
                break
            if existing.status == "started":
                self.end_attempt(existing, "blocked")
                existing = self._get_record(record)  # It may have paused first.
            if existing.status == "blocked":
                return None
            record = replace(record, attempt=record.attempt + 1)
        return record

    def end_attempt(self, record: ToolCallRecord, status: ToolCallStatus) -> None:
        """Set an attempt's status, unless it is no longer `started`."""
        self._execute(self._sql.end_attempt, self._build_parameters(replace(record, status=status)))

    def get_sequence(self) -> int:
        """Return the greatest `sequence` of the task's records, or 0 if it has none."""
        [(sequence,)] = self._execute(self._sql.select_sequence, {"task": self._log.id}).rows
        return int(sequence)

    def compute_checksum(self) -> tuple[Any, ...]:
        """Return a value that every write changes, without transferring the records."""
        return tuple(self._execute(self._sql.select_checksum, {"task": self._log.id}).rows[0])

    def list_records(self) -> list[ToolCallRecord]:
        """Return all records, in the same order on every database."""
        rows = self._execute(self._sql.select_all, {"task": self._log.id}).rows
        return [ToolCallRecord(*row) for row in sorted(rows)]

    def merge_records(self, records: Iterable[ToolCallRecord]) -> bool:
        """Add records from another database, and return whether any row changed.

        The caller must hold the task's lock.
        """
        existing = {(record.call_key, record.attempt): record for record in self.list_records()}
        merged = dict(existing)
        for record in records:
            key = record.call_key, record.attempt
            merged[key] = _merge_record(merged.get(key, record), record)
        changed = [record for key, record in merged.items() if existing.get(key) != record]
        if changed:
            self._execute(self._sql.upsert, list(map(self._build_parameters, changed)))
        return bool(changed)

    def _get_record(self, record: ToolCallRecord) -> ToolCallRecord:
        for row in self._execute(self._sql.select_attempt, self._build_parameters(record)).rows:
            return ToolCallRecord(*row)
        raise TaskNotFound(f"The task {self._log.name!r} has been deleted.")

    def _build_parameters(self, record: ToolCallRecord) -> dict[str, Any]:
        return asdict(record) | {"task": self._log.id}


def _merge_record(existing: ToolCallRecord, incoming: ToolCallRecord) -> ToolCallRecord:
    """Return the later status of one attempt. If both databases ran the call, it is blocked."""
    status: ToolCallStatus
    if existing.token != incoming.token or incoming.status == "blocked":
        status = "blocked"
    else:
        status = incoming.status if existing.status == "started" else existing.status
    return replace(existing, status=status, sequence=max(existing.sequence, incoming.sequence))
