"""Parsing of JSON and JSON Lines into rows: a list of objects, or a sequence of objects."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.files import limits
from atmem_sdk.files.option_names import format_option
from atmem_sdk.files.rows import RowSet, find_name, quote_value
from atmem_sdk.state import Values
from atmem_sdk.state.limits import MAX_DEPTH, MAX_ITEMS
from atmem_sdk.state.values import read_number

_NON_WHITESPACE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_STRUCTURE_HINT = "Write a list of objects, or one object on each line."


class _DuplicateKeyObject(dict[str, Any]):
    """A JSON object with a duplicate key, which a plain dict would silently overwrite."""

    duplicate_key: str


def read_json(text: str, list_key: str | None, *, is_json_lines: bool) -> RowSet:
    """Parse `text`. If it is a single object, `list_key` selects the list that has the rows."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")  # A JSON string cannot contain a raw CR.
    limits.check_limit(text.count(",") + text.count("{"), limits.MAX_CELLS, "values")
    invalid_values: list[object] = []
    documents = dict(_iter_documents(text, invalid_values))
    offsets, rows = list(documents), list(documents.values())

    def format_line(index: int) -> str:
        return f"line {_get_line_number(text, offsets[index])}"

    format_location: Callable[[int], str] = format_line
    if len(rows) == 1:
        nested_rows = _find_row_list(rows[0], list_key, is_json_lines=is_json_lines)
        if nested_rows is not None:
            rows, format_location = nested_rows, lambda index: f"entry {index + 1}"
    limits.check_limit(len(rows), MAX_ITEMS, "rows")
    check_values = bool(invalid_values or _SURROGATE_ESCAPE.search(text))
    _validate_rows(rows, format_location, check_values=check_values)
    columns = list(dict.fromkeys(chain.from_iterable(rows)))
    return RowSet(columns, rows, format_location, is_tabular=False)


def _get_line_number(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _iter_documents(text: str, invalid_values: list[object]) -> Iterator[tuple[int, Any]]:
    """Yield each document with its offset. Append NaNs and duplicate keys to `invalid_values`."""

    def build_object(pairs: list[tuple[str, Any]]) -> Values:
        if len(values := dict(pairs)) == len(pairs):
            return values
        invalid_values.append(invalid_object := _DuplicateKeyObject(values))
        invalid_object.duplicate_key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        return invalid_object

    def parse_constant(name: str) -> float:
        invalid_values.append(name)
        return float(name)

    decoder = json.JSONDecoder(
        object_pairs_hook=build_object, parse_float=read_number, parse_constant=parse_constant
    )
    end = 0
    for _ in range(MAX_ITEMS + 1):
        if not (match := _NON_WHITESPACE.search(text, end)):
            return
        try:
            document, end = decoder.raw_decode(text, match.start())
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise Refused(_format_parse_error(error, text, match.start()), "invalid_file") from None
        yield match.start(), document


def _format_parse_error(error: Exception, text: str, offset: int) -> str:
    subject = f"The JSON that starts on line {_get_line_number(text, offset)}"
    if isinstance(error, json.JSONDecodeError):
        return (
            f"{subject} is invalid at line {error.lineno}, column {error.colno}, before "
            f"{quote_value(text[error.pos : error.pos + 20])}: {error.msg.removesuffix(' at')}. "
            "JSON does not allow comments, code fences or trailing commas."
        )
    if isinstance(error, RecursionError):
        return f"{subject} is nested more than {MAX_DEPTH} deep. Flatten it."
    return f"{subject} has a number that is too large. Write it as a string."


def _find_row_list(
    document: object, list_key: str | None, *, is_json_lines: bool
) -> list[Any] | None:
    """Return the list of rows in a file's only document, or None if the document is a row."""
    if isinstance(document, list):
        return document
    if is_json_lines or not isinstance(document, dict) or isinstance(document, _DuplicateKeyObject):
        return None
    list_keys = [key for key, value in document.items() if isinstance(value, list)]
    if list_key is not None:
        if (key := find_name(list_key, list_keys)) is None:
            raise Refused(
                f"The file has no list under {quote_value(list_key)}. The keys of its lists are "
                f"{quote_value(list_keys)}.",
                "invalid_file",
            )
        return list(document[key])
    if list_keys and len(document) == 1:
        return list(document[list_keys[0]])
    if list_keys or any(isinstance(value, dict) for value in document.values()):
        message = (
            f"The file is one object, which could be a row or contain the rows. {_STRUCTURE_HINT}"
        )
        if list_keys:
            message += f" Or choose one of {quote_value(list_keys)} with {format_option('sheet')}."
        raise Refused(message, "invalid_file")
    return None


def _validate_rows(
    rows: list[Any], format_location: Callable[[int], str], *, check_values: bool
) -> None:
    for index, row in enumerate(rows):
        if not (isinstance(row, dict) and row):
            raise Refused(
                f"In {format_location(index)} there is no object with values. {_STRUCTURE_HINT}",
                "invalid_file",
            )
        if check_values and (error := next(_iter_value_errors(row), None)):
            raise Refused(f"In {format_location(index)}, {error}.", "invalid_file")


def _iter_value_errors(row: Values) -> Iterator[str]:
    stack: list[object] = [row]
    while stack:
        value = stack.pop()
        if isinstance(value, _DuplicateKeyObject):
            yield f"the key {value.duplicate_key!r:.80} is duplicated. Remove or rename one"
        elif isinstance(value, dict):
            stack += [*value, *value.values()]
        elif isinstance(value, list):
            stack += value
        elif isinstance(value, float) and not math.isfinite(value):
            yield f"{json.dumps(value)} is not a JSON number. Use null or a string"
        elif isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            yield f"{value!r:.80} has an unpaired surrogate. Complete the \\u pair or remove it"
