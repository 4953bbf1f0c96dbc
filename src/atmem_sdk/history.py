"""Filters a log entry down to the changes of one item."""

from typing import Any

from msgspec.structs import replace

from atmem_sdk.state import Entry, Update

_PART_KEYS = (
    *("add", "amend", "reopen", "resolve", "reject"),
    *("fail", "skip", "request_approval", "begin"),
)


def filter_entry(entry: Entry, id: str) -> Entry | None:
    """Return `entry` with only its changes to the item `id`, or None if it has none."""
    update = entry.update
    parts: dict[str, Any] = {}
    for key in _PART_KEYS:
        if (all_parts := getattr(update, key)) and (
            item_parts := [part for part in all_parts if part.id == id]
        ):
            parts[key] = item_parts
    for key in ("approve", "finish", "release", "start"):
        if id in getattr(update, key):
            parts[key] = [id]
    for key in ("claim", "renew"):
        if (lease := getattr(update, key)) and lease.id == id:
            parts[key] = lease
    for key in ("results", "attempt_tokens"):
        if parts and id in (by_id := getattr(update, key)):
            parts[key] = {id: by_id[id]}
    return replace(entry, update=Update(**parts)) if parts else None
