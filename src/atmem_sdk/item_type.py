"""Validates item values against a pydantic model. Only a typed task imports this module."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache, partial
from typing import Any, Generic, TypeVar
from uuid import UUID

import msgspec
from msgspec.structs import replace
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from atmem_sdk.errors import Refused
from atmem_sdk.state import State, Update, Values, values
from atmem_sdk.state.schema import require_fields
from atmem_sdk.state.state import InvalidItemError
from atmem_sdk.state.values import quote

M = TypeVar("M", bound=BaseModel)

_FORMAT_TYPES = {
    "decimal": Decimal,
    "date": date,
    "date-time": datetime,
    "time": time,
    "duration": timedelta,
    "uuid": UUID,
}


class _DecimalSchemaGenerator(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return super().decimal_schema(schema) | {"format": "decimal"}


class ItemType(Generic[M]):
    """Converts between a pydantic model and stored values, which are its JSON by field name."""

    def __init__(self, model: type[M]) -> None:
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise TypeError(f"item_type must be a pydantic model, not {model!r}.")
        self.model = model
        schema = model.model_json_schema(by_alias=False, schema_generator=_DecimalSchemaGenerator)
        if "$ref" in schema:  # A model that contains itself is only a reference at the top.
            schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        self.json_schema = values.decode(values.encode(schema))  # As it reads from the log.

    def read_values(self, encoded: bytes) -> M:
        """Return stored values as the model. Raises `InvalidItemError` if they fail it."""
        try:
            return self._validate_json(encoded)
        except Exception as error:  # A validator may raise any exception, such as KeyError.
            cause = f"a validator raised {error!r:.500}"
            if isinstance(error, ValidationError):
                cause = _format_errors(error)
            raise InvalidItemError(
                f"The values are no longer a valid {self.model.__name__}: {cause}.",
                self.model.model_construct(**values.decode(encoded)),
            ) from None

    def _validate_json(self, encoded: bytes) -> M:
        return self.model.model_validate_json(encoded, by_name=True, by_alias=False)

    def require_readable(self, state: State[Any]) -> None:
        """Raise `Refused` unless every item in `state` is valid for this type."""
        for record in state.select_records():
            self.dump_values(record.id, values.decode(record.values))

    def dump_values(self, id: str, item_values: object) -> Values:
        """Return the values to store. Raises `Refused` unless they read back equal."""
        try:
            item = self.model.model_validate(
                item_values, strict=False, by_name=True, extra="forbid"
            )
            encoded = item.model_dump_json(by_alias=False, round_trip=True).encode()
            decoded = self._validate_json(encoded)
            if all(
                getattr(decoded, field) == getattr(item, field) for field in self.model.model_fields
            ):
                return values.decode(encoded)
            cause = "it does not come back equal from its own JSON"
        except ValidationError as error:
            cause = _format_errors(error)
        except ValueError as error:
            cause = str(error)
        raise Refused(
            f"Item {quote(id)} is not a valid {self.model.__name__}: {cause}.", "schema_mismatch"
        )


def _format_errors(error: ValidationError) -> str:
    return "; ".join(
        f"{_format_path(detail['loc'])}: {detail['msg']:.500}" for detail in error.errors()[:5]
    )


def _format_path(segments: Any) -> str:
    return quote(".".join(map(str, segments)))


def normalize_update(update: Update, state: State[Any], item_type: ItemType[Any] | None) -> Update:
    """Return `update` with its item values validated and in their stored form."""
    validate = item_type.dump_values if item_type else _StoredSchemaValidator(state).validate_values
    add = [replace(part, values=validate(part.id, part.values)) for part in update.add]
    values_by_id = {part.id: part.values for part in add}
    amend = []
    for part in update.amend:
        if part.id not in values_by_id and (record := state.get_record(part.id)):
            values_by_id[part.id] = values.decode(record.values)
        if part.id in values_by_id:
            values_by_id[part.id] = validate(part.id, values_by_id[part.id] | part.values)
        amend.append(replace(part, values=values_by_id.get(part.id, part.values)))
    return replace(update, add=add, amend=amend)


class _StoredSchemaValidator:
    """Validates values by the stored JSON Schema, for a handle that has no `item_type`."""

    def __init__(self, state: State[Any]) -> None:
        from jsonschema import Draft202012Validator  # Slow to import, and seldom needed.
        from referencing import Registry

        self._schema = state.schema
        json_schema = state.schema.json_schema or {}
        self._validator = Draft202012Validator(
            json_schema,
            format_checker=_get_format_checker(),
            registry=Registry(),  # The default one fetches any URL that a schema refers to.
        )

    def validate_values(self, id: str, item_values: Values) -> Values:
        values.require_json(id, item_values)
        require_fields(self._schema, id, item_values, require_all=True)
        for error in self._validator.iter_errors(msgspec.json.decode(values.encode(item_values))):
            raise Refused(
                f"Item {quote(id)} does not fit the task's item_type: {_format_path(error.path)}: "
                f"{quote(error.message[:200])}.",
                "schema_mismatch",
            )
        return item_values


@cache
def _get_format_checker() -> Any:
    """Return a checker that validates formats with pydantic, which will later read them."""
    from jsonschema import FormatChecker

    checker = FormatChecker(())
    for name, value_type in _FORMAT_TYPES.items():
        checker.checks(name, ValidationError)(partial(_is_parsable, TypeAdapter(value_type)))
    return checker


def _is_parsable(adapter: TypeAdapter[Any], value: object) -> bool:
    return not isinstance(value, str) or adapter.validate_strings(value, strict=True) is not None
