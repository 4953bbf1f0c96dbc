"""Direct access to SQLite and Postgres through their DBAPI drivers, with every commit synced."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg


def get_sqlite_path(url: str) -> str | None:
    """Return the file path in a SQLite URL, or `None` for any other URL."""
    return url.removeprefix("sqlite:///") if url.startswith("sqlite") else None


@contextmanager
def open_connection(url: str) -> Iterator[Any]:
    """Yield a DBAPI connection in autocommit mode."""
    connection: Any
    if path := get_sqlite_path(url):
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        with closing(connection):
            connection.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=2; PRAGMA fullfsync=1"
            )
            yield connection
    else:
        with psycopg.connect(url, autocommit=True) as connection:
            yield connection


def get_database_size(url: str) -> int:
    """Return the size of all tables and indexes in bytes, excluding the write-ahead log."""
    query = (
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        if get_sqlite_path(url)
        else "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        " WHERE schemaname = current_schema()"
    )
    with open_connection(url) as connection:
        return int(connection.execute(query).fetchone()[0])
