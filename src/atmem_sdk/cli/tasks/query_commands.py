"""Commands that print tasks, items and logs as tables or JSON."""

import shlex
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from heapq import nsmallest
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

import typer
from msgspec.structs import asdict
from rich.console import Console

from atmem_sdk.cli.options import Db, Json, Namespace
from atmem_sdk.cli.output import format_line, print_json, print_table
from atmem_sdk.cli.tasks.task_argument import TaskName, open_task
from atmem_sdk.errors import Refused, TaskNotFound
from atmem_sdk.history import filter_entry
from atmem_sdk.memory import Memory, TaskInfo
from atmem_sdk.state import Entry, Stage, State, ToolBinding
from atmem_sdk.state.record import Record
from atmem_sdk.state.values import encode_for_display

RowLimit = Annotated[
    int, typer.Option(min=0, help="The maximum number of rows. JSON output has all rows.")
]
StatusFilter = Literal[
    "remaining",
    "claimed",
    "in-doubt",
    "backoff",
    "awaiting-approval",
    "finished",
    "skipped",
    "failed",
]
_REMAINING_STAGES: tuple[Stage, ...] = ("claimed", "in_doubt", "backoff", "awaiting_approval")
_ITEM_COLUMNS = ["item", "status", "values", "reason", "result", "error", "steps", "approval"]


class _TaskAtTime(NamedTuple):
    """A task's state, with the run and the time on which its items' stages depend."""

    state: State[Any]
    run: str
    now: float

    def get_stage(self, record: Record) -> Stage:
        return record.get_stage(self.run, self.now)

    def iter_stage(self, stage: Stage) -> Iterator[Record]:
        return self.state.select_records(stage=stage, run=self.run, now=self.now)

    def has_status(self, record: Record, status: StatusFilter) -> bool:
        """Return whether `status` is the record's status or its stage."""
        return status.replace("-", "_") in (record.status, self.get_stage(record))

    def build_progress(self) -> dict[str, Any]:
        state, stage_counts = self.state, self.state.count_stages(self.run, self.now)
        return {
            **{key: getattr(state, key) for key in ("version", "goal", "complete", "outcome")},
            **asdict(state.counts),
            **{stage: stage_counts[stage] for stage in _REMAINING_STAGES},
        }


def list_tasks(
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help="The maximum number of tasks.", show_default="200, or all as JSON"
        ),
    ] = None,
    after: Annotated[str | None, typer.Option(help="Start after this name.")] = None,
    containing: Annotated[
        str | None, typer.Option(help="Only names that contain this text.")
    ] = None,
) -> None:
    """List the tasks by name, with their progress."""
    limit = limit or (None if json else 200)
    with Memory(db, namespace=namespace, create=False) as memory:
        infos = memory.tasks(after=after, limit=limit and limit + 1, containing=containing)
        tasks = list(_iter_task_progress(memory, infos[:limit]))
    columns = ["name", "remaining", "in_doubt", "awaiting_approval", "finished", "skipped"]
    columns += ["failed", "outcome", "goal"]
    if json:
        print_json(tasks)
    else:
        print_table(columns, [[_replace_none(task[key]) for key in columns] for task in tasks])
    if limit and len(infos) > limit:
        typer.echo(
            f"There are more tasks. Continue with --after {shlex.quote(infos[-2].name)}", err=True
        )


def _iter_task_progress(memory: Memory, infos: list[TaskInfo]) -> Iterator[dict[str, Any]]:
    for info in infos:
        with suppress(TaskNotFound):  # It was deleted since it was listed.
            task = memory.task(info.name, create=False)
            yield asdict(info) | _TaskAtTime(task.state, task.run, task.now()).build_progress()


def _replace_none(value: object) -> object:
    return "" if value is None else value


def show_task(
    name: TaskName,
    status: Annotated[
        StatusFilter | None, typer.Option(help="Only items with this status.")
    ] = None,
    item: Annotated[str | None, typer.Option(help="Only this item.")] = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
    limit: RowLimit = 200,
) -> None:
    """Show a task's goal, outcome, constraints, bound tools, sources and items."""
    with open_task(db, namespace, name) as task:
        task_at_time = _TaskAtTime(task.state, task.run, task.now())
    state, now = task_at_time.state, task_at_time.now
    candidates = state.select_records() if item is None else [_get_record(name, state, item)]
    records = [
        record for record in candidates if not status or task_at_time.has_status(record, status)
    ]
    if not json:
        return _print_state(name, task_at_time, records, limit)
    detail = {
        "phase": state.phase,
        "constraints": state.constraints,
        "sources": list(state.sources.values()),
        "fields": state.schema.fields,
        "locked": state.schema.locked,
        "retry_policy": asdict(state.retry_policy),
        "tools": [asdict(tool) for tool in state.tools],
        "in_doubt": [record.id for record in task_at_time.iter_stage("in_doubt")],
        "awaiting_approval": [record.id for record in task_at_time.iter_stage("awaiting_approval")],
        "claimed": {
            record.id: record.get_remaining_seconds(now)
            for record in task_at_time.iter_stage("claimed")
        },
        "backoff": {
            record.id: record.get_remaining_seconds(now)
            for record in task_at_time.iter_stage("backoff")
        },
        "items": [
            asdict(state.build_item(record)) | {"stage": task_at_time.get_stage(record)}
            for record in records
        ],
    }
    return print_json({"name": name} | task_at_time.build_progress() | detail)


