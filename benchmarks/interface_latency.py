"""Latency of each operation through each interface, interleaved over tasks of three sizes."""

import random
import statistics
from collections import defaultdict
from itertools import islice
from typing import Any

from atmem_sdk import Memory, Task
from benchmarks.context import BenchmarkContext, Metrics, run_on_each_backend
from benchmarks.interfaces import INTERFACES, InterfaceContext, Operations
from benchmarks.shipments import Row, create_task, generate_shipments, reopen_items

ITEM_COUNTS = (10, 1000, 100_000)
_EXPECTED_STATUSES = {
    "start": "remaining",
    "finish": "finished",
    "observe": "finished",
    "skip": "skipped",
}
_WRITE_OPERATIONS = (*_EXPECTED_STATUSES, "add", "claim", "reopen", "amend")


def _time_round(operations: Operations, task: Task[Any], rows: list[Row]) -> dict[str, float]:
    """Time each operation once, and then reopen the items of `rows`."""
    if "view" in operations:
        operations["view"](task, rows[0])  # This makes a server load the task's latest state.
    durations = {}
    rows_by_operation = dict(zip(_EXPECTED_STATUSES, rows[1:], strict=False))
    rows_by_operation |= {"add": next(generate_shipments(1)), "reopen": rows_by_operation["skip"]}
    for name, time_operation in operations.items():
        row, previous_version = rows_by_operation.get(name, rows[0]), task.state.version
        durations[name] = time_operation(task, row)
        state = task.state
        if name in _WRITE_OPERATIONS:
            assert state.version > previous_version, name
        if name in _EXPECTED_STATUSES:
            assert state.items[row["id"]].status == _EXPECTED_STATUSES[name], name
    reopen_items(task, [row["id"] for row in rows])
    return durations


def _measure_interface(
    operations: Operations, tasks: dict[str, Task[Any]], round_count: int
) -> Metrics:
    """Return the median durations by operation, and then by the size label in `tasks`."""
    rows = {
        size: [item.values for item in islice(task.state.items.values(), 5)]
        for size, task in tasks.items()
    }
    durations: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in operations}
    for _ in range(round_count):
        for size in random.sample(list(tasks), len(tasks)):
            for name, seconds in _time_round(operations, tasks[size], rows[size]).items():
                durations[name][size].append(seconds)
    return {
        name: {size: float(f"{statistics.median(by_size[size]):.3g}") for size in tasks}
        for name, by_size in durations.items()
    }


@run_on_each_backend
def measure_interfaces(context: BenchmarkContext, backend: str) -> Metrics:
    metrics = {}
    with context.create_database(backend) as url, Memory(url) as memory:
        source_tasks = {
            f"{count:,}": create_task(memory, count, f"{count}")[0]
            for count in ITEM_COUNTS[: context.scale_count(len(ITEM_COUNTS), 1)]
        }
        interface_context = InterfaceContext(url, memory, context.scratch_directory)
        for name, open_interface in INTERFACES.items():
            tasks = {size: task.fork(f"{name}-{task.name}") for size, task in source_tasks.items()}
            with open_interface(interface_context) as operations:
                round_count = context.scale_count(1 if name == "Command" else 9, 1)
                metrics[name] = _measure_interface(operations, tasks, round_count)
            for task in tasks.values():
                memory.delete(task.name)
    return metrics
