"""Export of a task's items as CSV, with spreadsheet formulas escaped."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from atmem_sdk.atomic_write import write_file_atomically
from atmem_sdk.errors import Refused
from atmem_sdk.state import State, values
from atmem_sdk.task import Task

LEADING_COLUMNS = ["id", "status", "reason"]
_OUTCOME_COLUMNS = ["stage", "late", "result", "error"]
_OUTCOME_PREFIX = "item."
_ROWS_PER_CHUNK = 2_000
_NEGATIVE_NUMBER = re.compile(r"-\d[\d.,]*(?:[eE][+-]?\d+)?%?", re.ASCII)
_FORMULA_START = re.compile(r"[\t\r\n]|[\s\0]*[-=+@\uff0d\uff1d\uff0b\uff20]")
# If Excel's list separator is the semicolon, it also starts a cell here, even inside quotes.
_EMBEDDED_FORMULA_START = re.compile(r';(?=[ "]*[-=+@])|[\r\n](?=[ "]*=)')


def export_csv(task: Task[Any]) -> Iterator[bytes]:
    """Export the items of a task as UTF-8 CSV.

    The columns are `id`, `status` and `reason`, one for each field, and then `stage`, `late`,
    `result` and `error`. If a field has one of the last four names, the added column gets the
    prefix `item.`, as in `item.result`.

    Args:
        task: The task to export. This call reads its state, so a storage error is raised before
            the first chunk.

    Returns:
        The chunks of the file. The first starts with a byte order mark.

    Raises:
        StoreError: The task cannot be read.
    """
    return _encode_chunks(_iter_rows(task.state, task.run, task.now()))


def write_export(chunks: Iterable[bytes], path: str | os.PathLike[str]) -> None:
    """Write an export to a file atomically.

    Args:
        chunks: The result of `export_csv(task)` or `task.export()`.
        path: The destination. An existing file is replaced only if the whole export is written.

    Raises:
        Refused: `path` is not a regular file or cannot be written.
    """
    resolved_path = Path(path).resolve()
    try:
        if resolved_path.exists() and not resolved_path.is_file():
            raise Refused(f"Cannot write {path}: it is not a regular file.")
        write_file_atomically(resolved_path, chunks)
    except OSError as error:
        raise Refused(f"Cannot write {path}: {error.strerror}.") from None


def find_outcome_columns(columns: list[str]) -> list[str]:
    """Return the outcome columns in the header of an export. They are not an item's values."""
    names = [re.sub(f"^(?:{re.escape(_OUTCOME_PREFIX)})+", "", column) for column in columns]
    width = len(_OUTCOME_COLUMNS)
    starts = [i for i in range(len(names)) if names[i : i + width] == _OUTCOME_COLUMNS]
    return columns[starts[-1] :][:width] if starts else []


def _iter_rows(state: State[Any], run: str, now: float) -> Iterator[Iterable[object]]:
    records, fields = list(state.select_records()), list(state.schema.fields)
    if "id" in fields and all(
        _format_value(values.decode(record.values).get("id")) == record.id for record in records
    ):
        fields.remove("id")
    yield _build_header(fields)
    for record in records:
        stage, execution = record.get_stage(run, now).replace("_", " "), record.execution
        status = stage if stage == "in doubt" else record.status
        result = execution.result and values.decode_any(execution.result)
        yield chain(
            (record.id, status, record.reason),
            map(values.decode(record.values).get, fields),
            (stage, record.late, result, execution.error),
        )


def _build_header(fields: list[str]) -> list[str]:
    used_names = {name.casefold() for name in LEADING_COLUMNS + fields}

    def find_unused_name(name: str, prefix: str) -> str:
        while name.casefold() in used_names:
            name = prefix + name
        return name

    field_columns = [
        find_unused_name(field, "values.") if field.casefold() in LEADING_COLUMNS else field
        for field in fields
    ]
    outcome_columns = [find_unused_name(name, _OUTCOME_PREFIX) for name in _OUTCOME_COLUMNS]
    return LEADING_COLUMNS + field_columns + outcome_columns


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else values.encode_for_display(value).decode()


def _escape_formulas(text: str) -> str:
    if _FORMULA_START.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}"
    if _EMBEDDED_FORMULA_START.search(text):
        return _EMBEDDED_FORMULA_START.sub(r"\g<0>'", text)
    return text


def _encode_chunks(rows: Iterator[Iterable[object]]) -> Iterator[bytes]:
    encoding = "utf-8-sig"  # Without a byte order mark, Excel assumes the system's code page.
    while batch := [
        [_escape_formulas(_format_value(value)) for value in row]
        for row in islice(rows, _ROWS_PER_CHUNK)
    ]:
        buffer = io.StringIO()
        csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows(batch)
        yield buffer.getvalue().encode(encoding)
        encoding = "utf-8"
