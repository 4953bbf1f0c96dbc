"""Executes statements on SQLite or Postgres. Driver errors are translated here and nowhere else."""

import importlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

import sqlalchemy as sa
import tenacity
from msgspec import Struct

from atmem_sdk.errors import AtmemError, StoreError
from atmem_sdk.logger import logger
from atmem_sdk.store.cursors import CursorPool
from atmem_sdk.store.location import Location, format_url, parse_location

R = TypeVar("R")

_BACKEND_MODULES = {"sqlite": "sqlite", "postgresql": "postgres", "postgres": "postgres"}
_CLOCK_SYNC_SECONDS = 10.0
_SERIALIZATION_FAILURE, _READ_ONLY = "40001", "25006"


class Backend(Protocol):
    """A module that implements what is specific to one database."""

    DIALECT: sa.Dialect
    CLOCK_QUERY: str | None
    """Selects the server's time. None if the database has no server."""
    SNAPSHOT_COST_FACTOR: int

    def create_engine(
        self, url: sa.URL, *, sync: bool, create: bool, timeout: float
    ) -> sa.Engine: ...
    def create_cursor(self, connection: Any) -> Any: ...
    def configure_database(self, engine: sa.Engine) -> None: ...
    def erase_deleted_rows(self, transaction: Callable[[], Any]) -> bool: ...
    def is_in_memory(self, url: sa.URL) -> bool: ...
    def insert(self, table: sa.Table) -> Any: ...
    def begin_transaction(
        self, connection: sa.Connection, *, is_write: bool, timeout: float
    ) -> None: ...
    def lock_schema(self, connection: sa.Connection) -> None: ...


class StatementResult(Struct, gc=False):
    rows: list[Any]
    row_count: int


Parameters: TypeAlias = Mapping[str, Any] | list[dict[str, Any]]
"""With a list, the statement runs once for each element."""
Execute: TypeAlias = Callable[[str, Parameters], StatementResult]


class DatabaseUnreachable(StoreError):
    """The server cannot be reached, and the last statement may have been committed."""


class SerializationFailure(StoreError):
    """A statement was rolled back under a strict isolation level, and can be retried."""


