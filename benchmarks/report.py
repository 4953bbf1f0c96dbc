"""Renders the performance page from the stored results and the templates in `page/`."""

import statistics
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import jinja2

from benchmarks.context import BACKENDS, Metrics
from benchmarks.plots import write_plots
from benchmarks.results import BenchmarkResult
from benchmarks.targets import evaluate_targets, format_number, format_numbers

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def _format_by_backend(
    metrics: Metrics, *key_path: str, scale: float = 1, digits: int = 3, relative_to: str = ""
) -> str:
    """Format the value at `key_path` for each backend, minus the sibling key `relative_to`."""
    parents: list[Any] = [reduce(getitem, key_path[:-1], metrics[name]) for name in BACKENDS]
    values = (
        parent[key_path[-1]] - (parent[relative_to] if relative_to else 0) for parent in parents
    )
    return format_numbers((value * scale for value in values), digits)


def _get_metrics(results: Mapping[str, BenchmarkResult]) -> dict[str, Metrics]:
    return {name: result.metrics for name, result in results.items()}


def render_page(results: Mapping[str, BenchmarkResult]) -> str:
    """Return the page. In a template, each benchmark's metrics are a variable of its name."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "page"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "by_backend": _format_by_backend,
        "number": format_number,
        "milliseconds": lambda seconds, digits=3: format_number(seconds * 1000, digits),
        "integer": lambda value: f"{round(value):,}",
        "percent": lambda fraction: f"{fraction:.0%}",
        "median": statistics.median,
    }
    metrics = _get_metrics(results)
    return templates.get_template("index.md").render(
        metrics, results=results, targets=evaluate_targets(metrics), backends=BACKENDS
    )


def write_page(results: Mapping[str, BenchmarkResult], output_directory: Path) -> Path:
    """Write `performance.md` and its plots to `output_directory`, and return the page's path."""
    write_plots(_get_metrics(results), output_directory / "assets")
    page_path = output_directory / "performance.md"
    page_path.write_text(render_page(results), "utf-8")
    return page_path
