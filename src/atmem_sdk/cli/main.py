"""The root command. Subcommands are entry points, and only the one that is run is imported."""

import sys
from importlib.metadata import entry_points, version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from atmem_sdk.errors import AtmemError

_ENTRY_POINT_GROUP = "atmem_sdk.commands"


class _EntryPointGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(entry_points(group=_ENTRY_POINT_GROUP).names)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        for entry_point in entry_points(group=_ENTRY_POINT_GROUP, name=cmd_name):
            command = typer.main.get_command(entry_point.load())
            command.name = cmd_name
            return command
        return None


# A traceback's local variables can contain a password or an API key.
app = typer.Typer(
    cls=_EntryPointGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(version("atmem-sdk"))
        raise typer.Exit


@app.callback()
def _handle_root_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Typed, durable task memory for agents."""


def main() -> None:
    """Run the command line. An `AtmemError` is printed without a traceback, with status 1."""
    try:
        app(prog_name="atmem-sdk")
    except AtmemError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)
