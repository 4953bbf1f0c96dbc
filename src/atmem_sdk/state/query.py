"""Queries over a collection of records: by stage, and by text."""

from bisect import insort
from collections.abc import Iterator
from heapq import merge
from typing import get_args

from atmem_sdk.state import values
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
from atmem_sdk.state.record import Record, Stage

_CONSTANT_STATUS_CODES: dict[Stage, int] = {
    "remaining": OPEN,
    "awaiting_approval": AWAITING_APPROVAL,
    "finished": FINISHED,
    "skipped": SKIPPED,
    "failed": FAILED,
}
_VARIABLE_STAGES: dict[int, tuple[Stage, ...]] = {
    ATTEMPTED: ("remaining", "started", "claimed", "in_doubt"),
    REQUEUED: ("remaining", "backoff"),
}
"""The possible stages of the status codes whose stage depends on the run and the time."""


def count_stages(collection: RecordCollection, run: str, now: float) -> dict[Stage, int]:
    """Return the number of items at each stage, as `run` sees them at the time `now`."""
    counts = dict.fromkeys(get_args(Stage), 0)
    counts |= {stage: collection.counts[code] for stage, code in _CONSTANT_STATUS_CODES.items()}
    for code in _VARIABLE_STAGES:
        for record in collection.iter_by_status(code):
            counts[record.get_stage(run, now)] += 1
    return counts


def iter_stage(
    collection: RecordCollection, stage: Stage, run: str, now: float
) -> Iterator[Record]:
    """Return the records at `stage`, in the order in which they were added."""
    constant = (
        collection.iter_by_status(_CONSTANT_STATUS_CODES[stage])
        if stage in _CONSTANT_STATUS_CODES
        else []
    )
    variable = [
        [
            record
            for record in collection.iter_by_status(code)
            if record.get_stage(run, now) == stage
        ]
        for code, stages in _VARIABLE_STAGES.items()
        if stage in stages
    ]
    if not any(variable):
        return iter(constant)
    return merge(constant, *variable, key=lambda record: collection.get_index(record.id))


def search_records(collection: RecordCollection, query: str) -> list[Record]:
    """Return the records whose ID, values or reason contain `query` in any letter case.

    A record whose ID equals `query` comes first.
    """
    in_id, in_values = query.casefold(), values.encode(query)[1:-1].decode().casefold()
    matches = [
        record
        for record in collection
        if in_id in record.id.casefold()
        or in_values in record.values.decode().casefold()
        or (record.reason and in_id in f"{record.status} {record.reason}".casefold())
    ]
    return sorted(matches, key=lambda record: record.id != query)


def select_records(
    collection: RecordCollection, stage: Stage | None, containing: str | None, run: str, now: float
) -> Iterator[Record]:
    """Return the records at `stage` that contain a text, in insertion order."""
    if not containing:
        return iter_stage(collection, stage, run, now) if stage else iter(collection)
    matches = search_records(collection, containing)
    if matches and matches[0].id == containing:
        insort(matches, matches.pop(0), key=lambda record: collection.get_index(record.id))
    return (record for record in matches if not stage or record.get_stage(run, now) == stage)