class Database:
    """Runs compiled statements on pooled driver connections, bypassing SQLAlchemy for speed."""

    def __init__(
        self, location: Location, *, sync: bool = True, create: bool = False, timeout: float = 30
    ) -> None:
        self._url, self._timeout_seconds = parse_location(location), timeout
        backend_name = self._url.get_backend_name()
        if backend_name not in _BACKEND_MODULES:
            raise StoreError(f"atmem-sdk runs on SQLite and Postgres, not on {backend_name}.")
        self.backend: Backend = importlib.import_module(
            f"{__package__}.{_BACKEND_MODULES[backend_name]}"
        )
        self._owns_engine = not isinstance(location, sa.Engine)
        if isinstance(location, sa.Engine):
            self._engine = location
        else:
            self._engine = self.backend.create_engine(
                self._url, sync=sync, create=create, timeout=timeout
            )
        if self._engine.dialect.is_async:
            raise StoreError("Give Memory and AsyncMemory a sync engine or a URL.")
        self._driver_errors = (self._engine.dialect.loaded_dbapi.Error, sa.exc.SQLAlchemyError)
        self._clock_offset, self._clock_synced_at = 0.0, -_CLOCK_SYNC_SECONDS
        is_in_memory = self.backend.is_in_memory(self._url)
        self._cursor_pool = CursorPool(
            self._engine,
            self.backend.create_cursor,
            owns_engine=self._owns_engine,
            is_in_memory=is_in_memory,
        )

    def __str__(self) -> str:
        return format_url(self._url)

    def configure_database(self) -> None:
        """Apply persistent settings, unless the engine is the caller's."""
        try:
            if self._owns_engine:
                self.backend.configure_database(self._engine)
        except self._driver_errors as error:
            raise self._build_store_error(error) from None

    def close(self) -> None:
        if self._owns_engine:
            self._cursor_pool.close()

    def now(self) -> float:
        """Return the database's time, so that leases do not depend on the workers' clocks."""
        if self.backend.CLOCK_QUERY is None:
            return time.time()
        if time.monotonic() - self._clock_synced_at >= _CLOCK_SYNC_SECONDS:
            [(now,)] = self.execute(self.backend.CLOCK_QUERY, {}).rows
            synced_at = time.monotonic()
            self._clock_offset, self._clock_synced_at = now - synced_at, synced_at
        return time.monotonic() + self._clock_offset

    def check_connection(self) -> None:
        """Raise `StoreError` unless the database responds now. This does not wait for a restart."""
        try:
            self._execute_once("SELECT 1", {})
        except DatabaseUnreachable:
            self._execute_once("SELECT 1", {})  # The first connection may have been stale.

    def erase_deleted_rows(self) -> None:
        """Overwrite the data of deleted rows on disk, as far as the database allows a client to."""
        if not self.backend.erase_deleted_rows(self.transaction):
            logger.warning("%s is in use, so its files hold the deleted rows for now.", self)

    def execute(self, sql: str, parameters: Parameters) -> StatementResult:
        """Run and commit one statement. It must be idempotent, since it may be retried."""
        while True:
            try:
                try:
                    return self._execute_once(sql, parameters)
                except DatabaseUnreachable as error:
                    return self._retry_until_reachable(
                        error, partial(self._execute_once, sql, parameters)
                    )
            except SerializationFailure:
                continue

    def run_in_transaction(self, operation: Callable[[Execute], R]) -> R:
        """Run `operation` in one transaction. As for `execute`, it must be idempotent."""

        def run() -> R:
            with self.transaction(is_write=True) as connection:
                return operation(partial(_execute_on_cursor, connection.connection.cursor()))

        try:
            return run()
        except DatabaseUnreachable as error:
            return self._retry_until_reachable(error, run)

    @contextmanager
    def transaction(self, *, is_write: bool = False) -> Iterator[sa.Connection]:
        """Yield a SQLAlchemy connection in a transaction, which is not retried."""
        acquired: list[None] = []
        try:
            self._cursor_pool.acquire_permit(acquired)
            self._cursor_pool.release_idle_connections()
            with self._connect(self._engine.connect) as connection:
                pooled = connection.connection
                driver = pooled.dbapi_connection
                try:
                    self.backend.begin_transaction(
                        connection, is_write=is_write, timeout=self._timeout_seconds
                    )
                    yield connection
                    connection.commit()
                except self._driver_errors as error:
                    raise self._handle_driver_error(connection, driver, error) from None
                except AtmemError:
                    raise
                except BaseException:
                    self._invalidate_connection(connection)
                    raise
        finally:
            if acquired:
                self._cursor_pool.permits.put(None)

    def _execute_once(self, sql: str, parameters: Parameters) -> StatementResult:
        cursor_pool = self._cursor_pool
        acquired: list[None] = []
        try:
            cursor_pool.acquire_permit(acquired)
            connection, cursor = pooled_cursor = self._connect(cursor_pool.acquire_cursor)
            result = None
            try:
                result = _execute_on_cursor(cursor, sql, parameters)
                cursor_pool.release_cursor(pooled_cursor)
                return result
            except self._driver_errors as error:
                with closing(connection):
                    raise self._handle_driver_error(
                        connection, connection.dbapi_connection, error
                    ) from None
            except BaseException:
                if result is None:  # Otherwise it is clean, and may be in use again.
                    with closing(connection), closing(cursor):
                        self._invalidate_connection(connection)
                raise
        finally:
            if acquired:
                cursor_pool.permits.put(None)

    def _invalidate_connection(self, connection: Any) -> None:
        """Discard a connection to a server, which Ctrl-C may have left in mid-statement."""
        if self.backend.CLOCK_QUERY:
            connection.invalidate()

    def _connect(self, connect: Callable[[], R]) -> R:
        try:
            return connect()
        except self._driver_errors as error:
            error_type = DatabaseUnreachable if self.backend.CLOCK_QUERY else StoreError
            raise self._build_store_error(error, error_type) from None

    def _retry_until_reachable(self, error: DatabaseUnreachable, run: Callable[[], R]) -> R:
        logger.warning("%s. Trying again for up to %g seconds.", error, self._timeout_seconds)
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(DatabaseUnreachable),
            wait=tenacity.wait_random_exponential(0.05, max=1),
            stop=tenacity.stop_after_delay(self._timeout_seconds),
            reraise=True,
        )(run)

    def _handle_driver_error(self, connection: Any, driver: Any, error: Exception) -> StoreError:
        cause = _get_driver_error(error)
        sqlstate = getattr(cause, "sqlstate", None)
        # After a failover, only a new connection can find the server that takes writes.
        if sqlstate != _READ_ONLY and not self._engine.dialect.is_disconnect(cause, driver, None):
            error_type = SerializationFailure if sqlstate == _SERIALIZATION_FAILURE else StoreError
            return self._build_store_error(error, error_type)
        connection.invalidate()
        self._cursor_pool.close()  # The idle connections were probably dropped too.
        return self._build_store_error(error, DatabaseUnreachable)

    def _build_store_error(
        self, error: Exception, error_type: type[StoreError] = StoreError
    ) -> StoreError:
        # Only the first line is kept, because later lines can quote a row.
        cause = str(_get_driver_error(error)).strip().partition("\n")[0]
        return error_type(f"Cannot use the database {self}: {cause}")


def _get_driver_error(error: Exception) -> Any:
    return getattr(error, "orig", None) or error


def _execute_on_cursor(cursor: Any, sql: str, parameters: Parameters) -> StatementResult:
    (cursor.executemany if isinstance(parameters, list) else cursor.execute)(sql, parameters)
    if sql.startswith(("SELECT", "PRAGMA")):
        return StatementResult(cursor.fetchall(), 0)
    return StatementResult([], cursor.rowcount)
