"""The instructions and the tool schema that apply to a task, for a model that calls tools."""

import hashlib
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from atmem_sdk.protocol.instructions import load_prompt, tool_instructions, tool_schema
from atmem_sdk.protocol.item_prompt import describe_tool_calls
from atmem_sdk.state import State
from atmem_sdk.state.bindings import get_model_keys
from atmem_sdk.state.values import quote

PromptMode: TypeAlias = Literal["general", "list", "bound_list", "bound_harvest"]

_LOOP_KEYS = ("skip", "ask", "give_up")
_KEYS: dict[PromptMode, tuple[str, ...]] = {
    "list": ("finish", "start", "reopen", "find", *_LOOP_KEYS),
    "bound_list": ("finish", "reopen", *_LOOP_KEYS),
    "bound_harvest": ("add", "sources", "read", "skip_sources", "finish", "reopen", *_LOOP_KEYS),
}
_DESCRIPTIONS: dict[PromptMode, str] = {
    "list": "Record which items are done, by their IDs. It does not do their work.",
    "bound_list": "Only to skip an item that must not be done, to ask the user, or to give up.",
    "bound_harvest": "Add items to the list, skip one, ask the user, or give up.",
}


class ToolPrompt(Struct, frozen=True):
    """What a tool-calling model is told about a task's memory. Do not change `schema`.

    Attributes:
        id: Equal for equal prompts. It is empty for the general prompt, which has one version.
    """

    mode: PromptMode
    instructions: str
    schema: dict[str, Any]
    id: str = ""


def build_tool_prompt(state: State[Any]) -> ToolPrompt:
    """Return the shortest prompt that covers what the model has to do in this task."""
    keys, is_filled = get_model_keys(state), state.has_supplied_items and not state.source_records
    if not state.tools:
        return _build_prompt("list" if is_filled else "general", keys, "", "")
    id_arguments = " or ".join(dict.fromkeys(quote(tool.id_argument) for tool in state.tools))
    mode: PromptMode = "bound_harvest" if "add" in keys or state.source_records else "bound_list"
    return _build_prompt(mode, keys, describe_tool_calls(state), id_arguments)


@lru_cache(256)
def _build_prompt(
    mode: PromptMode, allowed_keys: tuple[str, ...], calls: str, id_arguments: str
) -> ToolPrompt:
    schema = tool_schema()
    if mode == "general":
        return ToolPrompt(mode, tool_instructions(), schema)
    properties = schema["parameters"]["properties"]
    schema["parameters"]["properties"] = {
        key: _strip_annotations(properties[key]) for key in _KEYS[mode] if key in allowed_keys
    }
    schema["description"] = _DESCRIPTIONS[mode]
    instructions = load_prompt(mode).format(calls=calls, id_arguments=id_arguments)
    digest = hashlib.sha256(quote([instructions, schema]).encode()).hexdigest()[:12]
    return ToolPrompt(mode, instructions, schema, digest)


def _strip_annotations(schema: Any) -> Any:
    """Return a JSON Schema without the keywords that tell a model nothing more."""
    if not isinstance(schema, dict):
        return schema
    unneeded = ("description", "minLength", "additionalProperties")
    return {key: _strip_annotations(part) for key, part in schema.items() if key not in unneeded}
