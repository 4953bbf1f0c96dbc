"""Disk use is proportional to the changes, and memory use is bounded for any number of tasks."""

import gc
import tracemalloc

import pytest
from benchmarks import drivers

from atmem_sdk import Memory
from atmem_sdk.store import cache


@pytest.mark.parametrize("item_count", [300, 10_000])
def test_a_step_takes_under_a_kilobyte_of_disk(db, item_count):
    with Memory(db, sync=False) as memory:
        task = memory.task("t")
        task.add_many([{"n": n, "text": str(n**9)} for n in range(item_count)], id_field="n")
        before = drivers.get_database_size(db)
        for step in range(1_500):
            task.amend(str(step % item_count), {"text": str(step)})
        assert drivers.get_database_size(db) - before < 1_500 * 1_000


@pytest.mark.parametrize(("task_count", "item_count"), [(600, 1), (40, 500)])
def test_memory_stops_growing_with_the_tasks_touched(tmp_path, monkeypatch, task_count, item_count):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2**20)
    traced_bytes = []
    with Memory(tmp_path / "tasks.db", sync=False) as memory:
        tracemalloc.start()
        for iteration in range(3):
            for number in range(task_count):
                task = memory.in_namespace(str(number)).task(str(iteration))
                task.add_many(
                    [{"n": n, "text": "x" * 200} for n in range(item_count)], id_field="n"
                )
            gc.collect()
            traced_bytes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert traced_bytes[2] - traced_bytes[1] < 50_000
    assert traced_bytes[2] < 3 * cache.MAX_CACHE_BYTES
