"""The options and the progress bar that `eval` and `synth` share."""

from enum import StrEnum
from typing import Annotated

import typer
from rich import progress
from rich.console import Console


class Level(StrEnum):
    V1 = "V1"
    V2 = "V2"
    V3 = "V3"


LevelsOption = Annotated[
    list[Level] | None,
    typer.Option(help="A task size to run. Repeatable.", show_default="all", case_sensitive=False),
]
WorkersOption = Annotated[
    int | None,
    typer.Option(
        help="The number of concurrent episodes.", min=1, max=1024, show_default="8 with --model"
    ),
]


def create_progress_bar() -> progress.Progress:
    """Create a progress bar on stderr, leaving stdout for the result. Its tasks need a `note`."""
    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[note]}"),
        console=Console(stderr=True, highlight=False),
    )
