"""Lossless JSON encoding of item values."""

import hashlib
import math
import reprlib
from decimal import Decimal
from itertools import chain
from typing import Any, TypeAlias

import msgspec

from atmem_sdk.errors import Refused
from atmem_sdk.state import limits

Values: TypeAlias = dict[str, Any]


def read_number(text: str) -> float | Decimal:
    """Parse a JSON number as a float if that preserves its text, and else as a Decimal."""
    number = float(text)
    return number if msgspec.json.encode(number).decode() == text else Decimal(text)


def _encode_decimal(number: Decimal) -> msgspec.Raw | None:
    if not number.is_finite():
        return None  # As for floats: the null fails the round trip, and `require_json` says why.
    text = str(number)
    if text.lstrip("-").isdigit() or isinstance(read_number(text), float):
        text += "E0"  # The same Decimal, in a spelling that no int or float has.
    return msgspec.Raw(text)


def _encode_subclass(value: object) -> str | float:
    """Return the plain `str` or `float` for an instance of a subclass, as from numpy."""
    if isinstance(value, str | float):
        return str.__str__(value) if isinstance(value, str) else float(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


encode = msgspec.json.Encoder(decimal_format=_encode_decimal, enc_hook=_encode_subclass).encode
decode = msgspec.json.Decoder(Values, float_hook=read_number).decode
decode_any = msgspec.json.Decoder(float_hook=read_number).decode
_encode_sorted = msgspec.json.Encoder(decimal_format="number", order="deterministic").encode


def encode_item_values(id: str, values: Values) -> bytes:
    """Return the stored form of an item's values. Raises `Refused` if they exceed a limit."""
    encoded = encode(values)
    if len(encoded) > limits.MAX_ITEM_BYTES:
        raise Refused(
            f"Item {quote(id)} has {len(encoded):,} bytes of values and the limit is "
            f"{limits.MAX_ITEM_BYTES:,}. Keep the bulk elsewhere and store where it is.",
            "limit_exceeded",
        )
    if encoded.count(b"[") + encoded.count(b"{") > limits.MAX_DEPTH:
        require_json(id, values)
    return encoded


def compute_fingerprint(values: Values) -> bytes:
    """Return a digest of `values` that ignores the order of fields and null fields."""
    non_null = {field: value for field, value in values.items() if value is not None}
    return hashlib.blake2b(_encode_sorted(non_null), digest_size=16).digest()


def are_plain_json(level: list[Any]) -> bool:
    """Return whether encodable values contain only JSON types, and so will round-trip."""
    while level:
        types = set(map(type, level))
        dicts, lists, integers, floats, decimals = (
            _filter_by_type(value_type, level) if value_type in types else []
            for value_type in (dict, list, int, float, Decimal)
        )
        if not (
            types <= {dict, list, int, float, Decimal, str, bool, type(None)}
            and set(map(type, chain.from_iterable(dicts))) <= {str}
            and max(map(int.bit_length, integers), default=0) <= 1_000
            and all(map(math.isfinite, chain(floats, decimals)))
        ):
            return False
        level = list(chain.from_iterable(chain(map(dict.values, dicts), lists)))
    return True


def _filter_by_type(value_type: type, values: list[Any]) -> list[Any]:
    return [value for value in values if type(value) is value_type]


def require_json(id: str, values: Values) -> None:
    """Raise `Refused` if `values` would not round-trip through JSON."""
    if error := _find_json_error(values, "values", depth=1):
        raise Refused(f"Item {quote(id)} cannot be stored as it is: {error}.", "invalid_values")


def _find_json_error(value: object, path: str, depth: int) -> str | None:
    """Return why `value` cannot be stored as JSON, or None if it can."""
    if isinstance(value, dict | list):
        if depth > limits.MAX_DEPTH:
            return f"its values nest more than {limits.MAX_DEPTH} deep. Flatten them"
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            return f"{path} has a key that is not text. Use text keys"
        children = value.items() if isinstance(value, dict) else enumerate(value)
        errors = (_find_json_error(child, f"{path}[{key!r}]", depth + 1) for key, child in children)
        return next(filter(None, errors), None)
    if isinstance(value, float | Decimal):
        is_finite = value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)
        return None if is_finite else f"{path} is {value}, which JSON cannot hold. Use null or text"
    if value is None or isinstance(value, str | int):
        return None
    return (
        f"{path} is the {type(value).__name__} {reprlib.repr(value)}, which JSON cannot hold. "
        "Use text, a number, a list or a dict, or give the task an item_type"
    )


encode_for_display = msgspec.json.Encoder(decimal_format="number").encode
"""Encodes JSON for people and models, with each Decimal spelled as it was written."""
_ESCAPES = {ord(char): f"\\u{ord(char):04x}" for char in "<\x85\u2028\u2029"}


def quote(value: object) -> str:
    """Return one line of JSON for a model, escaped so that it cannot open a tag or a heading."""
    text = encode_for_display(value).decode()
    return text if text.isascii() and "<" not in text else text.translate(_ESCAPES)
