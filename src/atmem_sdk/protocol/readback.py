"""Parses a view back into data, for scripted policies that must see only what a model sees."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from atmem_sdk.protocol.view import BOUND_HEADINGS, HEADINGS, ITEM_GROUPS, SOURCE_GROUPS, TOO_LONG
from atmem_sdk.state import Counts, SnapshotItem, SnapshotSource
from atmem_sdk.state.update import Phase
from atmem_sdk.state.values import read_number

_SUMMARY = re.compile(
    r"(?:Phase: (\w+)\. )?Items: (\d+) remaining.*?, (\d+) finished, (\d+) skipped"
    r"(?:, (\d+) failed)?"
)
_OMITTED_COUNT = re.compile(r"^(\d+) more not shown", re.MULTILINE)
_SNAPSHOT = re.compile(r'^\{"phase"', re.MULTILINE)
_GROUPS = {heading: group for group, heading in [*HEADINGS.items(), *BOUND_HEADINGS.items()]}
_decode_next_value = json.JSONDecoder(parse_float=read_number).raw_decode


class ParsedView(Struct, frozen=True):
    """What a view shows.

    Attributes:
        rules: The caller's constraints.
        constraints: The model's constraints.
        omitted_count: The number of rows that did not fit into the budget.
    """

    phase: Phase = "harvest"
    rules: list[str] = []
    constraints: list[str] = []
    sources: list[SnapshotSource] = []
    fields: list[str] = []
    locked: bool = False
    items: list[SnapshotItem] = []
    counts: Counts = Counts()
    omitted_count: int = 0


def read_view(text: str) -> ParsedView:
    """Return the data in a view of either dialect."""
    summary, omitted_count = _SUMMARY.search(text), _OMITTED_COUNT.search(text)
    if not summary:
        return ParsedView()
    data: dict[str, Any] = {"rules": [], "constraints": [], "sources": [], "items": []}
    for group, row in _iter_rows(text):
        if group in ITEM_GROUPS:
            data["items"].append(_zip_to_dict(row, "id", "values", "reason") | {"status": group})
        elif group in SOURCE_GROUPS:
            data["sources"].append(_zip_to_dict(row, "id", "reason") | {"status": group.split()[0]})
        elif group.endswith("fields"):
            data |= {"fields": row[0], "locked": group == "locked fields"}
        else:
            data["rules" if group == "rules" else "constraints"].append(row[0])
    if snapshot := _SNAPSHOT.search(text):
        data |= _decode_next_value(text, snapshot.start())[0]
    phase, counts = summary[1] or "execute", summary.groups("0")[1:]
    data["counts"] = _zip_to_dict([int(count) for count in counts], *Counts.__struct_fields__)
    data |= {"phase": phase, "omitted_count": int(omitted_count[1]) if omitted_count else 0}
    return msgspec.convert(data, ParsedView)


def _zip_to_dict(row: list[Any], *names: str) -> dict[str, Any]:
    return dict(zip(names, row, strict=False))


def _iter_rows(text: str) -> Iterator[tuple[str, list[Any]]]:
    group = "found"
    for line in text.split("\n"):
        group = _GROUPS.get(line, group)
        if line.startswith("- ") and group != "found":
            line, row, end = line.removesuffix(f" {TOO_LONG}"), [], 1
            while end < len(line):
                value, end = _decode_next_value(line, end + 1)
                row.append(value)
            yield group, row


def as_snapshot(view: ParsedView, update: Mapping[str, Any]) -> dict[str, Any]:
    """Return the snapshot that has the same effect on `view` as the delta `update`."""
    sources = {
        source.id: {"id": source.id, "status": source.status, "reason": source.reason}
        for source in view.sources
    }
    items = {item.id: msgspec.structs.asdict(item) for item in view.items}
    for id in update.get("sources", ()):
        sources.setdefault(id, {"id": id, "status": "unread"})
    for add in update.get("add", ()):
        new = {"id": add["id"], "values": add["values"], "status": "remaining"}
        items.setdefault(add["id"], new | {"distinct": add.get("distinct")})
    for amend in update.get("amend", ()):
        item = items.setdefault(amend["id"], {"id": amend["id"]})
        item["values"] = (item.get("values") or {}) | amend["values"]
    for rows, key, status in (
        (items, "reopen", "remaining"),
        (items, "finish", "finished"),
        (items, "skip", "skipped"),
        (items, "start", "started"),
        (sources, "read", "read"),
        (sources, "skip_sources", "skipped"),
    ):
        for target in update.get(key, ()):
            change = {"id": target} if isinstance(target, str) else target
            rows[change["id"]] = rows.get(change["id"], {}) | change | {"status": status}
    widen = update.get("widen") or {}
    fields = [*view.fields, *update.get("fields", ()), *widen.get("fields", ())]
    snapshot = {
        "phase": update.get("phase") or view.phase,
        "constraints": list(dict.fromkeys([*view.constraints, *update.get("constraints", ())])),
        "sources": [_drop_defaults(source) for source in sources.values()],
        "fields": list(dict.fromkeys(fields)),
        "locked": view.locked or update.get("lock", False),
        "widen_reason": widen.get("reason"),
        "items": [_drop_defaults(item) for item in items.values()],
    } | {key: update.get(key) for key in ("find", "ask", "give_up")}
    return {key: value for key, value in snapshot.items() if value is not None}


def _drop_defaults(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if value is not None and value is not False}
