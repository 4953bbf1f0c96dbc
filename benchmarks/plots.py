"""The plots on the performance page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.context import BACKENDS, Metrics

_FINISH_LABELS = {
    "saver": "saver.put",
    "DeltaChannel": "graph step, DeltaChannel",
    "store": "store.put",
    "ours": "atmem-sdk finish",
    "insert": "raw INSERT",
}


def _plot_latencies(figure: Figure, series_by_backend: Metrics) -> None:
    """Plot milliseconds against the item count, with one panel per backend."""
    panels: Any = figure.subplots(1, 2, sharey=True)
    for axes, backend in zip(panels, BACKENDS, strict=True):
        for label, seconds_by_size in series_by_backend[backend].items():
            item_counts = [int(size.replace(",", "")) for size in seconds_by_size]
            milliseconds = [1000 * seconds for seconds in seconds_by_size.values()]
            is_baseline = label == _FINISH_LABELS["insert"]
            style = {"color": "gray", "linestyle": ":"} if is_baseline else {}
            axes.loglog(item_counts, milliseconds, marker=".", label=label, **style)
        axes.set(title=backend, xlabel="items")
    panels[0].set_ylabel("ms, median")


def _plot_finish_latency(figure: Figure, metrics: Metrics) -> None:
    series = {
        backend: {
            label: {size: medians[name] for size, medians in metrics[backend].items()}
            for name, label in _FINISH_LABELS.items()
        }
        for backend in BACKENDS
    }
    _plot_latencies(figure, series)


def _plot_interface_latency(figure: Figure, metrics: Metrics) -> None:
    series = {
        backend: {name: operations["skip"] for name, operations in metrics[backend].items()}
        for backend in BACKENDS
    }
    _plot_latencies(figure, series)


def _plot_token_ratios(figure: Figure, metrics: Metrics) -> None:
    axes = figure.subplots()
    for name in ("snapshot, each step", "snapshot, on change", "todo list"):
        axes.loglog(metrics["items"], metrics["ways"][name]["ratios"], "o", alpha=0.7, label=name)
    axes.set(xlabel="items in the family's task", ylabel="output tokens, ratio to delta")


_PLOTTERS = {
    "mark": _plot_finish_latency,
    "matrix": _plot_interface_latency,
    "tokens": _plot_token_ratios,
}


def write_plots(metrics_by_benchmark: Mapping[str, Metrics], output_directory: Path) -> None:
    """Write a PNG file for each benchmark that has a plot."""
    output_directory.mkdir(exist_ok=True)
    for name, plot in _PLOTTERS.items():
        if name in metrics_by_benchmark:
            plot(figure := Figure((8.5, 3.2), layout="constrained"), metrics_by_benchmark[name])
            for axes in figure.axes:
                axes.grid(alpha=0.3)
                axes.spines[["top", "right"]].set_visible(False)
                axes.xaxis.set_major_formatter("{x:,g}")
                axes.yaxis.set_major_formatter("{x:,g}")
            figure.axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
            path = output_directory / f"performance-{name}.png"
            figure.savefig(path, dpi=110, metadata={"Software": None})
