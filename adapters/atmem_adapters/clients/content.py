"""Message content and tool calls, in the JSON shapes that all provider APIs share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from atmem_sdk.state import values

Json: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Json]


class ProviderToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    json: Json


class ReplyContent(NamedTuple):
    """A reply's text and tool calls. It is incomplete if a limit, a filter or a pause ended it."""

    text: str
    calls: list[ProviderToolCall]
    is_complete: bool = True


CallEditor: TypeAlias = Callable[[ProviderToolCall], str | None]
"""Returns a tool call's new arguments, or None to remove the call."""


def encode_json(data: object) -> str:
    """Return JSON text in which numbers keep their original digits."""
    return values.encode(data).decode()


def get_text(content: Content | None) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def to_parts(content: Content) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def join_contents(*contents: Content | None) -> Content:
    """Concatenate `contents` into a string if they all are strings, and otherwise into parts."""
    nonempty = [content for content in contents if content]
    if all(isinstance(content, str) for content in nonempty):
        return "\n\n".join(map(str, nonempty))
    return [part for content in nonempty for part in to_parts(content)]


def replace_parts(parts: list[Json], part_type: str, replacement: Json | None) -> list[Json]:
    """Return `parts` with one `replacement`, or nothing, in place of all those of `part_type`."""
    index = next((i for i, part in enumerate(parts) if part["type"] == part_type), 0)
    others = [part for part in parts if part["type"] != part_type]
    return [*others[:index], *([replacement] if replacement else []), *others[index:]]


def omit_keys(data: Json, *keys: str) -> Json:
    return {key: value for key, value in data.items() if key not in keys}
