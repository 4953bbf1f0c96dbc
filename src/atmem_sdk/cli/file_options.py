"""The file parsing options that `tasks import` and `process` share."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from atmem_sdk.cli.actor import get_operator_name
from atmem_sdk.files import ImportResult, import_file
from atmem_sdk.files.matching import OverlapMode
from atmem_sdk.files.option_names import use_flag_syntax
from atmem_sdk.memory import Memory

_parsing_option = partial(typer.Option, rich_help_panel="File parsing")


@dataclass(frozen=True)
class FileOptions:
    """The flags for the keyword arguments of `import_file`."""

    ignore: Annotated[list[str] | None, typer.Option(help="A column to exclude.")] = None
    overlap: Annotated[
        OverlapMode | None,
        _parsing_option(help="Whether rows that resemble existing items are the same items."),
    ] = None
    sheet: Annotated[
        str | None, _parsing_option(help="The sheet, or the key of a list in JSON.")
    ] = None
    encoding: Annotated[str | None, _parsing_option(help="The text encoding, such as cp1250.")] = (
        None
    )
    delimiter: Annotated[str | None, _parsing_option(help="One character, or tab.")] = None
    header_row: Annotated[
        int | None, _parsing_option(help="The number of the header row.", min=1)
    ] = None
    last_row: Annotated[int | None, _parsing_option(help="The last row to import.", min=1)] = None

    def import_rows(
        self, memory: Memory, path: Path, task_name: str | None, id_field: str | None
    ) -> ImportResult:
        """Import the file as the current user. A refusal names options as flags."""
        options: dict[str, Any] = asdict(self) | {
            "ignore": self.ignore or (),
            "actor": get_operator_name(),
        }
        with use_flag_syntax():
            return import_file(memory, path, task=task_name, id_field=id_field, **options)
