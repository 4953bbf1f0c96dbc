"""Converts the user's Python objects to what the log can store."""

import os
from decimal import Decimal
from typing import Any

import msgspec

from atmem_sdk.errors import Refused
from atmem_sdk.state import limits, values

_MAX_TEXT_CHARS = 10_000


def convert_to_json(value: object) -> Any:
    """Return `value` as JSON values. Raises `ValueError` if it has no such form."""
    if value is None or (type(value) is str and value.isascii()) or type(value) is bool:
        return value
    try:
        builtins = msgspec.to_builtins(
            value, builtin_types=(Decimal,), str_keys=True, enc_hook=_convert_object
        )
        converted = values.decode_any(values.encode(builtins))
        values.require_json("", {"value": converted})
    except (TypeError, ArithmeticError, RecursionError, Refused) as error:
        raise ValueError(str(error)) from None
    return converted


def _convert_object(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if isinstance(value, str | float):
        return str.__str__(value) if isinstance(value, str) else float(value)
    if hasattr(value, "tolist"):  # A NumPy scalar or array.
        return value.tolist()
    return os.fspath(value)


def convert_result(result: object) -> Any:
    """Return what to store for a call's result. The effect has happened, so this cannot fail."""
    if result is None or (type(result) is str and result.isascii() and len(result) < 100_000):
        return result
    try:
        converted = convert_to_json(result)
        if len(values.encode(converted)) <= limits.MAX_RESULT_BYTES:
            return converted
    except Exception:  # The user's serializers may raise anything.
        pass
    return format_text(result)


def format_error(error: BaseException) -> str:
    """Return an exception's type and message."""
    return f"{type(error).__name__}: {format_text(error)}".removesuffix(": ")


def format_text(value: object) -> str:
    """Return `str(value)` as valid Unicode of bounded length."""
    try:
        text = str(value)
    except Exception:
        text = f"<{type(value).__name__}>"
    text = text if len(text) <= _MAX_TEXT_CHARS else f"{text[:_MAX_TEXT_CHARS]}... (truncated)"
    return text.encode(errors="backslashreplace").decode()
