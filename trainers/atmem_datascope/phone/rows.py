"""The rows of list pages, and a cache that keeps them until their records change."""

from collections.abc import Sequence
from math import ceil
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from atmem_datascope.phone.schema import Catalog, FieldValues, PhoneData, Table
from atmem_datascope.phone.widgets import TapCommand

_MAX_ROW_HEIGHT = 900


class ListRow(Struct, frozen=True, gc=False):
    """A list row that has no screen position yet. `search_text` is its case-folded text."""

    text: str
    value: str
    tap: TapCommand
    height: int
    search_text: str
    sort_key: str


def _build_row(cells: Sequence[str], tap: TapCommand, sort_key: str = "") -> ListRow:
    text, value = cells[0], " | ".join(cells[1:])
    height = 36 + 38 * ceil(len(text) / 40) + 30 * (ceil(len(value) / 52) or 1)
    return ListRow(
        text,
        value,
        tap,
        min(height, _MAX_ROW_HEIGHT),
        f"{text} | {value}".casefold(),
        sort_key.casefold(),
    )


class RowCache:
    """A row cache that validates entries by object identity, so cloned phones can share it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._list_cache: dict[tuple[str, tuple[str, ...]], tuple[object, list[ListRow]]] = {}
        self._record_cache: dict[int, tuple[FieldValues, ListRow]] = {}

    def get_rows(self, data: PhoneData, table: Table, path: tuple[str, ...]) -> list[ListRow]:
        """Return the rows of the groups under `path`, or of the records if it names every level."""
        records, cached = data[table.table_path], self._list_cache.get((table.table_path, path))
        if cached is None or cached[0] is not records:
            cached = self._list_cache[table.table_path, path] = (
                records,
                self._build_rows(records, table, path),
            )
        return cached[1]

    def get_option_rows(self, data: PhoneData, choices: tuple[str, ...] | str) -> list[ListRow]:
        """Return a picker's rows. `choices` is a tuple of options or the path of a table."""
        if not isinstance(choices, str):
            return [_build_row([option], ("pick", option)) for option in choices]
        rows = self.get_rows(data, self._catalog[choices], ())
        return [replace(row, tap=("pick", row.text)) for row in rows]

    def _build_rows(
        self, records: dict[int, FieldValues], table: Table, path: tuple[str, ...]
    ) -> list[ListRow]:
        levels = list(table.levels)
        for level, name in zip(levels, path, strict=False):
            records = {
                record_id: values for record_id, values in records.items() if values[level] == name
            }
        if len(path) < len(levels):
            names = dict.fromkeys([values[levels[len(path)]] for values in records.values()])
            rows = [_build_row([name], ("enter", name), name) for name in names]
        else:
            rows = [
                self._get_record_row(table, record_id, values)
                for record_id, values in records.items()
            ]
        return sorted(rows, key=attrgetter("sort_key"))

    def _get_record_row(self, table: Table, record_id: int, values: FieldValues) -> ListRow:
        cached = self._record_cache.get(record_id)
        if cached is None or cached[0] is not values:
            sort_key = "\0".join([values[name] for name in table.order])
            cached = self._record_cache[record_id] = (
                values,
                _build_row(table.get_row_cells(values), ("show", record_id), sort_key),
            )
        return cached[1]
