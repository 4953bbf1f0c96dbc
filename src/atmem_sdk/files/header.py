"""Detection of a grid's header row, and validation of the data rows against it."""

import re
from collections import Counter
from operator import itemgetter

from atmem_sdk.errors import Refused
from atmem_sdk.files import limits
from atmem_sdk.files.option_names import format_option
from atmem_sdk.files.rows import (
    CellGrid,
    RowSet,
    format_column,
    format_count,
    normalize_name,
    quote_value,
)
from atmem_sdk.state.limits import MAX_FIELDS, MAX_ITEMS

_MAX_HEADER_CANDIDATES = 50
"""The number of non-empty rows that are searched for the header."""
_NUMBER = re.compile(r"\W{0,3}\d[\d\s.,:/'-]*\W{0,3}")
_YEAR = re.compile(r"(19|20)\d\d")
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
_UNIT = re.compile(r"[$€£¥%]|°[CF]|\(\D{1,8}\)|\[\D{1,8}\]")
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|totale|totaal|suma|合計|合计):?")


def extract_rows(
    grid: CellGrid,
    notes: list[str],
    id_field: str | None,
    header_row: int | None,
    last_row: int | None,
) -> RowSet:
    """Return the non-empty rows below the header, with their cells keyed by column name."""
    non_empty_indexes = [index for index, row in enumerate(grid.rows[:last_row]) if any(row)]
    if not non_empty_indexes:
        raise Refused(
            "The file has no rows. It needs a header and at least one row.", "invalid_file"
        )
    if header_row is None:
        header_index = _detect_header(grid, non_empty_indexes[:_MAX_HEADER_CANDIDATES], id_field)
    elif (header_index := header_row - 1) not in non_empty_indexes:
        raise Refused(
            f"Row {header_row} is empty, so it cannot be the {format_option('header_row')}.",
            "invalid_file",
        )
    if title_count := non_empty_indexes.index(header_index):
        header_cells = quote_value(list(filter(None, grid.rows[header_index])))
        notes.append(
            f"The header is {grid.format_location(header_index)}, {header_cells}. "
            f"Skipped {format_count(title_count, 'row')} above it."
        )
    data_indexes = non_empty_indexes[title_count + 1 :]
    limits.check_limit(len(data_indexes), MAX_ITEMS, "rows")
    column_names = _read_column_names(grid, header_index)
    _check_row_alignment(grid, header_index, data_indexes, column_names)
    if len(data_indexes) > 1 and len(column_names) > 1:
        _check_units_row(grid, *data_indexes[:2])
    if last_row is None and len(data_indexes) > 1:
        _check_total_row(grid, data_indexes[-1])
    columns = list(column_names.values())
    # The extra index 0 makes itemgetter return a tuple even for one column.
    data_rows = map(itemgetter(*column_names, 0), map(grid.rows.__getitem__, data_indexes))
    values = [dict(zip(columns, row, strict=False)) for row in data_rows]
    format_location = CellGrid([], grid.line_numbers).format_location  # Does not retain the cells.
    return RowSet(
        columns, values, lambda index: format_location(data_indexes[index]), is_tabular=True
    )


def _detect_header(grid: CellGrid, candidates: list[int], id_field: str | None) -> int:
    widths = {index: len(grid.rows[index]) - grid.rows[index].count("") for index in candidates}
    limits.check_limit(max(widths.values()), MAX_FIELDS, "columns")
    header_index = _skip_title_rows(widths)
    if id_field is not None:
        id_name = normalize_name(id_field)
        matches = [
            index for index in candidates if id_name in map(normalize_name, grid.rows[index])
        ]
        if matches:
            return max(matches, key=widths.__getitem__)
    location = grid.format_location(header_index)
    if value := next(filter(_is_data_value, grid.rows[header_index]), None):
        raise Refused(
            f"Expected the header in {location}, but {quote_value(value)} looks like a value. Add "
            f"a row of column names, or specify its number with {format_option('header_row')}.",
            "invalid_file",
        )
    if max(widths.values()) == 1 and len(candidates) > 2 and candidates[1] > candidates[0] + 1:
        raise Refused(
            f"An empty row follows {location}, which could be a title or the header. Specify the "
            f"header with {format_option('header_row')}.",
            "invalid_file",
        )
    return header_index


