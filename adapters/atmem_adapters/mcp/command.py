"""`atmem-sdk mcp`: serve the memory to an MCP client, over standard input and output."""

import asyncio
from typing import Annotated

import typer

from atmem_sdk import Memory
from atmem_sdk.cli.options import Db, Namespace

app = typer.Typer(add_completion=False)


@app.command("mcp")
def serve_mcp(
    db: Db = "tasks.db",
    task: Annotated[
        str | None,
        typer.Option(help="Serve only this task. By default each tool call names a task."),
    ] = None,
    namespace: Namespace = "default",
    budget: Annotated[
        int, typer.Option(min=200, help="The maximum size of the view, in tokens.")
    ] = 1500,
) -> None:
    """Serve the memory as MCP tools, over standard input and output."""
    # Imported here, so that --help works without the mcp extra.
    from atmem_adapters.mcp.server import build_server, serve_stdio

    with Memory(db, namespace=namespace) as memory:
        asyncio.run(serve_stdio(build_server(memory, task=task, budget=budget)))
