"""Interleaved timing, which keeps the ratio of two implementations stable on a noisy machine."""

import random
import statistics
import time
from collections.abc import Callable, Generator, Mapping
from itertools import accumulate, islice
from typing import Any, TypeAlias

from atmem_sdk import Task
from benchmarks.shipments import reopen_items

Timer: TypeAlias = Generator[float, None, None]
"""Each `next` runs an operation once and returns its duration in seconds, excluding setup."""
DurationSummary: TypeAlias = dict[str, float]

_MAX_WARMUP_SECONDS = 0.5


def time_call(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    """Call `function` and return the duration in seconds."""
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def time_repeated_calls(function: Callable[[], object]) -> Timer:
    while True:
        yield time_call(function)


def time_item_calls(task: Task[Any], ids: list[str], function: Callable[[str], object]) -> Timer:
    """Time `function(id)` for each of `ids`, and reopen all the items after each pass."""
    while True:
        for id in ids:
            yield time_call(function, id)
        reopen_items(task, ids)


def run_warmup(timer: Timer, max_call_count: int) -> None:
    """Discard the first calls, because syncs are slower while SQLite's WAL file is growing."""
    for elapsed_seconds in accumulate(islice(timer, max_call_count)):
        if elapsed_seconds > _MAX_WARMUP_SECONDS:
            return


def measure_interleaved(
    timers: Mapping[str, Timer], round_count: int, block_size: int = 1
) -> dict[str, DurationSummary]:
    """Sample each timer `block_size` times per round, in a new random order in each round."""
    durations: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(round_count):
        for name in random.sample(list(timers), len(timers)):
            durations[name] += [next(timers[name]) for _ in range(block_size)]
    return {name: summarize_durations(samples) for name, samples in durations.items()}


def measure_medians(
    timers: Mapping[str, Timer], round_count: int, block_size: int = 1
) -> dict[str, float]:
    """Return only the medians of `measure_interleaved`."""
    summaries = measure_interleaved(timers, round_count, block_size)
    return {name: summary["median"] for name, summary in summaries.items()}


def summarize_durations(durations: list[float]) -> DurationSummary:
    """Return the median, mean and p99, rounded to four significant digits."""
    summary = {
        "median": statistics.median(durations),
        "mean": statistics.fmean(durations),
        "p99": sorted(durations)[len(durations) * 99 // 100],
    }
    return {name: float(f"{value:.4g}") for name, value in summary.items()}
