"""Commands that update a task or its items. The log records the user's login name."""

import sys
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

from atmem_sdk.cli.options import Db, Json, Namespace
from atmem_sdk.cli.output import EXIT_UNSUCCESSFUL, format_line, print_json
from atmem_sdk.cli.tasks.task_argument import TaskName, open_task
from atmem_sdk.errors import Refused
from atmem_sdk.memory import Memory
from atmem_sdk.state import IdWithReason, State, Update
from atmem_sdk.task import Task

ItemId = Annotated[str, typer.Argument(help="The item's ID.", show_default=False)]
Reason = Annotated[
    str,
    typer.Option(help="The reason, which the log stores and the agent sees.", show_default=False),
]
DoneFlag = Annotated[
    bool,
    typer.Option("--done/--not-done", help="Whether the attempt took effect.", show_default=False),
]
ExpectedVersion = Annotated[
    int | None,
    typer.Option(min=0, help="Refuse if the item changed after this version, from `tasks show`."),
]


def _print_item_status(task: Task[Any], id: str, json: bool) -> None:
    item = task.state.items[id]
    return print_json(item) if json else typer.echo(f"Item {id!r} is {item.status}.")


def resolve_item(
    name: TaskName,
    id: ItemId,
    done: DoneFlag,
    expected_version: ExpectedVersion = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Resolve an item in doubt, after checking whether its attempt took effect."""
    with open_task(db, namespace, name) as task:
        task.resolve(id, done=done, expected_version=expected_version)
        _print_item_status(task, id, json)


def skip_item(
    name: TaskName,
    id: ItemId,
    reason: Reason,
    expected_version: ExpectedVersion = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Mark an item skipped."""
    with open_task(db, namespace, name) as task:
        task.skip(id, reason, expected_version=expected_version)
        _print_item_status(task, id, json)


def reopen_item(
    name: TaskName,
    id: ItemId,
    reason: Reason,
    expected_version: ExpectedVersion = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Make an item remaining again, so that it can be claimed."""
    with open_task(db, namespace, name) as task:
        task.reopen(id, reason, expected_version=expected_version)
        _print_item_status(task, id, json)


def retry_items(
    name: TaskName,
    ids: Annotated[
        list[str] | None, typer.Argument(help="Failed items.", show_default="all that failed")
    ] = None,
    expected_version: ExpectedVersion = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Make failed items remaining again, and reset their failure counts."""
    with open_task(db, namespace, name) as task:
        if ids:
            count = _retry_selected(task, ids, expected_version)
        else:
            count = task.retry_failed(expected_version=expected_version)
    if json:
        return print_json({"retried_count": count})
    return typer.echo(f"Failed items that are remaining again: {count:,}.")


def _retry_selected(task: Task[Any], ids: list[str], expected_version: int | None) -> int:
    """Reopen all of `ids` or none. A finished item among them would otherwise be repeated."""

    def build_update(state: "State[Any]", now: float) -> Update:
        for id in ids:
            if (item := state.items.get(id)) and item.status != "failed":
                raise Refused(f"Cannot retry item {id!r}: it is {item.status}, and not failed.")
        reopen = [IdWithReason(id, "Retried after a failure") for id in dict.fromkeys(ids)]
        return Update(reopen=reopen, expected_version=expected_version)

    return len(task.transact(build_update)[0].reopen)


def approve_item(
    name: TaskName,
    id: ItemId,
    expected_version: ExpectedVersion = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Approve an item's pending tool call. It runs when it is next made."""
    with open_task(db, namespace, name) as task:
        task.approve_item(id, expected_version=expected_version)
        if json or (approval := task.state.items[id].approval) is None:
            return _print_item_status(task, id, json)
    arguments = format_line(approval.arguments)
    return typer.echo(f"Approved {approval.tool!r} for item {id!r}, with {arguments}.")


def reject_item(
    name: TaskName,
    id: ItemId,
    reason: Reason,
    expected_version: ExpectedVersion = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Reject an item's pending tool call, and skip the item."""
    with open_task(db, namespace, name) as task:
        task.reject_item(id, reason, expected_version=expected_version)
        _print_item_status(task, id, json)


def complete_task(
    name: TaskName, db: Db = "tasks.db", namespace: Namespace = "default", json: Json = False
) -> None:
    """Mark a task complete if it has no blockers. Exits with 3 unless every item finished."""
    with open_task(db, namespace, name) as task:
        _, state = task.transact(lambda *_: Update(complete=True))
    if json:
        print_json({"complete": name, "outcome": state.outcome} | asdict(state.counts))
    elif state.outcome == "all_finished":
        typer.echo(f"{name!r} is complete.")
    else:
        counts, (_, skipped_sources) = state.counts, state.why_skipped()
        sources = f" Skipped sources: {len(skipped_sources):,}." if skipped_sources else ""
        typer.echo(
            f"{name!r} is complete, but not everything finished: {counts.finished:,} finished, "
            f"{counts.skipped:,} skipped, {counts.failed:,} failed.{sources}"
        )
    if state.outcome != "all_finished":
        raise typer.Exit(EXIT_UNSUCCESSFUL)


def delete_task(
    name: TaskName,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
) -> None:
    """Delete a task and its history."""
    with Memory(db, namespace=namespace, create=False) as memory:
        if sys.stdin.isatty() and not yes:
            typer.confirm(f"Permanently delete {name!r}?", abort=True, err=True)
        memory.delete(name)
    return print_json({"deleted": name}) if json else typer.echo(f"Deleted {name!r}.")
