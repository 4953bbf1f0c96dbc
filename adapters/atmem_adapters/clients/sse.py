"""Parses and encodes server-sent events (SSE), and merges the deltas that they carry."""

import re
from collections.abc import Iterable
from typing import Any

from atmem_adapters.clients.content import Json, encode_json
from atmem_sdk.state import values

_IDENTIFIER_KEYS = ("id", "type", "role", "name", "finish_reason")


def parse_events(stream: bytes) -> list[Json]:
    events = []
    for frame in re.sub(rb"\r\n?", b"\n", stream).split(b"\n\n"):
        lines = [line[5:] for line in frame.split(b"\n") if line.startswith(b"data:")]
        if (data := b"\n".join(lines).strip()) not in (b"", b"[DONE]"):
            events.append(values.decode(data))
    return events


class SseParser:
    """Parses a stream incrementally. It buffers a frame that a chunk leaves incomplete."""

    _buffer = b""

    def parse_chunk(self, chunk: bytes) -> list[Json]:
        received = (self._buffer + chunk).replace(b"\r\n", b"\n")
        frames, _, self._buffer = received.rpartition(b"\n\n")
        return parse_events(frames)


def encode_events(events: Iterable[Json]) -> bytes:
    return "".join(
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {encode_json(event)}\n\n"
        for event in events
    ).encode()


def merge_delta(target: Json, delta: Json) -> None:
    """Merge `delta` into `target`. Strings are concatenated, except identifiers."""
    for key, value in delta.items():
        current = target.get(key)
        if isinstance(value, dict):
            target[key] = current or {}
            merge_delta(target[key], value)
        elif isinstance(value, list):
            target[key] = _merge_list_deltas(current or [], value)
        elif isinstance(current, str) and isinstance(value, str) and key not in _IDENTIFIER_KEYS:
            target[key] = None  # CPython extends a string in place if it has one reference.
            current += value
            target[key] = current
        elif current in (None, ""):
            target[key] = value


def _merge_list_deltas(items: list[Any], deltas: list[Any]) -> list[Any]:
    """Merge by `index`. Some servers give every tool call index 0, so a new ID starts an item."""
    for delta in deltas:
        if not (isinstance(delta, dict) and "index" in delta):
            items.append(delta)
            continue
        item = next((i for i in reversed(items) if i.get("index") == delta["index"]), None)
        if item is None or (delta.get("id") or item.get("id")) != item.get("id"):
            items.append(item := {})
        merge_delta(item, delta)
    return items
