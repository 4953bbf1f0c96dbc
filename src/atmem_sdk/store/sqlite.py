"""The SQLite implementation of `Backend`."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
import tenacity
from sqlalchemy.dialects.sqlite import dialect
from sqlalchemy.dialects.sqlite import insert as insert

from atmem_sdk.errors import StoreError
from atmem_sdk.store.cursors import MAX_CONNECTIONS

DIALECT = dialect(paramstyle="named")
CLOCK_QUERY = None  # Every process that can open the file shares this machine's clock.
SNAPSHOT_COST_FACTOR = 1


def is_in_memory(url: sa.URL) -> bool:
    """Return whether the database lives in its single connection, which must stay open."""
    return url.database in (None, "", ":memory:")


def create_engine(url: sa.URL, *, sync: bool, create: bool, timeout: float) -> sa.Engine:
    if not (is_in_memory(url) or "uri" in url.query):
        path = Path(str(url.database)).expanduser().resolve()
        _ensure_file(path, create)
        url = url.set(database=str(path))
    pool_options = {"pool_size": MAX_CONNECTIONS, "max_overflow": 0, "pool_use_lifo": True}
    engine = sa.create_engine(
        url,
        isolation_level="AUTOCOMMIT",
        pool_reset_on_return=None,
        connect_args={"timeout": timeout, "check_same_thread": False},
        # Permits guard the single connection, so an interrupted call cannot leave it checked out.
        poolclass=sa.StaticPool if is_in_memory(url) else sa.QueuePool,
        **({} if is_in_memory(url) else pool_options),
    )

    @sa.event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        connection.execute(f"PRAGMA synchronous={'FULL' if sync else 'NORMAL'}")
        connection.execute(f"PRAGMA fullfsync={int(sync)}")  # macOS needs this to flush the disk.
        connection.execute("PRAGMA secure_delete=ON")

    return engine


def create_cursor(connection: Any) -> Any:
    return connection.cursor()


def _ensure_file(path: Path, create: bool) -> None:
    """Create a missing file with mode 0600 before SQLite opens it. Journals inherit the mode."""
    try:
        if path.exists():
            return
        if not create:
            raise StoreError(f"There is no database at {path}.")
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        pass
    except OSError as error:
        raise StoreError(f"Cannot create the database {path}: {error.strerror}.") from None


@tenacity.retry(
    retry=tenacity.retry_if_exception_message(match=".*database is locked"),
    wait=tenacity.wait_random(0.005, 0.05),
    stop=tenacity.stop_after_delay(60),
    reraise=True,
)
def configure_database(engine: sa.Engine) -> None:
    """Enable write-ahead logging. While others are reading this fails at once, so retry."""
    with engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode=WAL")


@tenacity.retry(
    retry=tenacity.retry_if_not_result(bool),
    wait=tenacity.wait_random(0.05, 0.15),
    stop=tenacity.stop_after_delay(2),
    retry_error_callback=lambda _: False,
)
def erase_deleted_rows(transaction: Callable[[], AbstractContextManager[sa.Connection]]) -> bool:
    """Truncate the write-ahead log, and return whether that succeeded.

    A checkpoint blocks writers while it waits for readers, so each attempt has a short timeout.
    """
    with transaction() as connection:
        execute = connection.exec_driver_sql
        previous_timeout = execute("PRAGMA busy_timeout").scalar_one()
        try:
            execute("PRAGMA busy_timeout=50").close()
            return not execute("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
        finally:
            execute(f"PRAGMA busy_timeout={previous_timeout}").close()


def begin_transaction(connection: sa.Connection, *, is_write: bool, timeout: float) -> None:
    """Take the write lock now, since a transaction that has read cannot wait for it later."""
    driver: Any = connection.connection.driver_connection
    if is_write and not driver.in_transaction:
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def lock_schema(connection: sa.Connection) -> None:
    """Do nothing, since the write lock from `begin_transaction` covers the schema."""
