"""Scanning of a workbook's XML for what calamine does not report: formats, formulas and size.

Calamine allocates a dense grid and aborts the process if memory runs out, so the scan runs first.
"""

import posixpath
import re
from collections import defaultdict
from functools import cache
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

from atmem_sdk.errors import Refused
from atmem_sdk.files import limits
from atmem_sdk.files.cell_format import BUILT_IN_FORMAT_CODES, NumberFormatter, parse_number_format
from atmem_sdk.files.rows import format_column

CellPosition = tuple[int, int]
"""A 0-based row and column."""

_SHARED_STRING = re.compile(rb"<(?:\w+:)?si\b")
_SHARED_STRING_REFERENCE = re.compile(rb"""t=["']s["'][^<>]{0,200}>\s*<(?:\w+:)?v>(\d{1,9})<""")


class XlsxPackage:
    """The parts of an xlsx archive.

    Attributes:
        sheet_paths: The path of each worksheet in the archive, by sheet name.
        visible_sheets: The names of the sheets that are not hidden.
        needs_recalculation: Whether the writer asked Excel to calculate the formulas on load.
    """

    def __init__(self, archive: ZipFile, compressed_bytes: int) -> None:
        uncompressed_bytes = sum(part.file_size for part in archive.infolist())
        max_bytes = max(limits.MAX_COMPRESSION_RATIO * compressed_bytes, 2**24)
        max_bytes = min(max_bytes, limits.MAX_UNCOMPRESSED_BYTES)
        limits.check_limit(uncompressed_bytes, max_bytes, "uncompressed bytes")
        self._archive = archive
        self._part_names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        workbook = self._parse_part("xl/workbook.xml")
        relationships = {
            element.get("Id"): element.attrib
            for element in self._parse_part("xl/_rels/workbook.xml.rels")
        }
        self.sheet_paths: dict[str, str] = {}
        self.visible_sheets: list[str] = []
        for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
            ids = [value for key, value in sheet.items() if key.endswith("}id")]
            relationship, name = relationships[ids[0]], sheet.attrib["name"]
            if relationship["Type"].endswith("/worksheet"):
                self.sheet_paths[name] = posixpath.join("/xl", relationship["Target"])[1:]
                if sheet.get("state", "visible") == "visible":
                    self.visible_sheets.append(name)
        flags = {element.get("fullCalcOnLoad") for element in workbook.iterfind("{*}calcPr")}
        self.needs_recalculation = bool(flags & {"1", "true"})

    def _read_part(self, path: str, default: bytes | None = None) -> bytes:
        if default is not None and path.lower() not in self._part_names:
            return default
        return self._archive.read(self._part_names[path.lower()])

    def _parse_part(self, path: str, default: bytes | None = None) -> ElementTree.Element:
        return ElementTree.fromstring(self._read_part(path, default))

    def has_values(self, sheet: str) -> bool:
        """Return whether `sheet` has a value or a formula."""
        xml = self._read_part(self.sheet_paths[sheet])
        return bool(re.search(rb"<(?:\w+:)?(?:v|is|f)[ >]", xml))

    def scan_sheet(self, sheet: str) -> "SheetScanner":
        """Scan `sheet`, and refuse it if it exceeds a size limit."""
        xml = self._read_part(self.sheet_paths[sheet])
        # A shared string is stored once, but is copied for every cell that refers to it.
        shared_strings = self._read_part("xl/sharedStrings.xml", b"")
        sizes = [len(text) for text in _SHARED_STRING.split(shared_strings)[1:]]
        text_bytes = sum(sizes[int(index)] for index in _SHARED_STRING_REFERENCE.findall(xml))
        limits.check_limit(text_bytes, limits.MAX_UNCOMPRESSED_BYTES, "bytes of text")
        return SheetScanner(xml, self._load_formatters())

    def _load_formatters(self) -> dict[str, NumberFormatter]:
        """Return the formatter of each cell style that needs one, by style index."""
        styles = self._parse_part("xl/styles.xml", b"<none/>")
        codes = BUILT_IN_FORMAT_CODES | {
            element.attrib["numFmtId"]: element.attrib["formatCode"]
            for element in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        return {
            str(index): formatter
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
            if (formatter := parse_number_format(codes.get(style.get("numFmtId", ""), "")))
        }


class SheetScanner:
    """A single streaming pass over the XML of a sheet.

    Attributes:
        cells_by_formatter: The cells that each number formatter applies to.
        formula_cells: For each cell with a formula, whether it has a cached string result.
        hidden_rows: The 0-based indexes of the hidden rows.
    """

    def __init__(self, xml: bytes, formatters: dict[str, NumberFormatter]) -> None:
        self.cells_by_formatter: defaultdict[NumberFormatter, list[CellPosition]] = defaultdict(
            list
        )
        self.formula_cells: dict[CellPosition, bool] = {}
        self.hidden_rows: list[int] = []
        self._formatters = formatters
        self._row = self._column = self._max_row = self._max_column = -1
        self._cell_attributes: dict[str, str] = {}
        self._parse_column = cache(_parse_column)
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._handle_element
        parser.Parse(xml, True)

    def _handle_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "c":
            self._cell_attributes, reference = attributes, attributes.get("r")
            if reference:
                letters = reference.rstrip("0123456789")
                self._row = int(reference[len(letters) :]) - 1
                self._column = self._parse_column(letters)
            else:
                self._column += 1
        elif tag == "v" or tag == "is":
            self._handle_value()
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 2)) - 1, -1
            if attributes.get("hidden") in ("1", "true"):
                self.hidden_rows.append(self._row)
        elif tag == "f":
            self.formula_cells[self._row, self._column] = False
        elif tag.endswith((":c", ":v", ":is", ":row", ":f")) and tag != "xm:f":
            self._handle_element(tag.partition(":")[2], attributes)

    def _handle_value(self) -> None:
        row, column, attributes = self._row, self._column, self._cell_attributes
        if formatter := self._formatters.get(attributes.get("s", "0")):
            self.cells_by_formatter[formatter].append((row, column))
        if attributes.get("t") == "str" and (row, column) in self.formula_cells:
            self.formula_cells[row, column] = True
        if row > self._max_row or column > self._max_column:
            self._max_row, self._max_column = max(row, self._max_row), max(column, self._max_column)
            cell_count = (self._max_row + 1) * (self._max_column + 1)
            if row >= limits.MAX_ROWS or cell_count > limits.MAX_CELLS:
                raise Refused(
                    f"The sheet's values extend to {format_column(self._max_column)}"
                    f"{self._max_row + 1}; the maximum is {limits.MAX_CELLS:,} cells or "
                    f"{limits.MAX_ROWS:,} rows. Split the sheet, or delete stray values.",
                    "invalid_file",
                )


def _parse_column(letters: str) -> int:
    """Convert spreadsheet letters to a 0-based column index."""
    if not letters:
        return -1
    return (_parse_column(letters[:-1]) + 1) * 26 + ord(letters[-1].upper()) - ord("A")
