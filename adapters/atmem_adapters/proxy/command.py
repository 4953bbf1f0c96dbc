"""`atmem-sdk proxy`: runs the proxy until SIGINT."""

from typing import Annotated

import typer

from atmem_sdk import Memory, MissingExtra
from atmem_sdk.cli import options
from atmem_sdk.cli.serve import AllowHost, Host, Port

app = typer.Typer(add_completion=False)

_TOKEN_NOTICE = (
    "Other hosts can reach the proxy, so each request needs a token, which selects the namespace. "
    "Create one with `atmem-sdk tokens create NAME`, and set the agent's API key to TOKEN+KEY."
)


@app.command("proxy")
def run_proxy(
    upstream: Annotated[str, typer.Option(help="The base URL of the model's API.")],
    db: options.Db = "tasks.db",
    port: Port = 8484,
    host: Host = "127.0.0.1",
    allow_host: AllowHost = None,
    namespace: options.Namespace = "default",
    budget: Annotated[int, typer.Option(help="The view's maximum size in tokens.")] = 1500,
    guard: Annotated[options.OnOff, typer.Option(help="The completion guard.")] = options.OnOff.ON,
    extra_output_tokens: Annotated[
        int, typer.Option(help="Tokens added to an output limit below 4,096, for the update.")
    ] = 1024,
    steps: Annotated[
        str | None, typer.Option(help="A regular expression that matches only steps' prompts.")
    ] = None,
    done: Annotated[
        str | None, typer.Option(help="A regular expression for the agent's stop action.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Upstream timeout in seconds.")] = 600,
) -> None:
    """Add task memory to any agent whose base URL is /t/TASK/v1 on this proxy."""
    try:
        from atmem_adapters.proxy.app import create_app
        from atmem_sdk.server.http_server import (
            create_listener,
            get_local_url,
            is_loopback,
            run_server,
        )
    except ImportError as error:
        raise MissingExtra("server") from error
    from atmem_adapters.clients.session import SessionOptions

    session_options = SessionOptions(
        budget=budget,
        guard=guard is options.OnOff.ON,
        extra_output_tokens=extra_output_tokens,
        steps=steps,
        done=done,
    )
    with create_listener(host, port) as listener, Memory(db, namespace=namespace) as memory:
        hosts = allow_host or []
        is_exposed = bool(hosts) or not is_loopback(listener)  # A host name implies a gateway.
        proxy_app = create_app(
            memory,
            upstream,
            session_options,
            allowed_hosts=hosts,
            require_token=is_exposed,
            timeout_seconds=timeout,
        )
        if is_exposed:
            typer.echo(_TOKEN_NOTICE, err=True)
        typer.echo(f"{get_local_url(listener)}/t/TASK/v1")
        run_server(proxy_app, listener, date_header=False)
