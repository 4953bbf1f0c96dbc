"""Commands that bind tools to a task, for an agent that runs its own tools behind the proxy."""

from typing import Annotated

import typer

from atmem_sdk.cli.options import Db, Json, Namespace
from atmem_sdk.cli.output import print_json
from atmem_sdk.cli.tasks.task_argument import TaskName, open_task
from atmem_sdk.errors import Refused
from atmem_sdk.state import ToolBinding, Update

ToolName = Annotated[
    str, typer.Argument(help="The tool's name, as the model calls it.", show_default=False)
]


def bind_tool(
    name: TaskName,
    tool: ToolName,
    id_argument: Annotated[
        str,
        typer.Option(help="The tool's argument that contains the item's ID.", show_default=False),
    ],
    step: Annotated[
        str | None, typer.Option(help="The step that the tool performs, if an item has several.")
    ] = None,
    requires_approval: Annotated[
        bool, typer.Option("--requires-approval", help="Each call waits for `tasks approve`.")
    ] = False,
    success_prefix: Annotated[
        str | None, typer.Option(help="The prefix that marks a successful result.")
    ] = None,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Bind a tool to a task's items, or replace the binding that has its name."""
    binding = ToolBinding(tool, id_argument, step, requires_approval, success_prefix=success_prefix)
    with open_task(db, namespace, name) as task:
        task.update(Update(bind=[binding]))
    return print_json({"bound": tool}) if json else typer.echo(f"Bound {tool!r} to {name!r}.")


def unbind_tool(
    name: TaskName,
    tool: ToolName,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    json: Json = False,
) -> None:
    """Remove a tool's binding."""
    with open_task(db, namespace, name) as task:
        if tool not in (names := [binding.name for binding in task.state.tools]):
            raise Refused(f"The task {name!r} has no bound tool {tool!r}. Its tools: {names}.")
        task.unbind_tool(tool)
    return print_json({"unbound": tool}) if json else typer.echo(f"Unbound {tool!r} from {name!r}.")