def _get_record(name: str, state: State[Any], id: str) -> Record:
    """Return the record, or suggest IDs that contain `id`, since a spreadsheet shows 007 as 7."""
    if record := state.get_record(id):
        return record
    similar_ids = nsmallest(
        3, (item_id for item_id in state.items if id.casefold() in item_id.casefold()), key=len
    )
    hint = f" It has {', '.join(map(repr, similar_ids))}." if similar_ids else ""
    raise Refused(f"The task {name!r} has no item {id!r}.{hint}", "unknown_item")


def _print_state(name: str, task_at_time: _TaskAtTime, records: list[Record], limit: int) -> None:
    console, state = Console(), task_at_time.state
    console.print(format_line(f"{name}: {state.goal}" if state.goal else name, "bold"))
    console.print(_format_progress(task_at_time), highlight=False, soft_wrap=True)
    for constraint in state.constraints:
        console.print(format_line(f"Constraint from the {constraint.by}: {constraint.text}"))
    for tool in state.tools:
        console.print(format_line(_format_binding(tool)), soft_wrap=True)
    if sources := list(islice(state.sources.values(), limit)):
        print_table(
            ["source", "status", "reason"],
            [[source.id, source.status, source.reason or ""] for source in sources],
        )
    if rows := [_build_item_row(task_at_time, record) for record in records[:limit]]:
        # The optional columns are shown only if some row has a value there.
        indexes = [
            i for i in range(len(_ITEM_COLUMNS)) if i < 4 or any(row[i] != "" for row in rows)
        ]
        print_table(
            [_ITEM_COLUMNS[i] for i in indexes], [[row[i] for i in indexes] for row in rows]
        )
    if omitted_count := len(records) - len(rows) + len(state.sources) - len(sources):
        console.print(
            f"{omitted_count:,} more rows. Use --status, --limit or --json.", highlight=False
        )


def _format_progress(task_at_time: _TaskAtTime) -> str:
    state, counts, progress = (
        task_at_time.state,
        task_at_time.state.counts,
        task_at_time.build_progress(),
    )
    outcome = f"complete, {state.outcome.replace('_', ' ')}" if state.complete else state.phase
    stages = [
        f"{progress[stage]:,} {stage.replace('_', ' ')}"
        for stage in _REMAINING_STAGES
        if progress[stage]
    ]
    details = f" ({', '.join(stages)})" if stages else ""
    return (
        f"Version {state.version}, {outcome}. {counts.remaining:,} remaining{details}, "
        f"{counts.finished:,} finished, {counts.skipped:,} skipped, {counts.failed:,} failed."
    )


def _format_binding(tool: ToolBinding) -> str:
    details = [
        f"ID in {tool.id_argument}",
        tool.step and f"step {tool.step}",
        "requires approval" if tool.requires_approval else None,
        tool.success_prefix and f"success prefix {tool.success_prefix!r}",
    ]
    return f"Bound tool {tool.name}: {', '.join(filter(None, details))}"


def _build_item_row(task_at_time: _TaskAtTime, record: Record) -> list[object]:
    item, stage = task_at_time.state.build_item(record), task_at_time.get_stage(record)
    status = stage.replace("_", " ") + (" (late)" if item.late else "")
    if stage in ("claimed", "backoff"):
        status += f", {record.get_remaining_seconds(task_at_time.now):,} s left"
    if item.failure_count:
        status += f", failures: {item.failure_count:,}"
    call = None
    if approval := item.approval:
        prefix = "approved: " if approval.is_approved else ""
        call = f"{prefix}{approval.tool} {encode_for_display(approval.arguments).decode()}"
    details = item.reason, item.result, item.error, item.step_results or None, call
    return [item.id, status, item.values, *map(_replace_none, details)]


def show_log(
    name: TaskName,
    item: Annotated[str | None, typer.Option(help="Only the changes to this item.")] = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
    limit: RowLimit = 200,
) -> None:
    """Show a task's latest updates, oldest first, with their authors."""
    with open_task(db, namespace, name) as task:
        if item is None:
            entries = task.iter_history(0 if json else task.state.version - limit)
        else:
            id = _get_record(name, task.state, item).id
            entries = filter(None, (filter_entry(entry, id) for entry in task.iter_history()))
        latest_entries = deque(entries, maxlen=None if json else limit)
    if json:
        return print_json([asdict(entry) for entry in latest_entries])
    return print_table(
        ["version", "time (UTC)", "by", "actor", "update"],
        list(map(_build_log_row, latest_entries)),
    )


def _build_log_row(entry: Entry) -> list[object]:
    time = f"{datetime.fromtimestamp(entry.at, UTC):%F %T}"
    return [entry.version, time, entry.by, entry.actor or "", entry.update]
