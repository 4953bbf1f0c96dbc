"""LangGraph's three ways to store the same items, each tuned for speed and synced like the SDK."""

import itertools
import queue
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Annotated, Any, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.store.base import PutOp
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore

from benchmarks import drivers
from benchmarks.shipments import Row
from benchmarks.timing import Timer, time_call

_THREAD_CONFIG: Any = {
    "configurable": {"thread_id": "t", "checkpoint_ns": ""},
    "recursion_limit": 10**6,
}
_STORE_NAMESPACE = ("t",)
_STEP_TIMEOUT_SECONDS = 120


@contextmanager
def _open_storage(url: str, sqlite_class: Any, postgres_class: Any) -> Iterator[Any]:
    if drivers.get_sqlite_path(url):
        # `SqliteStore` does not enable WAL mode on its own connections.
        with drivers.open_connection(url) as connection:
            (storage := sqlite_class(connection)).setup()
            yield storage
    else:
        with postgres_class.from_conn_string(url) as storage:
            storage.setup()
            yield storage


@contextmanager
def open_saver(url: str) -> Iterator[Any]:
    with _open_storage(url, SqliteSaver, PostgresSaver) as saver:
        if isinstance(saver, SqliteSaver):
            saver.conn.isolation_level = "DEFERRED"  # Its default: one transaction per step.
        yield saver


def open_store(url: str) -> AbstractContextManager[Any]:
    return _open_storage(url, SqliteStore, PostgresStore)


def put_batches(store: Any, rows: Sequence[Row], batch_size: int) -> None:
    for offset in range(0, len(rows), batch_size):
        batch = rows[offset : offset + batch_size]
        store.batch([PutOp(_STORE_NAMESPACE, row["id"], row) for row in batch])


def _generate_updates(rows: Sequence[Row]) -> Iterator[dict[str, Row]]:
    """Yield updates that each mark one random row as finished."""
    for step in itertools.count(1):
        row = random.choice(rows)
        yield {row["id"]: row | {"finished": step}}


class SaverBaseline:
    """Writes all items with `saver.put` on each update, without a graph."""

    def __init__(self, saver: Any, rows: Sequence[Row]) -> None:
        self._saver, self._rows, self._items = saver, rows, {row["id"]: row for row in rows}
        self._config, self._version = _THREAD_CONFIG, None
        self._put_checkpoint()

    def _put_checkpoint(self) -> None:
        self._version = self._saver.get_next_version(self._version, None)
        versions = {"items": self._version}
        channels = {"channel_values": {"items": self._items}, "channel_versions": versions}
        checkpoint = {**empty_checkpoint(), **channels}
        self._config = self._saver.put(self._config, checkpoint, {"source": "loop"}, versions)

    def time_updates(self) -> Timer:
        for update in _generate_updates(self._rows):
            self._items |= update
            yield time_call(self._put_checkpoint)

    def load_items(self) -> None:
        items = self._saver.get_tuple(_THREAD_CONFIG).checkpoint["channel_values"]["items"]
        assert len(items) == len(self._rows)


class StoreBaseline:
    """Writes one item with `store.put`, which has no history and no conflict detection."""

    def __init__(self, store: Any, rows: Sequence[Row]) -> None:
        self._store, self._rows = store, rows
        put_batches(store, rows, 1000)

    def time_updates(self) -> Timer:
        for update in _generate_updates(self._rows):
            yield time_call(self._store.put, _STORE_NAMESPACE, *update.popitem())

    def load_items(self) -> None:
        assert len(self._store.search(_STORE_NAMESPACE, limit=len(self._rows))) == len(self._rows)


def _merge_updates(items: dict[str, Row], updates: Sequence[dict[str, Row]]) -> dict[str, Row]:
    merged = dict(items)
    for update in updates:
        merged |= update
    return merged


class _DeltaState(TypedDict):
    items: Annotated[dict[str, Row], DeltaChannel(_merge_updates)]
    stop: bool


class DeltaChannelBaseline:
    """Runs one graph with a `DeltaChannel` in a thread. Its node blocks between timed steps."""

    def __init__(self, saver: Any, rows: Sequence[Row]) -> None:
        self._rows, self._step_start_time = rows, 0.0
        self._updates: queue.Queue[dict[str, Row] | None] = queue.Queue()
        self._durations: queue.Queue[float] = queue.Queue()
        graph = StateGraph(_DeltaState).add_node("work", self._run_node).add_edge(START, "work")
        graph.add_conditional_edges("work", lambda state: END if state["stop"] else "work")
        self._graph = graph.compile(checkpointer=saver)
        self._executor = ThreadPoolExecutor(1)
        initial_state: _DeltaState = {"items": {row["id"]: row for row in rows}, "stop": False}
        self._future = self._executor.submit(
            lambda: self._graph.invoke(initial_state, _THREAD_CONFIG, durability="sync")
        )
        self._durations.get(timeout=_STEP_TIMEOUT_SECONDS)

    def _run_node(self, state: _DeltaState) -> dict[str, Any]:
        self._durations.put(time.perf_counter() - self._step_start_time)
        update = self._updates.get()
        self._step_start_time = time.perf_counter()
        return {"items": update} if update else {"stop": True}

    def time_updates(self) -> Timer:
        for update in _generate_updates(self._rows):
            self._updates.put(update)
            yield self._durations.get(timeout=_STEP_TIMEOUT_SECONDS)

    def load_items(self) -> None:
        assert len(self._graph.get_state(_THREAD_CONFIG).values["items"]) == len(self._rows)

    def close(self) -> None:
        self._updates.put(None)
        self._future.result()
        self._executor.shutdown()
