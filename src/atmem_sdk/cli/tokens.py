"""`atmem-sdk tokens`: create, list and revoke the tokens of the service and the proxy."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from atmem_sdk.cli.options import Db, Json, Namespace
from atmem_sdk.cli.output import print_json, print_table
from atmem_sdk.memory import Memory

app = typer.Typer(add_completion=False, no_args_is_help=True, help="Manage the service's tokens.")

Name = Annotated[str, typer.Argument(help="Who holds it. The log records this as the actor.")]


@app.command()
def create(
    name: Name,
    db: Db = "tasks.db",
    namespace: Namespace = "default",
    read_only: Annotated[bool, typer.Option("--read-only", help="It can change nothing.")] = False,
) -> None:
    """Make a token for one namespace, and print it. It cannot be shown again."""
    with Memory(db) as memory:
        typer.echo(memory.in_namespace(namespace).create_token(name, read_only=read_only))
        database_name = memory.get_database_name()
        typer.echo(f"Made {name!r} for the namespace {namespace!r} of {database_name}.", err=True)


@app.command("list")
def list_tokens(
    db: Db = "tasks.db",
    namespace: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    json: Json = False,
) -> None:
    """List the tokens, without their secrets."""
    with Memory(db, create=False) as memory:
        tokens = memory.list_tokens(namespace=namespace)
    if json:
        return print_json(tokens)
    return print_table(
        ["namespace", "name", "access", "created (UTC)"],
        [
            [
                token.namespace,
                token.name,
                "read" if token.read_only else "read, write",
                f"{datetime.fromtimestamp(token.created, UTC):%F %T}",
            ]
            for token in tokens
        ],
    )


@app.command()
def revoke(name: Name, db: Db = "tasks.db", namespace: Namespace = "default") -> None:
    """Remove a token. Once this returns, no instance accepts it."""
    with Memory(db, create=False) as memory:
        memory.in_namespace(namespace).revoke_token(name)
    typer.echo(f"Revoked {name!r}.")
