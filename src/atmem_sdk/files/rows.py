"""The data structures that the readers return, and formatting of names and values in messages."""

import unicodedata
from collections.abc import Callable

from msgspec import Struct

from atmem_sdk.state import Values
from atmem_sdk.state.values import quote


class RowSet(Struct):
    """The rows of a file.

    Attributes:
        columns: Every column name that occurs in a row.
        values: The values of each row, by column name.
        format_location: Converts a row index to its location in the file, such as "row 7".
        is_tabular: Whether the source is a table, in which every value is text and an empty
            string is a missing value.
    """

    columns: list[str]
    values: list[Values]
    format_location: Callable[[int], str]
    is_tabular: bool


class CellGrid(Struct):
    """The cells of a table before its header is detected.

    Attributes:
        rows: Every row, including empty ones, so that row 1 is `rows[0]`.
        line_numbers: For a text file, the line on which each row starts.
    """

    rows: list[list[str]]
    line_numbers: list[int] | None = None

    def format_location(self, index: int) -> str:
        """Return the 1-based row number, and the line number if that differs."""
        line_number = self.line_numbers[index] if self.line_numbers else index + 1
        return f"row {index + 1}" + ("" if line_number == index + 1 else f" (line {line_number})")


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spaces or underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_name(name: str, names: list[str]) -> str | None:
    """Return the exact match of `name` in `names`, or its only normalized match, or None."""
    if name in names:
        return name
    normalized_name = normalize_name(name)
    matches = [candidate for candidate in names if normalize_name(candidate) == normalized_name]
    return matches[0] if len(matches) == 1 else None


def format_column(index: int) -> str:
    """Convert a 0-based column index to spreadsheet letters: 0 is A and 26 is AA."""
    quotient, remainder = divmod(index, 26)
    return (format_column(quotient - 1) if quotient else "") + chr(ord("A") + remainder)


def quote_value(value: object) -> str:
    """Quote `value` for a message, truncating it and escaping its control characters."""
    text = quote(value[:200] if isinstance(value, str) else value)
    text = text if len(text) <= 200 else f"{text[:199]}…"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
