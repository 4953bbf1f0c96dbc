"""A pool of open cursors over an engine's connections, which is paused while the process forks."""

from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeAlias

import sqlalchemy as sa

from atmem_sdk.store.forking import PAUSE_DURING_FORK

MAX_CONNECTIONS = 20
"""The maximum for one `Memory`."""

PooledCursor: TypeAlias = tuple[sa.PoolProxiedConnection, Any]
"""A connection and its cursor."""


class CursorPool:
    """Open DBAPI cursors, reused because a connection checkout costs as much as one INSERT.

    Args:
        owns_engine: Whether the SDK created the engine. A caller's engine gets each connection back
            at once.
        is_in_memory: Whether the database lives in its single connection, which must stay open.
    """

    def __init__(
        self,
        engine: sa.Engine,
        create_cursor: Callable[[Any], Any],
        *,
        owns_engine: bool,
        is_in_memory: bool,
    ) -> None:
        self._engine, self._create_cursor = engine, create_cursor
        self._owns_engine, self._is_in_memory = owns_engine, is_in_memory
        self._permit_count = 1 if is_in_memory else MAX_CONNECTIONS
        self._idle: list[PooledCursor] = []
        self.permits: SimpleQueue[None] = SimpleQueue()
        """A semaphore: each user of a connection takes a permit first, and puts it back."""
        self.resume(in_child=False)
        PAUSE_DURING_FORK.add(self)

    def acquire_permit(self, acquired: list[None]) -> None:
        """Move a permit into `acquired` in one C call, so that Ctrl-C cannot leak the permit."""
        acquired.extend(map(SimpleQueue.get, (self.permits,)))

    def acquire_cursor(self) -> PooledCursor:
        try:
            return self._idle.pop()
        except IndexError:
            connection = self._engine.raw_connection()
            cursor = self._create_cursor(connection) if self._owns_engine else connection.cursor()
            return connection, cursor

    def release_cursor(self, pooled_cursor: PooledCursor) -> None:
        if self._owns_engine:
            self._idle.append(pooled_cursor)
        else:
            pooled_cursor[0].commit()
            pooled_cursor[0].close()

    def release_idle_connections(self) -> None:
        """Return the idle connections to the engine's pool."""
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def close(self) -> None:
        self.release_idle_connections()
        self._engine.dispose()

    def pause(self) -> None:
        """Wait for running statements and close the connections, which must not cross a fork.

        Even an unused SQLite connection is unsafe: the child would assume that it holds the
        parent's file locks.
        """
        for _ in range(self._permit_count):
            self.permits.get()
        if self._owns_engine and not self._is_in_memory:
            self.close()

    def resume(self, *, in_child: bool) -> None:
        if in_child:
            self.permits = SimpleQueue()  # The old one has waiters from the parent.
            if not self._is_in_memory:
                self._engine.dispose(close=False)
        for _ in range(self._permit_count):
            self.permits.put(None)
