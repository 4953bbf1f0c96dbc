"""Latency of a synced `finish` or `claim`, against a synced INSERT through the DBAPI driver."""

import itertools
from typing import Any

from atmem_sdk import Memory
from benchmarks import drivers
from benchmarks.context import BACKENDS, BenchmarkContext, Metrics
from benchmarks.shipments import create_task
from benchmarks.timing import Timer, measure_interleaved, time_call, time_item_calls

# The item count and the number of earlier updates, by label.
CASES = {
    "10": (10, 0),
    "1,000": (1000, 0),
    "100,000": (100_000, 0),
    "1,000, after 50,000 updates": (1000, 50_000),
}
CALL_COUNT = 10_000  # Enough for the largest task to write a snapshot.
BLOCK_SIZE = 10


def create_baseline_table(url: str, connection: Any) -> None:
    """Create the table `baseline`, which has the primary key of the SDK's log."""
    options = "WITHOUT ROWID" if drivers.get_sqlite_path(url) else ""
    columns = "task BIGINT, version BIGINT, entry BYTEA, PRIMARY KEY (task, version)"
    connection.execute(f"CREATE TABLE baseline ({columns}) {options}")


def time_raw_inserts(url: str, connection: Any) -> Timer:
    create_baseline_table(url, connection)
    placeholder = "?" if drivers.get_sqlite_path(url) else "%s"
    statement = f"INSERT INTO baseline VALUES (1, {placeholder}, {placeholder})"
    return (
        time_call(connection.execute, statement, (version, b"x" * 110))
        for version in itertools.count()
    )


def _prepare_task(url: str, name: str, item_count: int, update_count: int) -> list[str]:
    """Create a task with `update_count` updates in its log, and return its item IDs."""
    with Memory(url, sync=False) as memory:
        task, ids = create_task(memory, item_count, name)
        for index in range(update_count):
            task.amend(ids[index % item_count], {"grams": -index})
    return ids


def _measure_case(
    context: BenchmarkContext, backend: str, item_count: int, update_count: int
) -> Metrics:
    item_count, update_count = context.scale_count(item_count), context.scale_count(update_count)
    call_count = context.scale_count(CALL_COUNT, 30)
    with context.create_database(backend) as url, context.create_database(backend) as insert_url:
        finish_ids = _prepare_task(url, "finish", item_count, update_count)
        claim_ids = _prepare_task(url, "claim", item_count, update_count)
        with Memory(url) as memory, drivers.open_connection(insert_url) as connection:
            finish_task, claim_task = memory.task("finish"), memory.task("claim")
            min_version = claim_task.state.version + call_count
            timers = {
                "insert": time_raw_inserts(insert_url, connection),
                "finish": time_item_calls(finish_task, finish_ids, finish_task.finish),
                "claim": time_item_calls(claim_task, claim_ids, lambda _: claim_task.claim()),
            }
            metrics = measure_interleaved(timers, call_count // BLOCK_SIZE, BLOCK_SIZE)
            assert min(finish_task.state.version, claim_task.state.version) >= min_version
    return metrics


def measure_writes(context: BenchmarkContext) -> Metrics:
    with context.create_database("Postgres") as url, drivers.open_connection(url) as connection:
        [postgres_version] = connection.execute("SHOW server_version").fetchone()
    metrics: Metrics = {
        backend: {label: _measure_case(context, backend, *case) for label, case in CASES.items()}
        for backend in BACKENDS
    }
    return metrics | {"postgres": postgres_version.split()[0]}
