"""Commands that import a file into a task and export a task to a file."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from atmem_sdk.cli.file_options import FileOptions
from atmem_sdk.cli.options import Db, Json, Namespace, flatten_option_groups
from atmem_sdk.cli.output import print_json
from atmem_sdk.cli.tasks.task_argument import TaskName, open_task
from atmem_sdk.errors import Refused
from atmem_sdk.files import export_csv, write_export
from atmem_sdk.memory import Memory


class ExportFormat(StrEnum):
    CSV = "csv"
    LOG = "log"


_FORMAT_BY_SUFFIX = {".csv": ExportFormat.CSV, ".jsonl": ExportFormat.LOG, ".log": ExportFormat.LOG}


@flatten_option_groups
def import_task(
    file: Annotated[Path, typer.Argument(help="CSV, xlsx, JSON, JSON Lines or an exported log.")],
    file_options: FileOptions,
    task: Annotated[str | None, typer.Option(help="The task's name. Optional for a log.")] = None,
    id_field: Annotated[
        str | None, typer.Option(help="The ID column. By default, an ID is a digest of the row.")
    ] = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Add a file's rows to a task atomically. Existing rows are not added again."""
    with Memory(db, namespace=namespace) as memory:
        result = file_options.import_rows(memory, file, task, id_field)
    if json:
        counts = {"added": result.added, "present": result.present}
        return print_json({"task": result.task.name, **counts, "notes": result.notes})
    return typer.echo("\n".join([str(result), *result.notes]))


def export_task(
    name: TaskName,
    file: Annotated[Path | None, typer.Argument(help="By default, standard output.")] = None,
    format: Annotated[
        ExportFormat | None, typer.Option(help="By default csv, or log for a file named *.jsonl.")
    ] = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
) -> None:
    """Export the items as CSV, or the complete log that `tasks import` can restore."""
    format = format or (_FORMAT_BY_SUFFIX.get(file.suffix.lower()) if file else ExportFormat.CSV)
    if format is None:
        raise Refused(f"Cannot infer the format of {file}. Use *.csv or *.jsonl, or pass --format.")
    if file and file.resolve() == Path(db.removeprefix("sqlite:///")).resolve():
        raise Refused(f"{file} is the database. Export to another file.")
    with open_task(db, namespace, name) as task:
        chunks = export_csv(task) if format is ExportFormat.CSV else task.export()
        if file is None:
            sys.stdout.buffer.writelines(chunks)
        else:
            write_export(chunks, file)
            typer.echo(f"Exported {name!r} to {file}.")
