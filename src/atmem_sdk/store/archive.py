"""Lossless export and import of a task's log, tool calls and requests, as JSON Lines."""

import codecs
import zlib
from collections.abc import Iterable, Iterator
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, Struct

from atmem_sdk.errors import Refused
from atmem_sdk.state import State, limits
from atmem_sdk.state.update import decode_entry
from atmem_sdk.store import formats, legacy_markers
from atmem_sdk.store.log import LogHead, LogRow, TaskLog, apply_row
from atmem_sdk.store.requests import RequestRecord, RequestStore
from atmem_sdk.store.tool_calls import ToolCallRecord, ToolCallStore
from atmem_sdk.thread_names import parse_task_name

FORMAT_VERSION = 2
"""Format 2 adds record lines after the entries, and entry keys that older releases cannot read."""
_MAX_TIMESTAMP = 253_370_764_800

_Record: TypeAlias = ToolCallRecord | RequestRecord


class _FormatMarker(Struct):
    atmem_log: int


class _ArchiveHeader(_FormatMarker, omit_defaults=True):
    name: str
    created: Annotated[float, Meta(ge=0, le=_MAX_TIMESTAMP)]
    entries: Annotated[int, Meta(ge=0)]
    records: Annotated[int, Meta(ge=0)] = 0


class _EntryLine(Struct, omit_defaults=True, forbid_unknown_fields=True):
    crc: int
    entry: msgspec.Raw
    key: Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS, pattern="^[^\0]+$")] | None = None


class _RecordLine(Struct, forbid_unknown_fields=True):
    crc: int
    record: msgspec.Raw


class Archive(Struct):
    """An exported log that has been validated by replaying it."""

    name: str
    created: float
    rows: list[LogRow]
    head: LogHead
    tool_calls: list[ToolCallRecord] = []
    requests: list[RequestRecord] = []


def write_archive(log: TaskLog, created: float, version: int) -> Iterator[bytes]:
    """Yield the header line, a line for each entry up to `version`, and a line for each record."""
    records: list[_Record] = [*ToolCallStore(log).list_records()]
    if parsed_name := parse_task_name(log.name):
        thread_id, task_number = parsed_name
        request_store = RequestStore(log.database, log.address.namespace, thread_id)
        records += request_store.list_task_records(task_number)
    header = _ArchiveHeader(FORMAT_VERSION, log.name, created, version, len(records))
    yield msgspec.json.encode(header) + b"\n"
    for row in log.read_rows(0, version):
        line = _EntryLine(zlib.crc32(row.json), msgspec.Raw(row.json), row.key)
        yield msgspec.json.encode(line) + b"\n"
    for record_json in map(msgspec.json.encode, records):
        record_line = _RecordLine(zlib.crc32(record_json), msgspec.Raw(record_json))
        yield msgspec.json.encode(record_line) + b"\n"


def read_archive(lines: Iterable[bytes]) -> Archive:
    """Parse and replay an exported log. Raises `Refused` if it is invalid or incomplete."""
    nonblank_lines = (
        (line_number, line) for line_number, line in enumerate(lines, 1) if line.strip()
    )
    header = _decode_header(next(nonblank_lines, (1, b""))[1].removeprefix(codecs.BOM_UTF8))
    archive = Archive(header.name, header.created, [], LogHead(State(), 0))
    seen_keys: set[str | None] = set()
    records: list[_Record] = []
    for line_number, line in nonblank_lines:
        try:
            if header.records and len(archive.rows) == header.entries:
                records.append(_decode_record(line))
                continue
            row = _decode_row(line, len(archive.rows) + 1)
            if row.key in seen_keys and row.key is not None:
                raise ValueError("its idempotency key was used before")
            archive.head = apply_row(archive.head, row)
        except (ValueError, ArithmeticError, RecursionError, Refused) as error:
            raise Refused(
                f"Line {line_number} of the log cannot be used: {error}", "invalid_file"
            ) from None
        archive.rows.append(row)
        seen_keys.add(row.key)
    _check_count("entries", header.entries, len(archive.rows))
    _check_count("records", header.records, len(records))
    archive.tool_calls = legacy_markers.extract_tool_calls((r.key, r.json) for r in archive.rows)
    archive.tool_calls += [record for record in records if isinstance(record, ToolCallRecord)]
    archive.requests = [record for record in records if isinstance(record, RequestRecord)]
    return archive


def _check_count(line_type: str, expected_count: int, actual_count: int) -> None:
    if actual_count != expected_count:
        raise Refused(
            f"The log should have {expected_count:,} {line_type} and has {actual_count:,}. "
            "Export it again.",
            "invalid_file",
        )


def _decode_record(text: bytes) -> _Record:
    line = msgspec.json.decode(text, type=_RecordLine)
    if zlib.crc32(line.record) != line.crc:
        raise ValueError("it was changed after the export")
    record: _Record = msgspec.json.decode(line.record, type=_Record)
    return record


def _decode_header(line: bytes) -> _ArchiveHeader:
    try:
        if (format_version := msgspec.json.decode(line, type=_FormatMarker).atmem_log) not in (
            1,
            FORMAT_VERSION,
        ):
            raise Refused(
                f"The log is in format {format_version}, from a newer release. Upgrade atmem-sdk.",
                "invalid_file",
            )
        return msgspec.json.decode(line, type=_ArchiveHeader)
    except (ValueError, RecursionError) as error:
        raise Refused(
            f"This is not a log from `atmem-sdk tasks export`: {error}", "invalid_file"
        ) from None


def _decode_row(text: bytes, version: int) -> LogRow:
    line = msgspec.json.decode(text, type=_EntryLine)
    if len(line.entry) > limits.MAX_UPDATE_BYTES or zlib.crc32(line.entry) != line.crc:
        raise ValueError("it was changed after the export")
    entry = decode_entry(line.entry)
    if entry.version != version:
        raise ValueError(f"it holds version {entry.version}, where {version} should follow")
    if not 0 <= entry.at <= _MAX_TIMESTAMP:
        raise ValueError("its time is out of range")
    return LogRow(entry, line.key, formats.get_timestamp_us(entry), bytes(line.entry))
