"""The OpenAPI document, drawn from the routes' annotations."""

import inspect
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, TypeAlias

import msgspec

from atmem_sdk.server.bodies import KEY_CHARS
from atmem_sdk.server.problems import STATUS, Problem
from atmem_sdk.server.routes import Route
from atmem_sdk.server.shapes import Health

Json: TypeAlias = dict[str, Any]

HEALTH = {"/health/live": "The process answers.", "/health/ready": "The database answers too."}
_REF = "#/components/schemas/{name}"
_SCHEMA_NAMES = {"IdWithReason": "Why"}
"""The published names of the schemas whose Python classes have other names."""
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Repeating a call with its key changes nothing more, on any instance.",
    "schema": {"type": "string", "minLength": 1, "maxLength": KEY_CHARS},
}


def document(routes: Sequence[Route]) -> Json:
    shapes = [Problem, Health, *(route.body for route in routes if route.body)]
    shapes += [route.answer for route in routes if route.answer and not route.media_type]
    references, components = msgspec.json.schema_components(shapes, ref_template=_REF)
    content = {
        shape: {"content": {"application/json": {"schema": reference}}}
        for shape, reference in zip(shapes, references, strict=True)
    }
    paths: dict[str, Json] = {
        path: {"get": _health(path, summary, content)} for path, summary in HEALTH.items()
    }
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, content)
    bearer = {"token": {"type": "http", "scheme": "bearer"}}
    specification = {
        "openapi": "3.1.0",
        "info": {"title": "atmem-sdk", "version": version("atmem-sdk")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": bearer},
    }
    return _apply_schema_names(specification)


def _apply_schema_names(specification: Json) -> Json:
    """Return `specification` with the published schema names in its keys, titles and references."""
    text = msgspec.json.encode(specification).decode()
    for class_name, schema_name in _SCHEMA_NAMES.items():
        text = re.sub(rf'(?<=["/]){class_name}(?=")', schema_name, text)
    return msgspec.json.decode(text, type=Json)


def _health(path: str, summary: str, content: dict[Any, Json]) -> Json:
    responses = {"200": {"description": summary, **content[Health]}, **_problems(content)}
    return {"operationId": path.rpartition("/")[2], "summary": summary, "responses": responses}


def _operation(route: Route, content: dict[Any, Json]) -> Json:
    summary, _, description = inspect.cleandoc(route.function.__doc__ or "").partition("\n\n")
    answer = {"content": {route.media_type: {}}} if route.media_type else content.get(route.answer)
    operation = {
        "operationId": route.function.__name__,
        "summary": summary,
        "description": description,
        "security": [{"token": []}],
        "parameters": _parameters(route.query) + [_KEY] * route.keyed,
        "responses": {
            str(route.status): {"description": "Done.", **(answer or {})},
            **_problems(content),
        },
    }
    if route.body:
        required = any(field.required for field in msgspec.structs.fields(route.body))
        operation["requestBody"] = {"required": required, **content[route.body]}
    return operation


def _problems(content: dict[Any, Json]) -> Json:
    codes = ", ".join(f"{status} `{code}`" for code, status in STATUS.items())
    return {"default": {"description": codes, **content[Problem]}}


def _parameters(query: type) -> list[Json]:
    """A query cannot say null, so an optional parameter is one that is left out."""
    whole = msgspec.json.schema(query)["$defs"][query.__name__]
    parameters = []
    for name, schema in whole["properties"].items():
        if "anyOf" in schema:
            schema |= next(kind for kind in schema.pop("anyOf") if kind != {"type": "null"})
            del schema["default"]
        about = {
            "required": name in whole["required"],
            "description": schema.pop("description", ""),
        }
        parameters.append({"name": name, "in": "query", **about, "schema": schema})
    return parameters
