"""Stored results: one JSON file per benchmark, with its command, hardware and package versions."""

import datetime
import os
import platform
import re
import sqlite3
import sys
from importlib.metadata import distributions
from pathlib import Path

import msgspec

from benchmarks.context import Metrics

RESULTS_DIRECTORY = Path(__file__).parent / "results"
FORMAT_VERSION = 1
_RECORDED_PACKAGES = re.compile(
    r"atmem-sdk|sqlalchemy|psycopg|langchain|langgraph.*|openai|mcp|fastapi|uvicorn|httpx"
    r"|pillow|playwright|torch|transformers|peft|trl|vllm|liger.kernel|bitsandbytes"
)


class BenchmarkResult(msgspec.Struct):
    format_version: int = msgspec.field(name="format")
    command: str
    date: str
    hardware: str
    versions: dict[str, str]
    metrics: Metrics = msgspec.field(name="figures")


def save_result(name: str, metrics: Metrics, command: str, directory: Path) -> None:
    """Write `metrics` to `directory/{name}.json`, with today's date and this machine's details."""
    today = datetime.date.today().isoformat()
    result = BenchmarkResult(
        FORMAT_VERSION, command, today, _describe_hardware(), _get_versions(), metrics
    )
    directory.mkdir(parents=True, exist_ok=True)
    content = msgspec.json.format(msgspec.json.encode(result)) + b"\n"
    (directory / f"{name}.json").write_bytes(content)


def load_results(directory: Path = RESULTS_DIRECTORY) -> dict[str, BenchmarkResult]:
    """Return the results in `directory`, by benchmark name.

    Raises:
        ValueError: A file has a newer format than `FORMAT_VERSION`.
    """
    results = {}
    for path in sorted(directory.glob("*.json")):
        stored = msgspec.json.decode(path.read_bytes())
        if stored["format"] > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format {stored['format']}; the maximum is {FORMAT_VERSION}."
            )
        results[path.stem] = msgspec.convert(stored, BenchmarkResult)
    return results


def _describe_hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu_model = match[1] if match else platform.machine()
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    host = f"{os.cpu_count()} cores of {cpu_model}, {memory_gib:.0f} GiB"
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return f"{torch.cuda.get_device_name()}, {host}"
    return host


def _get_versions() -> dict[str, str]:
    installed = {package.name.lower(): package.version for package in distributions()}
    names = sorted(filter(_RECORDED_PACKAGES.fullmatch, installed))
    runtimes = {"Python": platform.python_version(), "SQLite": sqlite3.sqlite_version}
    return runtimes | {name: installed[name] for name in names}
