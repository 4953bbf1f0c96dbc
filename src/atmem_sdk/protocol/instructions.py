"""The instructions that a model is given about the memory, and the schema of the memory tool."""

from functools import cache
from importlib.resources import files
from typing import Any, Literal, TypeAlias

import msgspec

from atmem_sdk.protocol.parse import Dialect
from atmem_sdk.state import Update
from atmem_sdk.state.update import MODEL_KEYS

TOOL_NAME = "update_task_memory"
PROPERTY_NAME = "task_memory"
"""The extra property of a JSON reply. It holds text, since strict schemas allow no open object."""

UpdateChannel: TypeAlias = Literal["block", "tool", "property"]
"""Where in its reply a model writes an update."""


@cache
def instructions(dialect: Dialect = "delta") -> str:
    """Return the system prompt section that teaches a model to write updates in `dialect`."""
    return f"{load_prompt('memory')}\n\n{load_prompt(dialect)}"


@cache
def tool_instructions() -> str:
    """Return the equivalent of `instructions` for a model that calls the memory tool."""
    return load_prompt("tool_use")


def build_instructions(channel: UpdateChannel = "block") -> str:
    """Return the instructions for updates in a block or a property. See also `ToolPrompt`."""
    if channel == "block":
        return instructions()
    return (
        f"{instructions()}\n\nHere, instead of writing a block, put its JSON, as text, in your "
        f'reply\'s "{PROPERTY_NAME}" property, or null for none.'
    )


def load_prompt(name: str) -> str:
    """Return the text of a file in `prompts/`."""
    return (files(__package__) / "prompts" / f"{name}.md").read_text("utf-8").strip()


def tool_schema() -> dict[str, Any]:
    """Return the `name`, `description` and JSON Schema `parameters` of the memory tool."""
    _, components = msgspec.json.schema_components([Update], ref_template="{name}")
    properties = components["Update"]["properties"]
    parameters = {
        "type": "object",
        "properties": {key: _inline_schema(properties[key], components) for key in MODEL_KEYS},
        "additionalProperties": False,
    }
    return {"name": TOOL_NAME, "description": load_prompt("tool"), "parameters": parameters}


def _inline_schema(schema: dict[str, Any], components: dict[str, Any]) -> dict[str, Any]:
    """Return `schema` without references, null unions or titles, which some providers reject."""
    if "anyOf" in schema:
        return _inline_schema(next(s for s in schema["anyOf"] if s != {"type": "null"}), components)
    if "$ref" in schema:
        return _inline_schema(components[schema["$ref"]], components)
    simplified = {k: v for k, v in schema.items() if k not in ("title", "default", "maxLength")}
    if "items" in simplified:
        simplified["items"] = _inline_schema(simplified["items"], components)
    if "properties" in simplified:
        simplified["properties"] = {
            k: _inline_schema(v, components) for k, v in simplified["properties"].items()
        }
    return {"type": "string"} | simplified if "enum" in simplified else simplified
