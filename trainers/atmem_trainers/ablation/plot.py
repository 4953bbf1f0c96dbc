"""The ablation's figure: each model on the held-out instances, and memory use during RL."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from atmem_trainers.ablation.config import METHODS
from atmem_trainers.ablation.results import LABELS, ModelResult, ResultsByModel

_COLORS = dict(zip(LABELS, ("#bbbbbb", "#888888", "#e69f00", "#0072b2", "#56b4e9"), strict=True))
# Each iteration has a different task mix, which causes more variance than learning does.
_SMOOTHING_WINDOW = 10

MemoryCurves = Mapping[str, Sequence[Sequence[float]]]
"""For each method, seed and iteration, the fraction of episodes that used memory."""


def write_plot(results: ResultsByModel, curves: MemoryCurves, path: Path) -> None:
    """Write the three-panel figure to `path`."""
    figure = Figure((11, 3), layout="constrained")
    success_axes, memory_axes, training_axes = figure.subplots(1, 3)
    _draw_bars(success_axes, "Success, %", results, ModelResult.compute_success_rate)
    get_memory_use = partial(ModelResult.compute_memory_use_rate, needs_memory=False)
    _draw_bars(memory_axes, "Memory use on tasks that need none, %", results, get_memory_use)
    memory_axes.set_yticks([])
    _draw_curves(training_axes, curves)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.title.set_fontsize("medium")
    figure.savefig(path, dpi=130)


def _draw_bars(
    axes: Axes, title: str, results: ResultsByModel, get_metric: Callable[[ModelResult], float]
) -> None:
    """Draw a bar for each model's mean, and a dot for each seed."""
    for row, (name, runs) in enumerate(results.items()):
        values = list(map(get_metric, runs))
        axes.barh(LABELS[name], fmean(values), color=_COLORS[name])
        axes.plot(values, [row] * len(values), ".", color="black", markersize=4)
        axes.text(max(values) + 3, row, f"{fmean(values):.1f}", va="center")
    axes.set(title=title, xlim=(0, 115), xticks=range(0, 101, 25))
    axes.invert_yaxis()


def _draw_curves(axes: Axes, curves: MemoryCurves) -> None:
    for method, runs in curves.items():
        percentages = 100 * np.mean(runs, axis=0)
        iterations = range(1, len(percentages) + 1)
        moving_average = [
            percentages[:iteration][-_SMOOTHING_WINDOW:].mean() for iteration in iterations
        ]
        style = "--" if METHODS[method].paper else "-"
        axes.plot(iterations, moving_average, style, color=_COLORS[method], label=LABELS[method])
    axes.axhline(50, color="black", linestyle=":", linewidth=1, label="Tasks that need it")
    axes.set_xlabel(f"Iteration (mean of the last {_SMOOTHING_WINDOW})")
    axes.set(title="Memory use during RL, all tasks, %", ylim=(0, 100))
    axes.legend(frameon=False, fontsize="small", loc="lower left", ncols=2)
