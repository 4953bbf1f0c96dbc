"""Atomic import of a file into a task."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from atmem_sdk.errors import Refused, TaskNotFound
from atmem_sdk.files.exporter import LEADING_COLUMNS, find_outcome_columns
from atmem_sdk.files.matching import OverlapMode, RowMatcher
from atmem_sdk.files.option_names import format_option
from atmem_sdk.files.reader import ReadOptions, read_file
from atmem_sdk.files.row_ids import compute_digest, generate_ids, read_id_column
from atmem_sdk.files.rows import RowSet, format_count
from atmem_sdk.files.type_coercion import coerce_rows, map_columns, resolve_column
from atmem_sdk.memory import Memory
from atmem_sdk.state import Add, Entry, State, Update, apply_entry
from atmem_sdk.state.update import prepare_entry
from atmem_sdk.state.values import quote
from atmem_sdk.task import Task

if TYPE_CHECKING:
    from pydantic import BaseModel

    from atmem_sdk.item_type import ItemType


class ImportResult(Struct, frozen=True):
    """The result of `import_file`. `str(result)` is a one-line summary.

    Attributes:
        task: The task that the file was imported into.
        added: The number of new items.
        present: The number of rows that were already items of the task.
        notes: Messages about how the file was read, such as a title row that was skipped.
        absent_ids: The IDs of the task's items that match no row of the file.
    """

    task: Task[Any]
    added: int
    present: int
    notes: list[str] = []
    absent_ids: list[str] = []

    def __str__(self) -> str:
        added = format_count(self.added, "item") if self.added else "nothing"
        present = f" It already had {format_count(self.present, 'item')} of this file."
        return f"Added {added} to {self.task.name!r}.{present if self.present else ''}"


def import_file(
    memory: Memory,
    path: str | os.PathLike[str],
    *,
    task: str | None = None,
    id_field: str | None = None,
    item_type: "type[BaseModel] | None" = None,
    ignore: Iterable[str] = (),
    overlap: OverlapMode | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header_row: int | None = None,
    last_row: int | None = None,
    actor: str | None = None,
) -> ImportResult:
    """Add the rows of a CSV, xlsx, JSON or JSON Lines file to a task, or restore an exported log.

    A row that is already an item of the task is not added again, regardless of the item's status.

    Args:
        memory: The database and namespace of the task.
        path: The file to import.
        task: The name of the task, which is created if it does not exist. It is optional only for
            a log, which contains a name.
        id_field: The column that contains the IDs. By default, an ID is a digest of the row.
        item_type: The pydantic model of an item, as in `Memory.task`.
        ignore: The columns to exclude.
        overlap: Whether rows that resemble existing items are the `"same"` items or `"new"` ones.
            By default, an ambiguous file is refused.
        sheet: The sheet of a workbook, or the key of the list in a JSON object.
        encoding: The text encoding. By default, it is detected.
        delimiter: The CSV delimiter. A comma, semicolon, tab or pipe is detected.
        header_row: The 1-based number of the row that contains the column names.
        last_row: The 1-based number of the last row to import.
        actor: The name that the log records as the author of the import.

    Returns:
        The task, with the numbers of new and existing items.

    Raises:
        Refused: The file is unreadable, invalid or ambiguous. The message names the row, the cause
            and the fix. No task was created or changed.
    """
    if overlap not in (None, "same", "new"):
        raise Refused(f"overlap must be 'same' or 'new', not {overlap!r}.")
    if min(header_row or 1, last_row or 1) < 1:
        raise Refused(
            f"header_row and last_row must be at least 1, not {header_row} and {last_row}."
        )
    path, options = (
        Path(path),
        ReadOptions(id_field, sheet, encoding, delimiter, header_row, last_row),
    )
    notes: list[str] = []
    try:
        with path.open("rb") as file:
            rows = read_file(file, path.suffix.lower(), options, notes)
            if not isinstance(rows, RowSet):
                return _restore_log(memory, rows, task, item_type)
        if task is None:
            raise Refused(
                f"Specify the destination task with {format_option('task')}.", "invalid_file"
            )
        if not rows.values:
            raise Refused(
                "The file has no rows to import. Check that it is not truncated.", "invalid_file"
            )
        ignored_columns = [ignore] if isinstance(ignore, str) else [*ignore]
        if rows.columns[:3] == LEADING_COLUMNS:
            ignored_columns += find_outcome_columns(rows.columns)
            notes.append("New items are remaining. To restore statuses, import the task's log.")
        target = _ImportTarget(memory, task, item_type, actor)
        rows = map_columns(rows, target.state.schema.fields, ignored_columns)
        opened_task, added_count = target.add_rows(rows, id_field, overlap)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.", "invalid_file") from None
    except Refused as refusal:
        raise Refused(f"Nothing was imported from {path}. {refusal}", refusal.code) from None
    present_count = len(rows.values) - added_count
    return ImportResult(opened_task, added_count, present_count, notes, target.absent_ids)


def _find_task(memory: Memory, name: str) -> Task[Any] | None:
    try:
        return memory.task(name, create=False)
    except TaskNotFound:
        return None


def _open_task(
    memory: Memory, name: str, model: "type[BaseModel] | None", actor: str | None
) -> Task[Any]:
    if model is None:
        return memory.task(name, actor=actor)
    return memory.task(name, item_type=model, actor=actor)


def _restore_log(
    memory: Memory, lines: Iterable[bytes], name: str | None, model: "type[BaseModel] | None"
) -> ImportResult:
    if model:
        raise Refused(
            "item_type cannot be used with a log, which contains its own item type. Restore the "
            "log, then open the task with your item_type.",
            "invalid_file",
        )
    lines = iter(lines)
    header = next(lines)
    with suppress(ValueError, RecursionError):  # `Memory.restore` reports an invalid header.
        name = name or msgspec.json.decode(header).get("name")
    existing_task = _find_task(memory, name) if name else None
    old_state = existing_task.state if existing_task else State()
    task = memory.restore(chain([header], lines), name=name)
    new_state = task.state
    note = f"Restored {format_count(new_state.version - old_state.version, 'update')} of its log."
    present_count = len(old_state.items)
    return ImportResult(task, len(new_state.items) - present_count, present_count, [note])


class _ImportTarget:
    """The destination task. Opening it may write, so that is deferred until the rows are valid.

    Attributes:
        state: The state that the task will have once it is opened with the item type.
        absent_ids: After `add_rows`, the items that matched no row.
    """

    def __init__(
        self, memory: Memory, name: str, model: "type[BaseModel] | None", actor: str | None
    ) -> None:
        self._open_task = partial(_open_task, memory, name, model, actor)
        self._existing_task = _find_task(memory, name)
        self._item_type: ItemType[Any] | None = None
        self.state: State[Any] = self._existing_task.state if self._existing_task else State()
        self.absent_ids: list[str] = []
        self._writes_on_open = self._existing_task is None or model is not None
        if model:
            from atmem_sdk import item_type  # Untyped tasks never import pydantic.

            self._item_type = item_type.ItemType(model)
            self.state = self._simulate_update(Update(item_schema=self._item_type.json_schema))

    def add_rows(
        self, rows: RowSet, id_field: str | None, overlap: OverlapMode | None
    ) -> tuple[Task[Any], int]:
        """Add the new rows in one update. Return the task and the number of added items."""
        if id_field is None:
            id_column, ids = None, generate_ids(map(compute_digest, rows.values))
        else:
            id_column = resolve_column(rows, id_field)
            ids = read_id_column(rows, id_column)
        with _translate_item_errors(rows, ids):
            additions = self._build_additions(rows, ids)
        if self._existing_task and self.state.items:
            matcher = RowMatcher(self._existing_task, rows, additions, overlap)
            additions = (
                matcher.select_new_by_values()
                if id_column is None
                else matcher.select_new_by_id(id_column)
            )
            self.absent_ids = matcher.list_absent_ids()
        with _translate_item_errors(rows, ids):
            if self._writes_on_open:
                self._simulate_update(Update(add=additions))
            task = self._open_task()
            task.update(Update(add=additions))
        return task, len(additions)

    def _build_additions(self, rows: RowSet, ids: list[str]) -> list[Add]:
        if not (schema := self.state.schema.json_schema):
            return list(map(Add, ids, rows.values))
        from atmem_sdk.item_type import normalize_update

        coerced_rows = coerce_rows(rows, schema, apply_defaults=not self._item_type)
        additions = list(map(Add, ids, coerced_rows))
        if not self._item_type:
            return additions
        return normalize_update(Update(add=additions), self.state, self._item_type).add

    def _simulate_update(self, update: Update) -> State[Any]:
        return apply_entry(self.state, prepare_entry(Entry(self.state.version + 1, update))[0])


@contextmanager
def _translate_item_errors(rows: RowSet, ids: list[str]) -> Iterator[None]:
    """Replace the item ID in a refusal with the location of the item's row."""
    try:
        yield
    except Refused as refusal:
        message = str(refusal)
        for index, id in enumerate(ids):
            if message.startswith(prefix := f"Item {quote(id)} "):
                if "unknown fields" in message:
                    message += f" Use {format_option('ignore')} to exclude a column."
                location = rows.format_location(index).capitalize()
                raise Refused(f"{location} {message.removeprefix(prefix)}", refusal.code) from None
        raise
