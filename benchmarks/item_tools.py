"""Latency of a bound tool call and of an item in `run_items`, against a `start` and a `finish`."""

import asyncio
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from typing import Any

from atmem_sdk import AsyncTask, Memory, Task
from benchmarks.context import BenchmarkContext, Metrics, run_on_each_backend
from benchmarks.shipments import create_task, reopen_items
from benchmarks.timing import Timer, measure_medians, time_item_calls

ITEM_COUNTS = (100, 100_000)
CALL_COUNT = 3_000
BLOCK_SIZE = 10


def ship_item(id: str, duty: str) -> str:
    return "shipped"


async def ship_item_async(id: str, duty: str) -> str:
    return "shipped"


def _get_duties(task: Task[Any]) -> dict[str, str]:
    return {id: item.values["duty"] for id, item in task.state.items.items()}


def _time_plain_calls(task: Task[Any], ids: list[str]) -> Timer:
    return time_item_calls(task, ids, lambda id: (task.start(id), task.finish(id)))


def _time_bound_calls(task: Task[Any], ids: list[str]) -> Timer:
    tool, duties = task.bind_tool(ship_item, id_argument="id"), _get_duties(task)
    return time_item_calls(task, ids, lambda id: tool(id=id, duty=duties[id]))


def _time_coroutines(
    task: Task[Any], ids: list[str], call: Callable[[str], Awaitable[object]]
) -> Timer:
    async def time_call(id: str) -> float:
        start_time = time.perf_counter()
        await call(id)
        return time.perf_counter() - start_time

    with asyncio.Runner() as runner:
        while True:
            for id in ids:
                yield runner.run(time_call(id))
            reopen_items(task, ids)


def _time_async_plain_calls(task: Task[Any], ids: list[str]) -> Timer:
    async_task = AsyncTask(task)

    async def start_and_finish(id: str) -> None:
        await async_task.start(id)
        await async_task.finish(id)

    return _time_coroutines(task, ids, start_and_finish)


def _time_async_bound_calls(task: Task[Any], ids: list[str]) -> Timer:
    tool, duties = task.bind_tool(ship_item_async, id_argument="id"), _get_duties(task)
    return _time_coroutines(task, ids, lambda id: tool(id=id, duty=duties[id]))


def _time_runner(task: Task[Any], ids: list[str]) -> Timer:
    """Time from one handler's return to the next one's call. The run pauses between blocks."""
    blocks: queue.SimpleQueue[list[float]] = queue.SimpleQueue()
    resume_signal, stop_event = threading.Semaphore(0), threading.Event()
    durations: list[float] = []
    return_time: float | None = None

    def handle_item(item: object) -> str:
        nonlocal durations, return_time
        if return_time is not None:
            durations.append(time.perf_counter() - return_time)
        if len(durations) == BLOCK_SIZE:
            blocks.put(durations)
            durations = []
            resume_signal.acquire()
        return_time = time.perf_counter()
        return "shipped"

    def run_until_stopped() -> None:
        nonlocal return_time
        while task.run_items(handle_item, stop_event=stop_event, show_progress=False):
            reopen_items(task, ids)
            return_time = None

    thread = threading.Thread(target=run_until_stopped, daemon=True)
    thread.start()
    try:
        while True:
            yield from blocks.get(timeout=600)
            resume_signal.release()
    finally:
        stop_event.set()
        resume_signal.release()
        thread.join()


TIMER_FACTORIES = {
    "plain": _time_plain_calls,
    "bound": _time_bound_calls,
    "async plain": _time_async_plain_calls,
    "async bound": _time_async_bound_calls,
    "runner": _time_runner,
}


def _measure_case(context: BenchmarkContext, backend: str, item_count: int) -> Metrics:
    with context.create_database(backend) as url, Memory(url) as memory, ExitStack() as stack:
        tasks = {
            name: create_task(memory, context.scale_count(item_count), name)
            for name in TIMER_FACTORIES
        }
        timers = {
            name: stack.enter_context(closing(create_timer(*tasks[name])))
            for name, create_timer in TIMER_FACTORIES.items()
        }
        call_count = context.scale_count(CALL_COUNT, 30)
        metrics = measure_medians(timers, call_count // BLOCK_SIZE, BLOCK_SIZE)
        # A refused call writes nothing, which would understate the latency.
        assert all(task.state.version >= 2 * call_count for task, _ in tasks.values())
    return metrics


@run_on_each_backend
def measure_item_tools(context: BenchmarkContext, backend: str) -> Metrics:
    return {f"{count:,}": _measure_case(context, backend, count) for count in ITEM_COUNTS}
