"""Runs long jobs round-robin, each in its own single-threaded process. Linux only."""

import multiprocessing
import os
import pkgutil
import re
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.context import Metrics

_SLICE_SECONDS = 0.25


class SlicedJob(NamedTuple):
    """A function call to run in its own process.

    Attributes:
        function_path: `module:function`. The function returns `Metrics`.
        arguments: Its positional arguments.
        slices_per_round: More than 1 for a slower job, so that all jobs end at about the same time.
    """

    function_path: str
    arguments: tuple[Any, ...]
    slices_per_round: int = 1


class ResourceMeter:
    """Measures the CPU time since its creation, and the initial and peak resident set size."""

    def __init__(self) -> None:
        self._initial_bytes = _read_memory_bytes("VmRSS")
        self._start_time = time.process_time()

    def read_usage(self) -> Metrics:
        return {
            "seconds": time.process_time() - self._start_time,
            "bytes_before": self._initial_bytes,
            "peak_bytes": _read_memory_bytes("VmHWM"),
        }


def run_round_robin(jobs: Mapping[str, SlicedJob]) -> dict[str, Metrics]:
    """Run `jobs` with all but one suspended at any time, so that noise affects them equally."""
    mp_context = multiprocessing.get_context("forkserver")
    mp_context.set_forkserver_preload(["peft", __name__])
    with ExitStack() as stack:
        processes, futures = {}, {}
        for name, job in jobs.items():
            pool = stack.enter_context(ProcessPoolExecutor(1, mp_context))
            processes[name] = process = psutil.Process(pool.submit(os.getpid).result())
            process.suspend()
            stack.callback(process.resume)
            futures[name] = pool.submit(_run_job, job)
        while not all(future.done() for future in futures.values()):
            for name, process in processes.items():
                process.resume()
                wait([futures[name]], jobs[name].slices_per_round * _SLICE_SECONDS)
                process.suspend()
        return {name: future.result() for name, future in futures.items()}


def _run_job(job: SlicedJob) -> Metrics:
    torch.set_num_threads(1)
    metrics: Metrics = pkgutil.resolve_name(job.function_path)(*job.arguments)
    return metrics


def _read_memory_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
