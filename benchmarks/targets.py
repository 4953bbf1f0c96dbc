"""The project's performance targets, each evaluated from a benchmark's stored metrics."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from benchmarks.context import BACKENDS, Metrics

# The fake model streams for 200 ms, so a buffered reply cannot arrive within this time.
_MAX_FIRST_TOKEN_DELAY_SECONDS = 0.05
_UNBUFFERED_STREAM_CASES = ("answer", "thinking")


class TargetResult(NamedTuple):
    workload: str
    goal: str
    measured: str
    is_met: bool


def format_number(value: float, digits: int = 3) -> str:
    """Round `value` to `digits` significant digits, and format it with thousands separators."""
    decimal_places = digits - 1 - math.floor(math.log10(abs(value) or 1))
    return f"{round(value, decimal_places):,.{max(decimal_places, 0)}f}"


def format_numbers(values: Iterable[float], digits: int = 3) -> str:
    """Format one value per backend, separated by slashes."""
    return " / ".join(format_number(value, digits) for value in values)


def _check_max_ratio(
    workload: str, baseline: str, max_ratio: float, ratios: list[float]
) -> TargetResult:
    goal = f"No more than {baseline}" if max_ratio == 1 else f"At most {max_ratio} times {baseline}"
    return TargetResult(workload, goal, format_numbers(ratios), max(ratios) <= max_ratio)


def _check_max_ratio_at_all_sizes(
    workload: str, baseline: str, max_ratio: float, ratios_by_backend: list[list[float]]
) -> TargetResult:
    """Check the largest ratio, and report the range of ratios for each backend."""
    ranges = (
        f"{format_number(min(ratios))} to {format_number(max(ratios))}"
        for ratios in ratios_by_backend
    )
    target = _check_max_ratio(workload, baseline, max_ratio, list(map(max, ratios_by_backend)))
    return target._replace(measured=" / ".join(ranges))


def _check_min_speedup(
    workload: str, baseline: str, min_speedup: float, speedups: list[float]
) -> TargetResult:
    comparison = f"{min_speedup} times as fast as" if min_speedup > 1 else "As fast as"
    goal = f"{comparison} {baseline}"
    return TargetResult(workload, goal, format_numbers(speedups), min(speedups) >= min_speedup)


def _map_backends(metrics: Metrics, compute_value: Callable[[Metrics], float]) -> list[float]:
    return [compute_value(metrics[backend]) for backend in BACKENDS]


def _compute_speedup(costs: Mapping[str, float], *baselines: str) -> float:
    """Divide the lowest cost among `baselines` (by default, all others) by `costs["ours"]`."""
    return min(costs[name] for name in baselines or set(costs) - {"ours"}) / costs["ours"]


def _evaluate_writes(metrics: Metrics) -> Iterator[TargetResult]:
    for method in ("finish", "claim"):
        ratios = [
            [case[method]["median"] / case["insert"]["median"] for case in cases.values()]
            for cases in (metrics[backend] for backend in BACKENDS)
        ]
        workload = f"`{method}` at 10 to 100,000 items"
        yield _check_max_ratio_at_all_sizes(workload, "a raw `INSERT`", 1.3, ratios)


def _evaluate_item_tools(metrics: Metrics) -> Iterator[TargetResult]:
    for workload, bound_key, baseline_key in (
        ("A bound tool call", "bound", "plain"),
        ("An async bound tool call", "async bound", "async plain"),
    ):
        ratios = [
            [case[bound_key] / case[baseline_key] for case in metrics[backend].values()]
            for backend in BACKENDS
        ]
        yield _check_max_ratio_at_all_sizes(workload, "a `start` and a `finish`", 1.2, ratios)


def _evaluate_finish(metrics: Metrics) -> Iterator[TargetResult]:
    for size, min_speedup in (("1,000", 2), ("10,000", 20)):
        speedups = [_compute_speedup(metrics[backend][size], "saver") for backend in BACKENDS]
        workload = f"`finish` at {size} items"
        yield _check_min_speedup(workload, "LangGraph's `saver.put`", min_speedup, speedups)


def _evaluate_load(metrics: Metrics) -> Iterator[TargetResult]:
    speedups = [
        _compute_speedup({name: summary["median"] for name, summary in metrics[backend].items()})
        for backend in BACKENDS
    ]
    yield _check_min_speedup("Loading 10,000 items", "LangGraph's fastest load", 2, speedups)


def _evaluate_add(metrics: Metrics) -> Iterator[TargetResult]:
    speedups = _map_backends(metrics, _compute_speedup)
    yield _check_min_speedup("Adding 100,000 items", "LangGraph's `store.batch`", 2, speedups)


def _evaluate_disk_usage(metrics: Metrics) -> Iterator[TargetResult]:
    ratios = _map_backends(metrics, lambda sizes: _compute_speedup(sizes, "DeltaChannel"))
    sqlite_ratio, postgres_ratio = ratios
    yield TargetResult(
        "Disk usage per update at 10,000 items",
        "10 / 5 times less than LangGraph's `DeltaChannel`",
        format_numbers(ratios),
        sqlite_ratio >= 10 and postgres_ratio >= 5,
    )


def _evaluate_views(metrics: Metrics) -> Iterator[TargetResult]:
    for method in ("view", "observe"):
        ratios = [
            metrics[backend][f"{method} 100,000"] / metrics[backend][f"{method} 100"]
            for backend in BACKENDS
        ]
        yield _check_max_ratio(f"`{method}` at 100,000 items", "its time at 100", 2, ratios)


def _evaluate_agent_steps(metrics: Metrics) -> Iterator[TargetResult]:
    for key, description in (("marks", "only finishes an item"), ("marks and acts", "also acts")):
        for size, min_speedup in (("100", 2), ("1,000", 10)):
            speedups = [
                _compute_speedup(metrics[backend][size]["10"][key], "todo") for backend in BACKENDS
            ]
            workload = f"A LangGraph step that {description}, at {size} items"
            yield _check_min_speedup(workload, "`TodoListMiddleware`", min_speedup, speedups)


def _evaluate_litellm(metrics: Metrics) -> Iterator[TargetResult]:
    def compute_overhead_ratio(medians: Metrics) -> float:
        overheads = {name: medians[name] - medians["direct"] for name in set(medians) - {"direct"}}
        return 1 / _compute_speedup(overheads)

    ratios = _map_backends(metrics, compute_overhead_ratio)
    yield _check_max_ratio("Proxy overhead with a 1 MB screenshot", "LiteLLM's", 0.5, ratios)


def _evaluate_first_token(metrics: Metrics) -> Iterator[TargetResult]:
    def compute_max_delay(cases: Metrics) -> float:
        return max(
            float(cases[name][client] - cases[name]["direct"])
            for name in _UNBUFFERED_STREAM_CASES
            for client in ("wrapper", "proxy")
        )

    delays = _map_backends(metrics, compute_max_delay)
    yield TargetResult(
        "First token of an answer or of thinking, through the wrapper or the proxy",
        f"Not buffered (a delay under {_MAX_FIRST_TOKEN_DELAY_SECONDS * 1000:.0f} ms)",
        f"{format_numbers((delay * 1000 for delay in delays), 2)} ms",
        max(delays) < _MAX_FIRST_TOKEN_DELAY_SECONDS,
    )


def _evaluate_startup(metrics: Metrics) -> Iterator[TargetResult]:
    speedups = _map_backends(metrics, _compute_speedup)
    yield _check_min_speedup("Startup and a first write", "LangGraph's saver", 1, speedups)


def _evaluate_memory_usage(metrics: Metrics) -> Iterator[TargetResult]:
    ratios = _map_backends(
        metrics,
        lambda modes: max(modes["added"]["held"], modes["opened"]["held"]) / modes["dicts"]["held"],
    )
    yield _check_max_ratio("Resident memory for 100,000 items", "plain dicts", 3, ratios)


def _evaluate_soak_test(metrics: Metrics) -> Iterator[TargetResult]:
    resident_sizes = metrics["resident"][1:]  # The second sample ends the first minute.
    growth = max(resident_sizes) / resident_sizes[0] - 1
    has_all_writes = not metrics["errors"] and metrics["logged"] == metrics["writes"]["count"]
    yield TargetResult(
        "The HTTP service under sustained load",
        "No errors or lost writes, and at most 5% memory growth after the first minute",
        f"{metrics['errors']} errors, memory {growth:+.1%}",
        has_all_writes and growth <= 0.05,
    )


def _evaluate_training(
    workload: str, baseline: str, run: Metrics, baseline_runs: list[Metrics]
) -> Iterator[TargetResult]:
    speedup = min(other["seconds"] for other in baseline_runs) / run["seconds"]
    memory_ratio = run["peak_bytes"] / min(other["peak_bytes"] for other in baseline_runs)
    yield _check_min_speedup(f"{workload} on a CPU", baseline, 3, [speedup])
    yield _check_max_ratio(f"{workload}'s peak memory", baseline, 1, [memory_ratio])


def _evaluate_sft(metrics: Metrics) -> Iterator[TargetResult]:
    baseline_runs = list(metrics["peers"].values())
    return _evaluate_training("An SFT epoch", "TRL's `SFTTrainer`", metrics["ours"], baseline_runs)


def _evaluate_str_grpo(metrics: Metrics) -> Iterator[TargetResult]:
    workload, baseline = "An STR-GRPO iteration", "padded `generate` with flat rows"
    return _evaluate_training(workload, baseline, metrics["ours"], [metrics["peer"]])


_EVALUATORS: dict[str, Callable[[Metrics], Iterator[TargetResult]]] = {
    "write": _evaluate_writes,
    "mark": _evaluate_finish,
    "item_tools": _evaluate_item_tools,
    "load": _evaluate_load,
    "add": _evaluate_add,
    "disk": _evaluate_disk_usage,
    "view": _evaluate_views,
    "memory": _evaluate_memory_usage,
    "start": _evaluate_startup,
    "agent": _evaluate_agent_steps,
    "relay": _evaluate_first_token,
    "litellm": _evaluate_litellm,
    "soak": _evaluate_soak_test,
    "sft": _evaluate_sft,
    "str_grpo": _evaluate_str_grpo,
}


def evaluate_targets(metrics_by_benchmark: Mapping[str, Metrics]) -> dict[str, list[TargetResult]]:
    """Return the target results of each benchmark that has metrics, in the page's order."""
    return {
        name: list(evaluate(metrics_by_benchmark[name]))
        for name, evaluate in _EVALUATORS.items()
        if name in metrics_by_benchmark
    }
