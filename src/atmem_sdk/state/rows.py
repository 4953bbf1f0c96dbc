"""Converts the rows that a caller adds to the ID and the values of an `Add`."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from atmem_sdk.errors import Refused


def convert_row(row: Any, item_class: type | None) -> Any:
    """Return the row as a dict. An instance of `item_class` is left for the item type to dump."""
    if item_class and isinstance(row, item_class):
        return row
    if not isinstance(row, (dict, Mapping)):
        expected = f"a dict or {item_class.__name__}" if item_class else "a dict"
        raise Refused(
            f"An item's values must be {expected}, not {type(row).__name__}.", "invalid_values"
        )
    return dict(row)


def get_row_id(row: Any, id_field: str, row_number: int) -> str:
    """Return the row's `id_field` as text. Raises `Refused` if it cannot be an ID."""
    id = row.get(id_field) if isinstance(row, (dict, Mapping)) else getattr(row, id_field, None)
    if type(id) is str and id:
        return id
    if isinstance(id, bool) or not isinstance(id, str | int | UUID) or id == "":
        found = "has no value" if id in (None, "") else f"has the {type(id).__name__} {id!r:.40}"
        raise Refused(
            f"Row {row_number} {found} in the field {id_field!r}. An ID is text or an integer.",
            "invalid_values",
        )
    return str(id)
