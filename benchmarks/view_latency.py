"""Latency of `view` and `observe` on a small task and on a large one."""

from typing import Any

from atmem_sdk import Memory, Task
from benchmarks.context import BenchmarkContext, Metrics, run_on_each_backend
from benchmarks.shipments import create_task
from benchmarks.timing import Timer, measure_medians, time_item_calls, time_repeated_calls


def _create_timers(task: Task[Any], ids: list[str]) -> dict[str, Timer]:
    def observe_finish(id: str) -> None:
        result = task.observe(f'<task_memory>{{"finish": ["{id}"]}}</task_memory> Next.')
        assert result.update

    # With at most a tenth of its items finished, the small task's view is as long as the other's.
    finished_ids = ids[: len(ids) // 10]
    return {
        "view": time_repeated_calls(task.view),
        "observe": time_item_calls(task, finished_ids, observe_finish),
    }


@run_on_each_backend
def measure_views(context: BenchmarkContext, backend: str) -> Metrics:
    with context.create_database(backend) as url, Memory(url) as memory:
        timers = {}
        for item_count in (100, 100_000):
            task, ids = create_task(memory, context.scale_count(item_count), f"{item_count}")
            for method, timer in _create_timers(task, ids).items():
                timers[f"{method} {item_count:,}"] = timer
        return measure_medians(timers, context.scale_count(2000))
