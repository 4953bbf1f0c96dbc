"""The route that paginates a task's log, in either order and optionally for one item."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from atmem_sdk.history import filter_entry
from atmem_sdk.server.queries import HistoryQuery
from atmem_sdk.server.read_routes import MAX_PAGE_BYTES
from atmem_sdk.server.routing import RequestContext, RouteTable
from atmem_sdk.server.schemas import HistoryStep, StepPage
from atmem_sdk.state import Entry, values
from atmem_sdk.task import Task

MAX_SCANNED_ENTRIES = 50_000
"""The maximum number of entries that one request with an `item` filter reads."""

routes = RouteTable()


@routes.add_route("GET", "task/history")
def list_history(context: RequestContext, query: HistoryQuery) -> StepPage:
    """List the entries of a task's log, each with its time, author, run and actor."""
    task = context.open_task(query)
    versions = range(query.after + 1, min(query.before, task.state.version + 1))
    if query.order == "newest":
        versions = versions[::-1]
    scanned_versions = versions[: MAX_SCANNED_ENTRIES if query.item else query.limit]
    steps: list[Any] = []
    remaining_bytes = MAX_PAGE_BYTES
    last_version = scanned_versions[-1] if scanned_versions else None
    for version, step in _iter_steps(task, scanned_versions, query):
        steps.append(step)
        remaining_bytes -= len(step)
        if remaining_bytes <= 0 or len(steps) == query.limit:
            last_version = version
            break
    return StepPage(steps, last_version if versions and last_version != versions[-1] else None)


def _iter_steps(
    task: Task[Any], versions: range, query: HistoryQuery
) -> Iterator[tuple[int, msgspec.Raw]]:
    """Yield the version and the encoded step of each entry in `versions` that matches `query`."""
    if not versions:
        return
    first, last = sorted((versions[0], versions[-1]))
    for full_entry in task.iter_history(first - 1, before=last + 1, newest_first=versions.step < 0):
        if entry := filter_entry(full_entry, query.item) if query.item else full_entry:
            yield entry.version, _encode_step(entry, query.clip)


def _encode_step(entry: Entry, max_length: int | None) -> msgspec.Raw:
    """Encode `entry` with each list and map of its update truncated to `max_length`."""
    long_fields = {
        key: value
        for key, value in asdict(entry.update).items()
        if isinstance(value, list | dict) and max_length is not None and len(value) > max_length
    }
    truncated_fields = {
        key: value[:max_length]
        if isinstance(value, list)
        else dict(islice(value.items(), max_length))
        for key, value in long_fields.items()
    }
    update = replace(entry.update, **truncated_fields)
    sizes = {key: len(value) for key, value in long_fields.items()}
    return msgspec.Raw(values.encode(HistoryStep(replace(entry, update=update), sizes)))
