"""Converts the log entries in which release 0.1.0 stored tool calls and requests into records.

The migration to revision 0003 and the import of an exported log both use this module.
"""

import re
from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from atmem_sdk.store.requests import PositiveInt, RequestRecord, encode_request_id
from atmem_sdk.store.tool_calls import ToolCallRecord
from atmem_sdk.thread_names import split_task_name

_MARKER_KEY = re.compile(
    r"(?P<call_key>[0-9a-f]{16} (?P<call_id>.+)) (?P<attempt>[0-9]{1,9}) (?P<event>begin|end)"
)


class _MarkerUpdate(Struct, forbid_unknown_fields=True):
    find: str


class _MarkerEntry(Struct):
    update: _MarkerUpdate


class _RequestValues(Struct, forbid_unknown_fields=True):
    task: PositiveInt


class _RequestItem(Struct):
    id: str
    values: _RequestValues


class _RequestUpdate(Struct, forbid_unknown_fields=True):
    add: list[_RequestItem]
    finish: list[str]
    complete: Literal[True]


class _RequestEntry(Struct):
    update: _RequestUpdate
    at: float


def extract_tool_calls(entries: Iterable[tuple[str | None, bytes]]) -> list[ToolCallRecord]:
    """Return the records for the tool-call markers in one task's log.

    Args:
        entries: The idempotency key and the JSON of each entry, oldest first.
    """
    records: dict[tuple[str, int], ToolCallRecord] = {}
    for key, entry_json in entries:
        if not (key and (marker := _MARKER_KEY.fullmatch(key))):
            continue
        try:
            text = msgspec.json.decode(entry_json, type=_MarkerEntry).update.find
        except msgspec.DecodeError:
            continue
        attempt = marker["call_key"], int(marker["attempt"])
        text = text.removeprefix(f"tool call {marker['call_id']} ")
        if marker["event"] == "begin" and re.fullmatch("begun [0-9a-f]{8}", text):
            records[attempt] = ToolCallRecord(*attempt, text.removeprefix("begun "), "started")
        elif marker["event"] == "end" and (record := records.get(attempt)):
            records[attempt] = replace(record, status="paused" if text == "paused" else "blocked")
    return list(records.values())


def parse_request_task_name(task_name: str) -> str | None:
    """Return the thread ID in a name of the form `thread#requests`, or None for any other name."""
    parts = split_task_name(task_name)
    return parts[0] if parts and parts[1] == "requests" else None


def extract_requests(entry_jsons: Iterable[bytes]) -> tuple[list[RequestRecord], bool]:
    """Return the records in the log of a `thread#requests` task, and whether it has nothing else.

    Args:
        entry_jsons: The JSON of each entry, oldest first.
    """
    records: dict[str, RequestRecord] = {}
    has_only_requests = True
    for entry_json in entry_jsons:
        try:
            entry = msgspec.json.decode(entry_json, type=_RequestEntry)
        except msgspec.DecodeError:
            has_only_requests = False
            continue
        for item in entry.update.add:
            key = encode_request_id(item.id)
            records.setdefault(
                key, RequestRecord(len(records) + 1, key, item.values.task, entry.at)
            )
    return list(records.values()), has_only_requests
