"""The stored bytes of entries and snapshots: a format number, a CRC-32, then the payload."""

import struct
import zlib
from itertools import chain
from typing import Any

import msgspec
import zstandard
from msgspec import Struct

from atmem_sdk.state import Constraint, Entry, Schema, State
from atmem_sdk.state.collection import RecordCollection, RecordPage
from atmem_sdk.state.record import Record
from atmem_sdk.state.update import Phase, RetryPolicy, ToolBinding

_PLAIN, _COMPRESSED = 1, 2
_HEADER = struct.Struct(">BI")
_RECORD_OVERHEAD_BYTES = 250
_COMPRESSION_THRESHOLD_BYTES = 1_900  # Postgres moves a longer value out of its row.


class _StoredPage(Struct, array_like=True):
    ids: list[str]
    status_codes: bytearray
    records: bytes


class _StoredSnapshot(Struct, array_like=True):
    version: int
    goal: str | None
    environment: str | None
    phase: Phase
    constraints: tuple[Constraint, ...]
    schema: Schema
    complete: bool
    items: list[_StoredPage]
    sources: list[_StoredPage]
    retry_policy: RetryPolicy
    tools: tuple[ToolBinding, ...]
    has_supplied_items: bool


_decode_records = msgspec.msgpack.Decoder(list[Record]).decode
_decode_snapshot = msgspec.msgpack.Decoder(_StoredSnapshot).decode


def encode_frame(payload: bytes) -> bytes:
    """Return `payload` with its header, compressed if it is long."""
    format_version = _PLAIN if len(payload) < _COMPRESSION_THRESHOLD_BYTES else _COMPRESSED
    stored = payload if format_version == _PLAIN else zstandard.compress(payload, 1)
    return _HEADER.pack(format_version, zlib.crc32(stored)) + stored


def decode_frame(stored: bytes) -> bytes:
    """Return the payload of a frame. Raises `ValueError` if it is damaged or too new."""
    body = stored[_HEADER.size :]
    format_version, crc = _HEADER.unpack_from(stored) if body else (0, None)
    if crc != zlib.crc32(body):
        raise ValueError("it is damaged")
    if format_version not in (_PLAIN, _COMPRESSED):
        raise ValueError(
            f"it is in format {format_version}, from a newer release. Upgrade atmem-sdk"
        )
    try:
        return body if format_version == _PLAIN else zstandard.decompress(body)
    except zstandard.ZstdError:
        raise ValueError("it is damaged") from None


def get_timestamp_us(entry: Entry) -> int:
    return round(entry.at * 1e6)


def get_unpacked_page_ratio(state: State[Any]) -> float:
    """Return the fraction of item pages that the next snapshot has to pack."""
    unpacked = [page.packed is None for page in state.item_records.iter_pages()]
    return sum(unpacked) / max(len(unpacked), 1)


def estimate_memory_bytes(state: State[Any]) -> int:
    """Estimate the memory use of a state whose pages have been packed by a snapshot."""
    pages = chain(state.item_records.iter_pages(), state.source_records.iter_pages())
    return sum(len(constraint.text) for constraint in state.constraints) + sum(
        zstandard.frame_content_size(page.packed) + _RECORD_OVERHEAD_BYTES * len(page.ids)
        for page in pages
        if page.packed
    )


def write_snapshot(state: State[Any]) -> bytes:
    collections = {"items": state.item_records, "sources": state.source_records}
    fields = [
        list(map(_pack_page, collections[name].iter_pages()))
        if name in collections
        else getattr(state, name)
        for name in _StoredSnapshot.__struct_fields__
    ]
    return encode_frame(msgspec.msgpack.encode(fields))


def read_snapshot(stored: bytes) -> State[Any]:
    """Decode a stored snapshot. Raises `ValueError` if it is damaged or too new."""
    fields = msgspec.structs.asdict(_decode_snapshot(decode_frame(stored)))
    items, sources = (
        RecordCollection(list(map(_load_page, fields.pop(part)))) for part in ("items", "sources")
    )
    return State(**fields, item_records=items, source_records=sources)


def _pack_page(page: RecordPage) -> _StoredPage:
    if page.packed is None:
        page.packed = zstandard.compress(msgspec.msgpack.encode(page.get_records()), 1)
    return _StoredPage(page.ids, page.status_codes, page.packed)


def _load_page(stored: _StoredPage) -> RecordPage:
    packed = stored.records
    return RecordPage(
        stored.ids,
        stored.status_codes,
        lambda: _decode_records(zstandard.decompress(packed)),
        packed,
    )
