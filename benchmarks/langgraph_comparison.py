"""Finish, load and add latency and disk usage, against LangGraph's storage."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from typing import Any

from atmem_sdk import Memory, Task
from benchmarks import drivers
from benchmarks.context import BenchmarkContext, Metrics, run_on_each_backend
from benchmarks.langgraph_baselines import (
    DeltaChannelBaseline,
    SaverBaseline,
    StoreBaseline,
    open_saver,
    open_store,
    put_batches,
)
from benchmarks.shipments import Row, create_task, generate_shipments
from benchmarks.timing import (
    Timer,
    measure_interleaved,
    measure_medians,
    run_warmup,
    time_call,
    time_item_calls,
    time_repeated_calls,
)
from benchmarks.write_latency import time_raw_inserts


@contextmanager
def _open_baselines(
    context: BenchmarkContext, backend: str, item_count: int
) -> Iterator[dict[str, Any]]:
    rows = list(generate_shipments(item_count))
    with ExitStack() as stack:
        enter = stack.enter_context
        saver, delta_saver, store = (
            enter(open_storage(enter(context.create_database(backend))))
            for open_storage in (open_saver, open_saver, open_store)
        )
        yield {
            "saver": SaverBaseline(saver, rows),
            "DeltaChannel": enter(closing(DeltaChannelBaseline(delta_saver, rows))),
            "store": StoreBaseline(store, rows),
        }


def _advance_timer(timer: Timer, call_count: int) -> None:
    """Run the timer's operation `call_count` times, and discard the durations."""
    sum(islice(timer, call_count))


def _measure_finish_case(context: BenchmarkContext, backend: str, item_count: int) -> Metrics:
    with (
        _open_baselines(context, backend, item_count) as baselines,
        context.create_database(backend) as url,
        context.create_database(backend) as insert_url,
        Memory(url) as memory,
        drivers.open_connection(insert_url) as connection,
    ):
        task, ids = create_task(memory, item_count)
        timers = {
            "insert": time_raw_inserts(insert_url, connection),
            "ours": time_item_calls(task, ids, task.finish),
            **{name: baseline.time_updates() for name, baseline in baselines.items()},
        }
        for timer in timers.values():
            run_warmup(timer, context.scale_count(1200, 1))
        return measure_medians(timers, context.scale_count(20, 1), block_size=10)


@run_on_each_backend
def measure_finish(context: BenchmarkContext, backend: str) -> Metrics:
    return {
        f"{count:,}": _measure_finish_case(context, backend, context.scale_count(count))
        for count in (10, 100, 1000, 10_000)
    }


def _claim_and_finish(task: Task[Any]) -> Timer:
    """Claim and finish the items in order, with two updates for each `next`."""
    while item := task.claim():
        yield time_call(task.finish, item.id)


def _time_task_loads(url: str, writer: Timer) -> Timer:
    """Time loading the task on an open, previously used connection, as the baselines have.

    `writer` advances between loads, so that the samples cover all distances from a snapshot.
    """
    while True:
        with Memory(url) as memory:
            memory.task("another").view()
            gc.collect()
            yield time_call(lambda: memory.task("shipments").view())
        _advance_timer(writer, 40)


def _time_baseline_loads(baseline: Any) -> Timer:
    for seconds in time_repeated_calls(baseline.load_items):
        yield seconds
        gc.collect()


@run_on_each_backend
def measure_load(context: BenchmarkContext, backend: str) -> Metrics:
    """Compare load times. The baselines get only 10 updates, which avoids gigabytes of history."""
    item_count = context.scale_count(10_000)
    with (
        _open_baselines(context, backend, item_count) as baselines,
        context.create_database(backend) as url,
        Memory(url, sync=False) as memory,
    ):
        writer = _claim_and_finish(create_task(memory, item_count)[0])
        _advance_timer(writer, item_count // 2)
        for baseline in baselines.values():
            _advance_timer(baseline.time_updates(), 10)
        timers = {name: _time_baseline_loads(baseline) for name, baseline in baselines.items()}
        with closing(_time_task_loads(url, writer)) as task_timer:
            return measure_interleaved({"ours": task_timer} | timers, context.scale_count(25, 1))


def _time_add_many(context: BenchmarkContext, backend: str, rows: list[Row]) -> Timer:
    while True:
        with context.create_database(backend) as url, Memory(url) as memory:
            seconds = time_call(memory.task("shipments").add_many, rows, id_field="id")
        yield seconds


def _time_store_batches(
    context: BenchmarkContext, backend: str, rows: list[Row], batch_size: int
) -> Timer:
    while True:
        with context.create_database(backend) as url, open_store(url) as store:
            seconds = time_call(put_batches, store, rows, batch_size)
        yield seconds


@run_on_each_backend
def measure_add(context: BenchmarkContext, backend: str) -> Metrics:
    """Compare bulk inserts. The store binds a batch in one statement, which limits its size."""
    rows = list(generate_shipments(context.scale_count(100_000)))
    timers = {"ours": _time_add_many(context, backend, rows)} | {
        f"batches of {size:,}": _time_store_batches(context, backend, rows, size)
        for size in (500, 4000)
    }
    return measure_medians(timers, context.scale_count(3, 1))


def _measure_bytes_per_step(url: str, writer: Timer, step_count: int) -> float:
    initial_size = drivers.get_database_size(url)
    _advance_timer(writer, step_count)
    return (drivers.get_database_size(url) - initial_size) / step_count


@run_on_each_backend
def measure_disk_usage(context: BenchmarkContext, backend: str) -> Metrics:
    """Return bytes per step. The task's run includes snapshots, and `DeltaChannel`'s has none."""
    item_count = context.scale_count(10_000, 200)
    metrics = {}
    with context.create_database(backend) as url, Memory(url, sync=False) as memory:
        task, ids = create_task(memory, item_count)
        writer = time_item_calls(task, ids, task.finish)
        metrics["ours"] = _measure_bytes_per_step(url, writer, item_count)
    with context.create_database(backend) as url, Memory(url, sync=False) as memory:
        writer = _claim_and_finish(create_task(memory, item_count)[0])
        metrics["ours, claiming"] = _measure_bytes_per_step(url, writer, item_count)
    with (
        context.create_database(backend) as url,
        open_saver(url) as saver,
        closing(DeltaChannelBaseline(saver, list(generate_shipments(item_count)))) as baseline,
    ):
        writer = baseline.time_updates()
        metrics["DeltaChannel"] = _measure_bytes_per_step(url, writer, context.scale_count(500))
    return metrics
