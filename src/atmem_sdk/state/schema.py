"""The rules of the schema: how fields are declared, locked and widened."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from atmem_sdk.errors import Refused
from atmem_sdk.state import limits, values
from atmem_sdk.state.collection import RecordCollection
from atmem_sdk.state.state import Schema
from atmem_sdk.state.update import Entry
from atmem_sdk.state.values import Values, quote


def with_fields(schema: Schema, fields: Iterable[str]) -> Schema:
    """Return `schema` with `fields` appended, or the same object if it has them all."""
    merged = tuple(dict.fromkeys((*schema.fields, *fields)))
    if len(merged) > limits.MAX_FIELDS:
        raise Refused(
            f"A task has at most {limits.MAX_FIELDS:,} fields. Nest values in one field.",
            "limit_exceeded",
        )
    return schema if merged == schema.fields else replace(schema, fields=merged)


def require_fields(schema: Schema, id: str, item_values: Values, *, require_all: bool) -> None:
    """Refuse values that have an unknown field or, if `require_all`, that lack a field."""
    known = set(schema.fields)
    if unknown := [field for field in item_values if field not in known]:
        raise Refused(
            f"Item {quote(id)} {_describe_unknown_fields(schema, unknown)}", "schema_mismatch"
        )
    if require_all and (missing := [field for field in schema.fields if field not in item_values]):
        fix = "Give every field" + ("" if schema.json_schema else ", with null where it is unknown")
        raise Refused(
            f"Item {quote(id)} lacks {quote(missing)} and the fields are locked. {fix}.",
            "schema_mismatch",
        )


def _describe_unknown_fields(schema: Schema, fields: list[str]) -> str:
    widen_hint = "" if schema.by_caller else ", or widen them with a reason"
    return (
        f"has the unknown fields {quote(fields[:10])}, and the fields are locked to "
        f"{quote(schema.fields[:50])}. Use only those{widen_hint}."
    )


def apply_declarations(schema: Schema, items: RecordCollection, entry: Entry) -> Schema:
    """Apply an update's `item_schema`, `fields` and `widen`."""
    update = entry.update
    if update.item_schema is not None:
        schema = _build_typed_schema(schema, items, update.item_schema)
    declared = with_fields(schema, update.fields)
    if update.widen and (widened := with_fields(declared, update.widen.fields)) is not schema:
        if schema.json_schema or (schema.by_caller and entry.by != "caller"):
            raise Refused(
                "The user fixed this task's fields, so they cannot be widened.", "not_permitted"
            )
        if not update.widen.reason.strip():
            raise Refused("Cannot widen the fields without a reason. Say why.")
        return widened
    if schema.locked and declared is not schema:
        new = list(declared.fields[len(schema.fields) :])
        raise Refused(f"The update {_describe_unknown_fields(schema, new)}", "schema_mismatch")
    return declared


def _build_typed_schema(
    schema: Schema, items: RecordCollection, json_schema: dict[str, Any]
) -> Schema:
    """Return the schema of an item type. Its field names and JSON types must not change.

    Other parts of a JSON Schema are not compared, because they vary between pydantic releases.
    """
    if schema.json_schema == json_schema:
        return schema
    fields = json_schema.get("properties")
    if not (
        isinstance(fields, dict)
        and all(isinstance(field_schema, dict) for field_schema in fields.values())
    ):
        raise Refused("An item_schema is the JSON Schema of a pydantic model, with its properties.")
    typed_schema = Schema(tuple(fields), True, True, json_schema)
    if schema.json_schema is None:
        for record in items:
            require_fields(typed_schema, record.id, values.decode(record.values), require_all=False)
        return typed_schema
    stored_types, new_types = (
        {
            field: _get_json_types(field_schema)
            for field, field_schema in candidate["properties"].items()
        }
        for candidate in (schema.json_schema, json_schema)
    )
    if differing := [
        field
        for field in stored_types | new_types
        if stored_types.get(field) != new_types.get(field)
    ]:
        raise Refused(
            f"This task was made with another item_type: they differ in {quote(differing)}. "
            "Open it with that type or with none, or start a new task.",
            "schema_mismatch",
        )
    return typed_schema


def _get_json_types(field: dict[str, Any]) -> set[str]:
    if "anyOf" in field:
        return {json_type for option in field["anyOf"] for json_type in _get_json_types(option)}
    return {str(field.get("type"))}


def lock_fields(schema: Schema, entry: Entry) -> Schema:
    """Return `schema` locked. Raises `Refused` if it has no fields."""
    if schema.locked:
        return schema
    if not schema.fields:
        raise Refused("There are no fields to lock. List the fields or add an item first.")
    return replace(schema, locked=True, by_caller=entry.by == "caller")
