"""The stored evaluation result of each model, and the Markdown tables of those results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import fmean

from msgspec import Struct

FORMAT_VERSION = 1
LABELS = {
    "base": "Base",
    "sft": "SFT",
    "grpo": "+ GRPO",
    "str-grpo": "+ STR-GRPO",
    "str-grpo-paper": "+ STR-GRPO, paper",
}


class ScoredEpisode(Struct, frozen=True):
    """One episode. `used_memory` is true if the memory was not empty after any step."""

    task: str
    seed: int
    needs_memory: bool
    memory_on: bool
    success: bool
    used_memory: bool


class ModelResult(Struct, frozen=True):
    """One model's episodes, and the time to train and score it since the last resume."""

    format: int
    cpu_seconds: float
    wall_seconds: float
    episodes: list[ScoredEpisode]

    def compute_success_rate(
        self, *, needs_memory: bool | None = None, memory_on: bool = True
    ) -> float:
        """Return the percentage of successful episodes among those that match the filters."""
        return 100 * fmean(
            episode.success for episode in self._filter_episodes(needs_memory, memory_on)
        )

    def compute_memory_use_rate(self, *, needs_memory: bool) -> float:
        """Return the percentage of the episodes with memory on that used it."""
        return 100 * fmean(
            episode.used_memory for episode in self._filter_episodes(needs_memory, True)
        )

    def _filter_episodes(self, needs_memory: bool | None, memory_on: bool) -> list[ScoredEpisode]:
        return [
            episode
            for episode in self.episodes
            if episode.memory_on == memory_on and needs_memory in (None, episode.needs_memory)
        ]


ResultsByModel = Mapping[str, Sequence[ModelResult]]
"""For each key of LABELS, one result per seed."""

_COLUMNS: dict[str, Callable[[ModelResult], float]] = {
    "Success": ModelResult.compute_success_rate,
    "Memory use, not needed": partial(ModelResult.compute_memory_use_rate, needs_memory=False),
    "Memory use, needed": partial(ModelResult.compute_memory_use_rate, needs_memory=True),
    "Success with memory off, not needed": partial(
        ModelResult.compute_success_rate, needs_memory=False, memory_on=False
    ),
    "Success with memory off, needed": partial(
        ModelResult.compute_success_rate, needs_memory=True, memory_on=False
    ),
}


def format_tables(results: ResultsByModel) -> str:
    """Return Markdown tables of percentages and seconds, as means and ranges over the seeds."""
    time_columns: dict[str, Callable[[ModelResult], float]] = {
        "CPU seconds": lambda result: result.cpu_seconds,
        "Wall seconds": lambda result: result.wall_seconds,
    }
    rate_table = _format_table(results, _COLUMNS, digits=1)
    return f"{rate_table}\n{_format_table(results, time_columns, digits=0)}"


def _format_table(
    results: ResultsByModel, columns: Mapping[str, Callable[[ModelResult], float]], digits: int
) -> str:
    lines = [_format_row(["Model", *columns]), _format_row(["---", *["--:"] * len(columns)])]
    for name, runs in results.items():
        cells = (
            _format_mean_and_range(list(map(get_metric, runs)), digits)
            for get_metric in columns.values()
        )
        lines.append(_format_row([LABELS[name], *cells]))
    return "".join(lines)


def _format_mean_and_range(values: Sequence[float], digits: int) -> str:
    mean, low, high = (f"{aggregate(values):.{digits}f}" for aggregate in (fmean, min, max))
    return mean if low == high else f"{mean} ({low} to {high})"


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |\n"
