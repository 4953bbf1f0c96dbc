"""Merges run results into `invoices.json`, and formats them as a Markdown table."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from statistics import mean

import msgspec

from benchmarks import results
from benchmarks.invoices.runner import RunResult

_RESULT_NAME = "invoices"
_COMMAND = "python -m benchmarks.invoices"
_COLUMNS = (
    *("Condition", "Rows", "Runs", "Kills", "Paid exactly once", "Paid twice", "Missed"),
    *("Wrong amount", "Not on the list", "Model calls", "Input tokens", "Output tokens", "Seconds"),
)


def load_runs(output_directory: Path) -> list[RunResult]:
    """Return the runs stored in `output_directory`."""
    stored = results.load_results(output_directory).get(_RESULT_NAME)
    return msgspec.convert(stored.metrics["runs"], list[RunResult]) if stored else []


def save_run(run: RunResult, output_directory: Path) -> None:
    """Store `run`, replacing a stored run that has the same config."""
    runs = {stored.config: stored for stored in [*load_runs(output_directory), run]}
    metrics = {"runs": msgspec.to_builtins([runs[config] for config in sorted(runs)])}
    results.save_result(_RESULT_NAME, metrics, _COMMAND, output_directory)


def format_table(runs: Iterable[RunResult]) -> str:
    """Return a table of one model's `runs`, with a row for each condition, size and crash count.

    Kills and invoice counts are sums over the seeds. Calls, tokens and seconds are means per run.
    """
    groups = groupby(
        sorted(runs, key=lambda run: run.config),
        key=lambda run: (run.config.condition, run.config.row_count, run.config.crash_count),
    )
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *(_format_row(list(group)) for _, group in groups)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _format_row(runs: Sequence[RunResult]) -> list[str]:
    config = runs[0].config
    scores = [msgspec.structs.astuple(run.score) for run in runs]
    costs = [(*msgspec.structs.astuple(run.usage), run.seconds) for run in runs]
    paid_once, *error_counts = map(sum, zip(*scores, strict=True))
    return [
        config.condition,
        *map(str, (config.row_count, len(runs), sum(run.kill_count for run in runs))),
        f"{paid_once} of {config.row_count * len(runs)}",
        *map(str, error_counts),
        *(f"{mean(column):,.0f}" for column in zip(*costs, strict=True)),
    ]
