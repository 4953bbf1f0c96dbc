"""Mapping of a file's columns to a task's fields, and conversion of cells to the field types."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from atmem_sdk.errors import Refused
from atmem_sdk.files import limits
from atmem_sdk.files.rows import RowSet, find_name, normalize_name, quote_value
from atmem_sdk.state import Values
from atmem_sdk.state.limits import MAX_FIELDS, MAX_NAME_CHARS
from atmem_sdk.state.values import read_number

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_INTEGER = re.compile(r"([-+]?\d{1,100})(?:\.0*)?", re.ASCII)
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_DATE_AND_TIME = re.compile(r"(\d{4}-\d\d-\d\d)(?: (.+))?")
_decode_json = msgspec.json.Decoder(float_hook=read_number).decode


def resolve_column(rows: RowSet, name: str) -> str:
    """Return the column that `name` refers to, or raise `Refused`."""
    if (column := find_name(name, rows.columns)) is None:
        raise Refused(
            f"The file has no column {quote_value(name)}. Use one of {quote_value(rows.columns)}.",
            "invalid_file",
        )
    return column


def map_columns(rows: RowSet, fields: tuple[str, ...], ignore: Iterable[str]) -> RowSet:
    """Drop the columns in `ignore`, and rename the others to the matching names in `fields`."""
    ignored_columns = {resolve_column(rows, name) for name in ignore}
    field_by_column = {name: name for name in rows.columns if name not in ignored_columns}
    if not field_by_column:
        raise Refused("Every column is ignored. Keep at least one.", "invalid_file")
    limits.check_limit(len(field_by_column), MAX_FIELDS, "columns")
    if invalid_names := [name for name in field_by_column if not 0 < len(name) <= MAX_NAME_CHARS]:
        raise Refused(
            f"Rename the column {quote_value(invalid_names[0])}: a name has 1 to {MAX_NAME_CHARS} "
            "characters.",
            "invalid_file",
        )
    unmatched_fields = {
        normalize_name(field): field for field in fields if field not in field_by_column
    }
    for name in [name for name in field_by_column if name not in fields]:
        field_by_column[name] = unmatched_fields.pop(normalize_name(name), name)
    if list(field_by_column.values()) == rows.columns:
        return rows
    values = [
        {field_by_column[name]: value for name, value in row.items() if name in field_by_column}
        for row in rows.values
    ]
    return replace(rows, columns=list(field_by_column.values()), values=values)


def coerce_rows(rows: RowSet, schema: dict[str, Any], *, apply_defaults: bool) -> list[Values]:
    """Convert each cell to the type of its field in `schema`.

    A cell that cannot be converted is returned as text, so that the task's validation refuses it.

    Args:
        rows: The rows of the file.
        schema: The JSON Schema of the task's item type.
        apply_defaults: Whether to fill in the schema's defaults. A pydantic model does that itself.
    """
    parsers = {name: _FieldParser(name, schema) for name in schema["properties"]}
    defaults = {
        name: parser.default
        for name, parser in parsers.items()
        if apply_defaults and parser.has_default
    }

    def coerce_row(row: Values) -> Values:
        coerced = {}
        for name, value in row.items():
            if not (rows.is_tabular and (parser := parsers.get(name))):
                coerced[name] = value
            elif value or "null" in parser.json_types or parser.is_required:
                coerced[name] = parser.parse_cell(value)
        return coerced | {name: value for name, value in defaults.items() if name not in coerced}

    return list(map(coerce_row, rows.values))


class _FieldParser:
    """Parser of the cells of one property of a JSON Schema."""

    def __init__(self, name: str, schema: dict[str, Any]) -> None:
        field = schema["properties"][name]
        variants = [
            schema.get("$defs", {}).get(variant.get("$ref", "").rpartition("/")[2], variant)
            for variant in field.get("anyOf", [field])
        ]
        self.json_types = {str(variant.get("type", "string")) for variant in variants}
        self.is_datetime = any(variant.get("format") == "date-time" for variant in variants)
        self.has_default, self.default = "default" in field, field.get("default")
        self.is_required = name in schema.get("required", [])

    def parse_cell(self, text: str) -> object:
        json_types = self.json_types
        if not text and "null" in json_types:
            return None
        if self.is_datetime and (match := _DATE_AND_TIME.fullmatch(text)):
            return f"{match[1]}T{match[2] or '00:00:00'}"
        if "string" in json_types:
            return text
        if "integer" in json_types and (match := _INTEGER.fullmatch(text)):
            return int(match[1])
        if "number" in json_types and _NUMBER.fullmatch(text):
            return float(text)
        if "boolean" in json_types:
            return _BOOLEANS.get(text.lower(), text)
        if json_types & {"array", "object"}:
            with suppress(ValueError, RecursionError):
                return _decode_json(text)
        return text
