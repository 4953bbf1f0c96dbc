"""`atmem-sdk serve`: the HTTP API and the inspector, until Ctrl-C."""

from typing import Annotated

import typer

from atmem_sdk.cli.options import Db
from atmem_sdk.errors import MissingExtra
from atmem_sdk.memory import Memory

app = typer.Typer(add_completion=False)

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")]
AllowHost = Annotated[
    list[str] | None, typer.Option(help="A name by which it may be called, besides localhost.")
]

_WAIT_SECONDS = 10  # For a restarting database. Clients and load balancers often give up at 30.


@app.command()
def serve(
    db: Db = "tasks.db",
    host: Host = "127.0.0.1",
    port: Port = 8383,
    allow_host: AllowHost = None,
    namespace: Annotated[str, typer.Option(help="The first token's tenant.")] = "default",
    trust_model: Annotated[
        bool, typer.Option("--trust-model", help="Let a model change what a caller wrote.")
    ] = False,
) -> None:
    """Serve the HTTP API and the inspector. The first start prints a link with a token."""
    try:
        from atmem_sdk.server.app import create_app
        from atmem_sdk.server.listening import listen, run, url_of
    except ImportError as error:
        raise MissingExtra("server") from error

    with (
        listen(host, port) as listener,
        Memory(db, timeout=_WAIT_SECONDS, trust_model=trust_model) as memory,
    ):
        served = create_app(memory, hosts=allow_host or ())
        if secret := memory.in_namespace(namespace).create_initial_token():
            typer.echo(f"{url_of(listener)}/#token={secret}")
            typer.echo('This link holds the token "admin", which is not shown again.', err=True)
        else:
            typer.echo(f"{url_of(listener)}/")
            typer.echo("For a token, run `atmem-sdk tokens create NAME` with this --db.", err=True)
        run(served, listener)
