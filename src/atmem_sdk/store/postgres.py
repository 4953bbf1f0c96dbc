"""The Postgres implementation of `Backend`."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert as insert
from sqlalchemy.dialects.postgresql.psycopg import dialect

from atmem_sdk.errors import MissingExtra, StoreError
from atmem_sdk.store import tables
from atmem_sdk.store.cursors import MAX_CONNECTIONS

DIALECT = dialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
CLOCK_QUERY = "SELECT date_part('epoch', clock_timestamp())"
SNAPSHOT_COST_FACTOR = 3  # Each one stays on disk until a vacuum.
_SCHEMA_LOCK_ID = int.from_bytes(b"atmemsdk")
# A firewall or a dead host can drop a connection silently, which would otherwise block for hours.
_CONNECTION_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "45000",
    "fallback_application_name": "atmem-sdk",
}

# Declared here, because declaring it in tables.py would import this dialect for SQLite too.
tables.log_keys.dialect_options["postgresql"]["where"] = tables.HAS_KEY
for _column in (tables.log.c.entry, tables.snapshots.c.state):  # They are compressed already.
    _ddl = sa.DDL(f"ALTER TABLE %(table)s ALTER {_column.name} SET STORAGE EXTERNAL")  # type: ignore[no-untyped-call]
    sa.event.listen(_column.table, "after_create", _ddl.execute_if(dialect="postgresql"))


def is_in_memory(url: sa.URL) -> bool:
    return False


def create_engine(url: sa.URL, *, sync: bool, create: bool, timeout: float) -> sa.Engine:
    url = url.set(drivername="postgresql+psycopg", query={**_CONNECTION_DEFAULTS, **url.query})
    try:
        engine = sa.create_engine(
            url,
            isolation_level="AUTOCOMMIT",
            pool_size=MAX_CONNECTIONS,
            pool_use_lifo=True,
            pool_reset_on_return=None,
        )
    except ImportError as error:
        raise MissingExtra("postgres") from error

    @sa.event.listens_for(engine, "connect", insert=True)
    def configure_connection(connection: Any, _: object) -> None:
        connection.autocommit = True
        query = "SELECT pg_backend_pid(), current_setting('synchronous_commit')"
        pid, synchronous_commit = connection.execute(query).fetchone()
        if pid != connection.info.backend_pid:
            _configure_for_pooler(connection, is_commit_async=sync and synchronous_commit == "off")
        elif sync == (synchronous_commit == "off"):
            connection.execute(f"SET synchronous_commit = {'on' if sync else 'off'}")

    return engine


def create_cursor(connection: Any) -> Any:
    return connection.cursor(binary=True)  # As text, bytes would travel in hexadecimal.


def _configure_for_pooler(connection: Any, *, is_commit_async: bool) -> None:
    """Disable session state, since a pooler may send each statement to another session."""
    connection.prepare_threshold = None
    if is_commit_async:
        connection.close()
        raise StoreError(
            "Writes would not be durable: synchronous_commit is off, and cannot be switched on "
            "through a connection pooler. Run ALTER ROLE ... SET synchronous_commit = on."
        )


def configure_database(engine: sa.Engine) -> None:
    """Do nothing, since the server's settings belong to its administrator."""


def erase_deleted_rows(transaction: object) -> bool:
    """Do nothing, since the server controls vacuuming and the write-ahead log."""
    return True


def begin_transaction(connection: sa.Connection, *, is_write: bool, timeout: float) -> None:
    """Use READ COMMITTED, so that a statement sees what was committed during a lock wait."""
    connection.execution_options(isolation_level="READ COMMITTED")
    if is_write:  # A client that freezes must not keep its locks.
        timeout_ms = round(max(timeout, 1) * 1000)
        connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {timeout_ms}")


def lock_schema(connection: sa.Connection) -> None:
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK_ID)))
