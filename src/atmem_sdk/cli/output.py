"""Printing for people and for programs. Stored text is never markup or a terminal escape."""

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from atmem_sdk.state.values import encode_for_display

UNSUCCESSFUL = 3
"""The exit status of a command that ran without an error, on work that did not all succeed."""


def print_json(data: object) -> None:
    typer.echo(encode_for_display(data))


def plain(value: object, style: str = "", *, most: int = 400) -> Text:
    """One line of at most `most` characters, with anything unprintable spelled out."""
    text = value if isinstance(value, str) else encode_for_display(value).decode()
    text = text if len(text) <= most else f"{text[: most - 1]}…"
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def print_table(columns: list[str], rows: list[list[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console = Console()
    if not console.is_terminal:  # For grep, each row stays on one line.
        console.width = 10_000
    console.print(table)