def _skip_title_rows(widths: dict[int, int]) -> int:
    """Return the index of the first row after the titles, given each row's non-empty cell count.

    A title is narrower than most rows below it, and has one cell or is followed by an empty row.
    """
    indexes, max_width = list(widths), 0
    for position, index in enumerate(indexes):
        is_wider = [widths[later_index] > max_width for later_index in indexes[position:]]
        is_separated = max_width == 1 or index > indexes[position - 1] + 1
        are_most_wider = len(is_wider) <= 2 * sum(is_wider) > 2
        if position and is_separated and widths[index] > max_width and are_most_wider:
            return index
        max_width = max(max_width, widths[index])
    return indexes[0]


def _is_data_value(cell: str) -> bool:
    return bool((_NUMBER.fullmatch(cell) and not _YEAR.fullmatch(cell)) or _EMAIL.fullmatch(cell))


def _read_column_names(grid: CellGrid, header_index: int) -> dict[int, str]:
    """Return the non-empty header cells by column index. Refuse duplicate names."""
    header = grid.rows[header_index]
    column_names = {column: " ".join(name.split()) for column, name in enumerate(header) if name}
    column_by_name: dict[str, int] = {}
    for column, name in column_names.items():
        if (first_column := column_by_name.setdefault(normalize_name(name), column)) != column:
            raise Refused(
                f"Columns {format_column(first_column)} and {format_column(column)} of the header, "
                f"{grid.format_location(header_index)}, are both named {quote_value(name)}. "
                "Rename one.",
                "invalid_file",
            )
    return column_names


def _check_row_alignment(
    grid: CellGrid, header_index: int, data_indexes: list[int], column_names: dict[int, str]
) -> None:
    """Refuse a row of the wrong width, a value in an unnamed column, or a repeated header."""
    header, header_location = grid.rows[header_index], grid.format_location(header_index)
    min_width = max(column_names) + 1
    valid_widths = {min_width, len(header)}
    # Some programs end every row except the header with a delimiter.
    for modal_width, _ in Counter(len(grid.rows[index]) for index in data_indexes).most_common(1):
        valid_widths.add(max(modal_width, min_width))
    unnamed_columns = [column for column in range(min_width) if column not in column_names]
    for index in data_indexes:
        row = grid.rows[index]
        if len(row) not in valid_widths or (len(row) > len(header) and any(row[min_width:])):
            raise Refused(
                f"{grid.format_location(index).capitalize()} has {format_count(len(row), 'cell')} "
                f"and the header, {header_location}, has {len(header)}. Give the row one cell per "
                "column, and quote any cell that contains the delimiter. If that is not the "
                f"header, use {format_option('header_row')} or {format_option('delimiter')}.",
                "invalid_file",
            )
        if any(row[min_width:]) or (
            unnamed_columns and any(row[column] for column in unnamed_columns)
        ):
            column = next(
                column for column, cell in enumerate(row) if cell and column not in column_names
            )
            raise Refused(
                f"Column {format_column(column)} has {quote_value(row[column])} in "
                f"{grid.format_location(index)} and no name in the header, {header_location}. Name "
                "the column or clear it. If that is not the header, use "
                f"{format_option('header_row')}.",
                "invalid_file",
            )
        if row == header and len(column_names) > 1:
            raise Refused(
                f"The header is repeated in {grid.format_location(index)}. Delete that row.",
                "invalid_file",
            )


def _check_units_row(grid: CellGrid, first_index: int, second_index: int) -> None:
    """Refuse a first data row that contains only units, such as "kg", above numbers."""
    cell_pairs = zip(grid.rows[first_index], grid.rows[second_index], strict=False)
    is_above_numbers = all(
        _NUMBER.fullmatch(lower) and not _is_data_value(upper)
        for upper, lower in cell_pairs
        if upper
    )
    cells = list(filter(None, grid.rows[first_index]))
    if is_above_numbers and any(map(_UNIT.fullmatch, cells)):
        raise Refused(
            f"{grid.format_location(first_index).capitalize()} contains only units, "
            f"{quote_value(cells)}. Move them into the header, and delete the row.",
            "invalid_file",
        )


def _check_total_row(grid: CellGrid, last_index: int) -> None:
    """Refuse a last row that has a label such as "Total" followed only by numbers."""
    label, *cells = filter(None, grid.rows[last_index])
    if cells and _TOTAL.fullmatch(normalize_name(label)) and all(map(_NUMBER.fullmatch, cells)):
        raise Refused(
            f"The last row, {grid.format_location(last_index)}, looks like a total. Exclude it "
            f"with {format_option('last_row', last_index)}, or import it with "
            f"{format_option('last_row', last_index + 1)}.",
            "invalid_file",
        )
