"""A temporary Postgres server on loopback, for the tests and the benchmarks."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg


def find_unused_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port: int = listener.getsockname()[1]
        return port


def find_pg_ctl() -> str | None:
    debian_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    search_path = os.pathsep.join([*map(str, debian_directories), os.environ["PATH"]])
    return shutil.which("pg_ctl", path=search_path)


@contextmanager
def run_server() -> Iterator[str]:
    """Yield the URL of a new server, without a database name. Its commits are synced."""
    with run_controlled_server() as (url, _):
        yield url


@contextmanager
def run_controlled_server() -> Iterator[tuple[str, Callable[..., None]]]:
    """Yield the URL of a new server, and a function that runs `pg_ctl` on it."""
    if not (pg_ctl := find_pg_ctl()):
        raise FileNotFoundError("pg_ctl is not in /usr/lib/postgresql or PATH. Install Postgres.")
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root.
    port = find_unused_port()
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_pg_ctl(*arguments: str) -> None:
            command = [pg_ctl, "--silent", "-D", f"{directory}/data", "-l", "log", *arguments]
            subprocess.run(command, check=True, user=user, cwd=directory)

        run_pg_ctl("initdb", "-o", "-U postgres -A trust -E UTF8 --no-locale --no-sync")
        run_pg_ctl("start", "-o", f"-p {port} -h 127.0.0.1 -k {directory}")
        try:
            yield f"postgresql://postgres@127.0.0.1:{port}", run_pg_ctl
        finally:
            run_pg_ctl("stop", "-m", "immediate")


@contextmanager
def create_database(server_url: str) -> Iterator[str]:
    """Yield the URL of an empty database, and drop the database on exit."""
    name = f"scratch_{uuid.uuid4().hex}"
    with psycopg.connect(f"{server_url}/postgres", autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield f"{server_url}/{name}"
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def create_schema(server_url: str) -> Iterator[str]:
    """Yield the URL of an empty schema, and drop the schema on exit.

    This avoids the I/O of `CREATE DATABASE` and the checkpoint that `DROP DATABASE` forces.
    """
    name = f"scratch_{uuid.uuid4().hex}"
    with psycopg.connect(f"{server_url}/postgres", autocommit=True) as admin:
        admin.execute(f"CREATE SCHEMA {name}")
        try:
            yield f"{server_url}/postgres?options=-csearch_path%3D{name}"
        finally:
            admin.execute(f"DROP SCHEMA {name} CASCADE")
