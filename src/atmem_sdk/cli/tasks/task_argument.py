"""The task name argument, and opening of that task."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from atmem_sdk.cli.actor import get_operator_name
from atmem_sdk.memory import Memory
from atmem_sdk.task import Task

TaskName = Annotated[str, typer.Argument(help="The task's name.", show_default=False)]


@contextmanager
def open_task(db: str, namespace: str, name: str) -> Iterator[Task[Any]]:
    """Open an existing task, with the current user as its actor."""
    with Memory(db, namespace=namespace, create=False) as memory:
        yield memory.task(name, create=False, actor=get_operator_name())
