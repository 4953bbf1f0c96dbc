"""`atmem-sdk db`: check, upgrade, prune or copy a whole database."""

import re
from datetime import timedelta
from typing import Annotated

import typer
from msgspec.structs import asdict, astuple

from atmem_sdk.cli.options import Db, Json
from atmem_sdk.cli.output import print_json, print_table
from atmem_sdk.memory import CopyResult, Memory

app = typer.Typer(add_completion=False, no_args_is_help=True, help="Look after a database.")

Only = Annotated[str | None, typer.Option("--namespace", help="Only this one.", show_default="all")]
_UNITS = {"s": "seconds", "h": "hours", "d": "days", "w": "weeks"}


def _age(text: str) -> timedelta:
    """There is no `m`: it would be months to some and minutes to others."""
    if not (parts := re.fullmatch(r"\s*(\d{1,6}) ?([shdw])\s*", text.lower())):
        raise typer.BadParameter("Give a whole number and a unit: 30s, 12h, 90d or 8w.")
    return timedelta(**{_UNITS[parts[2]]: int(parts[1])})


def _open(db: str, only: str | None) -> Memory:
    """A mistyped namespace would otherwise look like a job well done."""
    memory = Memory(db, create=False)
    if only and not memory.in_namespace(only).tasks(limit=1):
        typer.echo(
            f"The namespace {only!r} of {memory.get_database_name()} has no tasks.", err=True
        )
    return memory


@app.command()
def check(
    db: Db = "tasks.db",
    only: Only = None,
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild bad snapshots.")] = False,
    json: Json = False,
) -> None:
    """Replay every log and compare it with its snapshot. Exits with 1 if a fault remains."""
    with _open(db, only) as memory:
        result = memory.check_tasks(namespace=only, repair=repair)
    faults = result.violations
    if json:
        print_json({"checked": result.task_count, "faults": faults})
    else:
        if faults:
            print_table(
                list(faults[0].__struct_encode_fields__), [list(astuple(f)) for f in faults]
            )
        typer.echo(f"Tasks checked: {result.task_count:,}. Faults: {len(faults):,}.")
    raise typer.Exit(any(not fault.repaired for fault in faults))


@app.command()
def upgrade(
    db: Db = "tasks.db",
    grant: Annotated[
        list[str] | None, typer.Option(metavar="ROLE", help="Let this role use the tables.")
    ] = None,
) -> None:
    """Make or upgrade the tables, for an application whose own role may not."""
    with Memory(db) as memory:
        name, revision = memory.get_database_name(), memory.get_schema_revision()
        typer.echo(f"The tables of {name} are at revision {revision}.")
        for role in grant or []:
            memory.grant_access(role)
            typer.echo(f"The role {role!r} may use them.")


@app.command()
def prune(
    older_than: Annotated[
        timedelta, typer.Option(parser=_age, metavar="AGE", help="Since the last write, as 90d.")
    ],
    db: Db = "tasks.db",
    only: Only = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    json: Json = False,
) -> None:
    """Delete the complete tasks that are older than an age."""
    with _open(db, only) as memory:
        tasks = [
            {"namespace": namespace} | asdict(info)
            for namespace in ([only] if only else memory.list_namespaces())
            for info in memory.in_namespace(namespace).prune(older_than, dry_run=dry_run)
        ]
    if json:
        return print_json({"dry_run": dry_run, "tasks": tasks})
    if tasks:
        rows = [[task["namespace"], task["name"], f"{task['updated']:%F %T}"] for task in tasks]
        print_table(["namespace", "task", "last write (UTC)"], rows)
    return typer.echo(f"Tasks {'that would be ' if dry_run else ''}deleted: {len(tasks):,}.")


@app.command()
def copy(
    to: Annotated[str, typer.Option(help="The other database.", show_default=False)],
    db: Db = "tasks.db",
    only: Only = None,
    tokens: Annotated[
        bool, typer.Option("--tokens", help="Copy the tokens too, on the last run.")
    ] = False,
) -> None:
    """Copy the tasks to another database, or only what is new. Exits with 1 if one is left out."""
    with _open(db, only) as source, Memory(to) as target:
        typer.echo(f"From {source.get_database_name()} to {target.get_database_name()}.")
        left = _report("Tasks", source.copy_tasks(target, namespace=only))
        if tokens:
            left += _report("Tokens", source.copy_tokens(target, namespace=only))
        elif source.list_tokens(namespace=only):
            typer.echo("No tokens were copied. Add --tokens to the last run.")
    raise typer.Exit(left > 0)


def _report(kind: str, done: list[CopyResult]) -> int:
    """Print what came of a copy, and return how many were left out."""
    left: list[list[object]] = [[c.namespace, c.name, c.error] for c in done if c.error]
    if left:
        print_table(["namespace", "name", "problem"], left)
    changed = sum(each.is_changed for each in done)
    typer.echo(
        f"{kind} copied: {changed:,}. Already there: {len(done) - changed - len(left):,}. "
        f"Left out: {len(left):,}."
    )
    return len(left)
