"""Reading of one sheet of an xlsx file into a grid of text."""

import io
import zlib
from collections.abc import Iterable
from typing import Any
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, ZipFile

from atmem_sdk.errors import MissingExtra, Refused
from atmem_sdk.files.cell_format import format_cell
from atmem_sdk.files.option_names import format_option
from atmem_sdk.files.rows import CellGrid, find_name, format_column, format_count, quote_value
from atmem_sdk.files.xlsx_scanner import CellPosition, SheetScanner, XlsxPackage

try:
    from python_calamine import CalamineError, CalamineWorkbook
except ImportError as error:
    raise MissingExtra("xlsx") from error

_ARCHIVE_ERRORS = (BadZipFile, zlib.error, EOFError, RuntimeError)
_CONTENT_ERRORS = (CalamineError, ParseError, ExpatError, LookupError, ValueError, OverflowError)


def read_xlsx(data: bytes, sheet: str | None, notes: list[str]) -> CellGrid:
    """Read `sheet`, or the only visible sheet with values. Report hidden content in `notes`."""
    try:
        package = XlsxPackage(ZipFile(io.BytesIO(data)), len(data))
        sheet_name = _select_sheet(package, sheet, notes)
        scanner = package.scan_sheet(sheet_name)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        worksheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
        rows: list[list[Any]] = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
    except (*_ARCHIVE_ERRORS, *_CONTENT_ERRORS) as error:
        raise Refused(
            f"The file is corrupt, or is not an xlsx workbook ({error!r:.120}). Save it again as "
            "xlsx or CSV.",
            "invalid_file",
        ) from None
    _require_formula_results(rows, scanner, needs_recalculation=package.needs_recalculation)
    for formatter, positions in scanner.cells_by_formatter.items():
        for row, column in positions:
            if type(number := _get_cell(rows, row, column)) in (float, int):
                rows[row][column] = formatter(number)
    for row in range(len(rows)):
        rows[row] = list(map(format_cell, rows[row]))
    _fill_merged_cells(rows, worksheet.merged_cell_ranges)
    if hidden_count := sum(any(rows[row]) for row in scanner.hidden_rows if row < len(rows)):
        notes.append(f"Included {format_count(hidden_count, 'hidden row')}.")
    return CellGrid(rows)


def _select_sheet(package: XlsxPackage, requested_name: str | None, notes: list[str]) -> str:
    names = list(package.sheet_paths)
    if requested_name is not None:
        if (name := find_name(requested_name, names)) is None:
            raise Refused(
                f"The workbook has no sheet {quote_value(requested_name)}. Choose one of "
                f"{quote_value(names)}.",
                "invalid_file",
            )
        return name
    non_empty_names = list(filter(package.has_values, names)) if len(names) > 1 else names
    visible_names = [name for name in non_empty_names if name in package.visible_sheets]
    candidates = visible_names or non_empty_names or names[:1]
    if len(candidates) > 1:
        raise Refused(
            f"Several sheets have data: {quote_value(candidates)}. Choose one with "
            f"{format_option('sheet')}.",
            "invalid_file",
        )
    if hidden_names := [name for name in non_empty_names if name not in candidates]:
        notes.append(f"Skipped the hidden sheets {quote_value(hidden_names)}.")
    return candidates[0]


def _get_cell(rows: list[list[Any]], row: int, column: int) -> Any:
    return rows[row][column] if row < len(rows) and column < len(rows[row]) else ""


def _require_formula_results(
    rows: list[list[Any]], scanner: SheetScanner, *, needs_recalculation: bool
) -> None:
    """Refuse a formula with no cached result. Libraries save none, or 0 for every formula."""
    results = {position: _get_cell(rows, *position) for position in scanner.formula_cells}
    are_placeholders = needs_recalculation and all(result == 0 for result in results.values())
    for (row, column), result in results.items():
        if are_placeholders or (result == "" and not scanner.formula_cells[row, column]):
            raise Refused(
                f"The formula in row {row + 1}, column {format_column(column)} has no saved value. "
                "Open the workbook in a spreadsheet program, recalculate it and save it.",
                "invalid_file",
            )


def _fill_merged_cells(
    rows: list[list[str]], merged_ranges: Iterable[tuple[CellPosition, CellPosition]]
) -> None:
    """Copy the value of a vertically merged cell to each non-empty row that it spans."""
    for (top, column), (bottom, _) in merged_ranges:
        if text := _get_cell(rows, top, column):
            for row in filter(any, rows[top + 1 : bottom + 1]):
                row[column] = text
