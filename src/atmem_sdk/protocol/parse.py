"""Parses a model's JSON. Harmless syntax errors are accepted, and nothing is guessed."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import json5
import msgspec

from atmem_sdk.errors import RefusalCode, Refused
from atmem_sdk.state import Snapshot, Update, values
from atmem_sdk.state.update import MODEL_KEYS
from atmem_sdk.state.values import quote, read_number

Dialect: TypeAlias = Literal["delta", "snapshot"]
T = TypeVar("T")

_FENCE = re.compile(r"\A```\w*|```\Z")
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_MAX_LENIENT_CHARS = 100_000  # The lenient parser needs a second for this much.
_KEYS: dict[type, tuple[str, ...]] = {Update: MODEL_KEYS, Snapshot: Snapshot.__struct_fields__}


def read_json(text: str, subject: str) -> Any:
    """Parse JSON, allowing code fences, trailing commas and single quotes.

    Raises:
        Refused: `text` is invalid. The message begins with `subject`.
    """
    text = _FENCE.sub("", text.strip())
    hooks: dict[str, Any] = {"parse_float": read_number, "object_pairs_hook": _build_object}
    try:
        try:
            return json.loads(text, strict=False, **hooks)
        except json.JSONDecodeError:
            if len(text) > _MAX_LENIENT_CHARS:
                raise
            return json5.loads(text, strict=False, parse_int=_parse_integer, **hooks)
    except RecursionError:
        raise Refused(f"{subject} nests too deeply. Flatten it.", "invalid_reply") from None
    except (ValueError, ArithmeticError) as error:
        raise Refused(
            f"{subject} is not valid JSON ({str(error).removeprefix('<string>:')[:200]}). Close "
            "every bracket, and put text, and numbers with leading zeros, in double quotes.",
            "invalid_reply",
        ) from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {quote(key)} appears twice")
        members[key] = value
    return members


def _parse_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise ValueError(f"{text} would lose its spelling as a number")
    return int(text)


def convert_json(
    payload: object, struct_type: type[T], subject: str, code: RefusalCode = "invalid_reply"
) -> T:
    """Convert JSON data to `struct_type`. A null key counts as absent, for strict schemas.

    Raises:
        Refused: The data does not match. The error has `code`, and begins with `subject`.
    """
    if isinstance(payload, Mapping):
        payload = {key: value for key, value in payload.items() if value is not None}
    try:
        values.encode(payload)  # Half of a surrogate pair is valid JSON, but is not text.
        return msgspec.convert(payload, struct_type)
    except (ValueError, TypeError, RecursionError) as error:
        cause = str(error).replace("`$.", "`").replace("<", "\\u003c")[:300]
        keys = (
            f" Its keys are: {', '.join(_KEYS[struct_type])}."
            if _is_unknown_key_error(error, struct_type)
            else ""
        )
        raise Refused(f"{subject} has the wrong shape: {cause}.{keys}", code) from None


def _is_unknown_key_error(error: Exception, struct_type: type) -> bool:
    return struct_type in _KEYS and "unknown field" in str(error) and " - at " not in str(error)


def read_block(payload: str | Mapping[str, Any], dialect: Dialect) -> Update | Snapshot:
    """Parse a block's body, or the memory tool's arguments, in `dialect`."""
    subject = "The task_memory block" if isinstance(payload, str) else "The update"
    data = read_json(payload.strip() or "{}", subject) if isinstance(payload, str) else payload
    return (
        convert_json(data, Update, subject)
        if dialect == "delta"
        else convert_json(data, Snapshot, subject)
    )
