"""Measurements that need a new process: startup time, and the memory usage of a task."""

import subprocess
import sys

import msgspec

from benchmarks import drivers
from benchmarks.context import BenchmarkContext, Metrics, run_on_each_backend
from benchmarks.servers import PROGRAMS_DIRECTORY
from benchmarks.shipments import generate_shipments
from benchmarks.timing import Timer, measure_medians, time_call


def _run_program(name: str, *arguments: object) -> bytes:
    command = [sys.executable, f"{PROGRAMS_DIRECTORY}/{name}.py", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def _time_program(context: BenchmarkContext, backend: str, name: str) -> Timer:
    while True:
        with context.create_database(backend) as url:
            seconds = time_call(_run_program, name, drivers.get_sqlite_path(url) or url)
        yield seconds


@run_on_each_backend
def measure_startup(context: BenchmarkContext, backend: str) -> Metrics:
    """Time a process from start to exit, on a database that has no tables yet."""
    timers = {
        "ours": _time_program(context, backend, "first_write"),
        "saver": _time_program(context, backend, "first_put"),
    }
    return measure_medians(timers, context.scale_count(9, 1))


@run_on_each_backend
def measure_memory_usage(context: BenchmarkContext, backend: str) -> Metrics:
    """Return the growth of the resident set in bytes, for each mode of `measure_memory.py`."""
    rows = generate_shipments(context.scale_count(100_000, 5000))
    rows_path = context.scratch_directory / "rows.jsonl"
    rows_path.write_bytes(msgspec.json.Encoder().encode_lines(rows))
    with context.create_database(backend) as url:
        return {
            mode: msgspec.json.decode(_run_program("measure_memory", mode, rows_path, url))
            for mode in ("dicts", "added", "opened")
        }
