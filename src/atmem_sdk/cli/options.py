"""Options that several commands share, so that each has one name and one meaning."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer

Db = Annotated[
    str, typer.Option("--db", envvar="ATMEM_DB", help="A SQLite file, or a SQLAlchemy URL.")
]
Namespace = Annotated[str, typer.Option(help="The namespace of the tasks.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Seed = Annotated[int, typer.Option(help="The random seed.")]


class OnOff(StrEnum):
    ON = "on"
    OFF = "off"


def flatten_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command so that each field of a dataclass parameter is a Typer option."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if is_dataclass(parameter.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat_parameters = [
        field.replace(kind=field.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for field in fields.get(name, {name: parameter}).values()
    ]

    @functools.wraps(command)
    def call_command(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field: arguments.pop(field) for field in fields[name]})
        command(**arguments)

    call_command.__signature__ = inspect.Signature(flat_parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {field.name: field.annotation for field in flat_parameters}
    return call_command
