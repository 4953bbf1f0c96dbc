"""The routes that read tasks, and their items, sources and views."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice

from atmem_sdk.errors import DamagedLog, TaskNotFound
from atmem_sdk.files import export_csv
from atmem_sdk.memory import TaskInfo, Token
from atmem_sdk.server import schemas
from atmem_sdk.server.errors import HttpError
from atmem_sdk.server.queries import (
    EmptyQuery,
    ItemListQuery,
    ItemQuery,
    PageQuery,
    SearchQuery,
    SourceListQuery,
    TaskListQuery,
    TaskQuery,
    VersionQuery,
    ViewQuery,
)
from atmem_sdk.server.routing import RequestContext, RouteTable
from atmem_sdk.server.task_presenter import TaskPresenter
from atmem_sdk.state import State, Values
from atmem_sdk.state.record import Record
from atmem_sdk.state.state import SOURCE_STATUS, RecordKind

MAX_PAGE_BYTES = 4 * 2**20
_STAGE_BY_SOURCE_STATUS = {status: stage for stage, status in SOURCE_STATUS.items()}

routes = RouteTable()


def _create_presenter(context: RequestContext, query: VersionQuery) -> TaskPresenter:
    return TaskPresenter.from_task(context.open_task(query), query.version)


@routes.add_route("GET", "whoami", operation_id="whoami")
def get_token(context: RequestContext, query: EmptyQuery) -> Token:
    """Get the token's name and namespace, and whether it is read-only."""
    return context.token


@routes.add_route("GET", "tasks")
def list_tasks(context: RequestContext, query: TaskListQuery) -> schemas.TaskPage:
    """List the namespace's tasks, with their progress."""
    matches = context.memory.tasks(
        after=query.after, limit=query.limit + 1, containing=query.containing
    )
    page = matches[: query.limit]
    rows = [row for info in page if (row := _build_task_row(context, info))]
    return schemas.TaskPage(rows, page[-1].name if len(matches) > len(page) else None)


def _build_task_row(context: RequestContext, info: TaskInfo) -> schemas.TaskRow | None:
    row = schemas.TaskRow(
        info.name, info.version, info.created.timestamp(), info.updated.timestamp()
    )
    try:
        presenter = _create_presenter(context, VersionQuery(task=info.name))
    except TaskNotFound:
        return None
    except DamagedLog as error:
        row.error = str(error)
        return row
    row.version, row.progress = presenter.state.version, presenter.build_progress()
    return row


@routes.add_route("GET", "task")
def get_task(context: RequestContext, query: VersionQuery) -> schemas.TaskSummary:
    """Get a task's goal, constraints, fields and counts. This is suitable for polling."""
    return _create_presenter(context, query).build_summary()


@routes.add_route("GET", "task/items")
def list_items(context: RequestContext, query: ItemListQuery) -> schemas.ItemPage:
    """List a task's items. `stage=in_doubt` selects those that need to be resolved."""
    presenter = _create_presenter(context, query)
    matches = presenter.find_records("item", query.stage, query.find)
    matches = [record for record in matches if record.late] if query.late else matches
    page, next_cursor = _paginate_records(presenter.state, "item", matches, query)
    return schemas.ItemPage(
        presenter.state.version,
        len(matches),
        list(map(presenter.build_item_row, page)),
        next_cursor,
    )


@routes.add_route("GET", "task/sources")
def list_sources(context: RequestContext, query: SourceListQuery) -> schemas.SourcePage:
    """List a task's sources."""
    presenter = _create_presenter(context, query)
    sources = presenter.state.sources
    matches = presenter.find_records(
        "source", _STAGE_BY_SOURCE_STATUS[query.status] if query.status else None, query.find
    )
    page, next_cursor = _paginate_records(presenter.state, "source", matches, query)
    return schemas.SourcePage(
        presenter.state.version, len(matches), [sources[record.id] for record in page], next_cursor
    )


def _paginate_records(
    state: State[Values], kind: RecordKind, matches: list[Record], query: SearchQuery
) -> tuple[list[Record], str | None]:
    """Return a page and its cursor. Indexes are stable, so `after` skips no record on a change."""
    start = query.offset
    if query.after is not None:
        if query.after not in (state.items if kind == "item" else state.sources):
            raise HttpError("bad_request", "`after` must be the `next` of an earlier page.")
        index = state.get_index(query.after, kind)
        start += bisect_right(matches, index, key=lambda record: state.get_index(record.id, kind))
    page: list[Record] = []
    remaining_bytes = MAX_PAGE_BYTES
    for record in matches[start : start + query.limit]:
        page.append(record)
        if (remaining_bytes := remaining_bytes - _estimate_row_bytes(record)) <= 0:
            break
    return page, page[-1].id if start + len(page) < len(matches) else None


def _estimate_row_bytes(record: Record) -> int:
    execution = record.execution
    arguments = execution.approval.arguments if execution.approval else None
    parts = [record.values, record.reason, execution.result, execution.error, arguments]
    return sum(len(part or "") for part in parts) + sum(
        len(result) for _, result in execution.steps
    )


@routes.add_route("GET", "task/item")
def get_item(context: RequestContext, query: ItemQuery) -> schemas.ItemRow:
    """Get one item by its exact ID."""
    presenter = _create_presenter(context, query)
    if (record := presenter.state.get_record(query.id)) is None:
        raise HttpError("not_found", f"The task {query.task!r} has no item {query.id!r}.")
    return presenter.build_item_row(record)


@routes.add_route("GET", "task/blockers")
def list_blockers(context: RequestContext, query: PageQuery) -> schemas.BlockerPage:
    """List the unread sources and remaining items that block a task's completion."""
    state = _create_presenter(context, query).state
    total = state.count_blockers()
    page = islice(state.blockers(), query.offset, query.offset + query.limit)
    return schemas.BlockerPage(state.version, total, list(page))


@routes.add_route("GET", "task/view", operation_id="view")
def get_view(context: RequestContext, query: ViewQuery) -> schemas.ViewResponse:
    """Render the task as text for a prompt. Without `run`, every started item is in doubt."""
    return _create_presenter(context, query).build_view(query.budget, query.dialect, query.find)


@routes.add_route("GET", "task/export.csv", media_type="text/csv")
def export_items(context: RequestContext, query: TaskQuery) -> Iterator[bytes]:
    """Export the items as CSV."""
    return export_csv(context.open_task(query))


@routes.add_route("GET", "task/export.jsonl", media_type="application/x-ndjson")
def export_log(context: RequestContext, query: TaskQuery) -> Iterator[bytes]:
    """Export the log, from which `atmem-sdk tasks import` restores the task."""
    return context.open_task(query).export()
