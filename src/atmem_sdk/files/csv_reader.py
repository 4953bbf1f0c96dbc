"""Parsing of delimited text into a grid, with detection of the delimiter."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.files import limits
from atmem_sdk.files.option_names import format_option
from atmem_sdk.files.rows import CellGrid, quote_value
from atmem_sdk.state.limits import MAX_ITEM_BYTES

_CANDIDATE_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*(?:\r\n?|\n)', re.IGNORECASE)


def read_csv(text: str, delimiter: str | None) -> CellGrid:
    """Parse `text`. If `delimiter` is None, take it from a `sep=` line or detect it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ITEM_BYTES))
    line_offset = 0
    if sep_line := _SEP_LINE.match(text):  # Excel applies this line and does not display it.
        text, delimiter, line_offset = text[sep_line.end() :], delimiter or sep_line[1], 1
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter or _detect_delimiter(text)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise Refused(
            f'{quote_value(delimiter)} is not a valid delimiter. Pass one character, or "tab".',
            "invalid_file",
        )
    line_count = max(text.count("\n"), text.count("\r"))
    limits.check_limit(line_count + text.count(delimiter), limits.MAX_CELLS, "cells")
    return _read_grid(_create_reader(text, delimiter, strict=True), line_offset)


def _create_reader(text: str, delimiter: str, *, strict: bool) -> Any:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _read_grid(reader: Any, line_offset: int) -> CellGrid:
    rows: list[list[str]] = []
    line_numbers = [line_offset + 1]
    try:
        for row in islice(reader, limits.MAX_ROWS + 1):
            rows.append([cell.strip() for cell in row])
            line_numbers.append(line_offset + reader.line_num + 1)
    except csv.Error as error:
        location = CellGrid(rows, line_numbers).format_location(len(rows))
        if "field limit" in str(error):
            raise Refused(
                f"A cell in {location} has over {MAX_ITEM_BYTES:,} characters. Check for an "
                "unclosed quote, or store the content outside the file.",
                "invalid_file",
            ) from None
        raise Refused(
            f"A cell in {location} opens a quote that is not closed at the end of the cell. Close "
            'it, and escape each quote inside the cell by doubling it ("").',
            "invalid_file",
        ) from None
    limits.check_limit(len(rows), limits.MAX_ROWS, "rows")
    return CellGrid(rows, line_numbers)


def _detect_delimiter(text: str) -> str:
    """Return the candidate with the highest score on the first rows. Refuse a tie."""
    sample = text[: 2**18]
    scores = {candidate: _score_delimiter(sample, candidate) for candidate in _CANDIDATE_DELIMITERS}
    best, second_best = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best] == scores[second_best] and any(scores[best]):
        raise Refused(
            f"From row 1 on, the delimiter could be {quote_value(best)} or "
            f"{quote_value(second_best)}. Specify it with {format_option('delimiter')}.",
            "invalid_file",
        )
    return best


def _score_delimiter(sample: str, delimiter: str) -> tuple[int, int, int]:
    """Score by the rows that are split, the rows of the most common width, and then that width."""
    rows = islice(filter(None, _create_reader(sample, delimiter, strict=False)), 200)
    width_counts = Counter(len(row) for row in rows if len(row) > 1)
    modal_count, modal_width = max(
        ((count, width) for width, count in width_counts.items()), default=(0, 0)
    )
    # A title row may contain another delimiter, so rows of the most common width count twice.
    return width_counts.total() + modal_count, modal_count, modal_width
