"""`atmem-sdk phone`: serve one task's phone until Ctrl-C, then print its metrics."""

import threading
from contextlib import suppress
from typing import Annotated

import typer

from atmem_datascope.environment import open_environment
from atmem_datascope.phone.web.server import serve
from atmem_sdk.cli import options
from atmem_sdk.cli.output import print_json

app = typer.Typer(add_completion=False)


@app.command("phone")
def serve_phone(
    task: Annotated[str, typer.Argument(help="A family or template and its level, as NAME:V1.")],
    seed: options.Seed = 0,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 selects a free port.")
    ] = 0,
) -> None:
    """Serve the simulated phone as a web page, for a browser agent or for manual use."""
    environment = open_environment(task.removeprefix("datascope:"), seed=seed)
    with serve(environment, port) as url, suppress(KeyboardInterrupt):
        typer.echo(url)
        typer.echo(f"Goal: {environment.goal}\nPress Ctrl-C to stop and print the score.", err=True)
        threading.Event().wait()
    print_json(environment.measures())
