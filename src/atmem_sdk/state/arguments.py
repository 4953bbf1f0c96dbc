"""Compares a tool call's arguments with an item's values."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.state import values
from atmem_sdk.state.record import Record
from atmem_sdk.state.values import Values, quote

# Text with a leading zero, a plus sign or an exponent is an identifier and not a quantity.
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")


@lru_cache(4_096)
def normalize_name(name: str) -> str:
    """Return the form in which the column `Due Date` equals the parameter `due_date`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def are_equal(left: Any, right: Any) -> bool:
    """Return whether two JSON values are equal, however a number or a boolean is spelled."""
    if isinstance(left, bool) or isinstance(right, bool):
        return str(left).casefold() == str(right).casefold()
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(are_equal(left[k], right[k]) for k in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(are_equal, left, right))
    if left == right or (left in (None, "") and right in (None, "")):
        return True
    number = _parse_number(left)
    return number is not None and number == _parse_number(right)


def _parse_number(value: object) -> Decimal | None:
    if isinstance(value, str):
        return Decimal(value) if _PLAIN_NUMBER.fullmatch(value) else None
    return Decimal(str(value)) if isinstance(value, int | float | Decimal) else None


def check_arguments(record: Record, arguments: Mapping[str, Any], id_argument: str) -> Values:
    """Refuse an argument that is named like one of the item's fields and has another value.

    Returns:
        The item's own text for each text argument that spells the same number differently.
    """
    if len(arguments) == 1 and id_argument in arguments:
        return {}
    fields, corrections = values.decode(record.values), {}
    for name, value in arguments.items():
        if name == id_argument:
            continue
        if (field := name if name in fields else _find_field(fields, name)) is None:
            continue
        if type(value) is str and value == fields[field]:
            continue
        if not are_equal(value, fields[field]):
            raise Refused(
                f"The argument {quote(name)} is {quote(value)[:300]}, but item {quote(record.id)} "
                f"has {quote(fields[field])[:2000]}. Call again with the item's value.",
                "argument_mismatch",
            )
        if isinstance(value, str) and isinstance(fields[field], str):
            corrections[name] = fields[field]
    return corrections


def _find_field(fields: Values, name: str) -> str | None:
    normalized = normalize_name(name)
    return next((field for field in fields if normalize_name(field) == normalized), None)
