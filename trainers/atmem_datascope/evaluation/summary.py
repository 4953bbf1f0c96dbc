"""Aggregation of episode results into means per condition and paired differences."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct

from atmem_datascope.evaluation import intervals
from atmem_datascope.evaluation.intervals import ConfidenceInterval
from atmem_datascope.evaluation.results import FORMAT_VERSION, EpisodeMetrics, EpisodeResult

METRIC_LABELS = {"sr": "SR", "s_prog": "S_prog", "s_scope": "S_scope"}


class GroupSummary(Struct, frozen=True):
    """Aggregate metrics of a group of episodes. Endpoint failures are excluded from the means.

    Attributes:
        episodes: The number of finished episodes.
        endpoint_failures: The number of episodes in which the endpoint failed.
        means: The mean of each `EpisodeMetrics` field, or None if no episode has a value for it.
        intervals: The confidence interval of each applicable metric in `METRIC_LABELS`.
        endings: The number of finished episodes with each ending.
        tokens_estimated: Whether any token count is an estimate.
        levels: The same summary for each level.
    """

    episodes: int
    endpoint_failures: int
    means: dict[str, float | None]
    intervals: dict[str, ConfidenceInterval]
    endings: dict[str, int]
    tokens_estimated: bool
    levels: dict[str, "GroupSummary"]


class PairedDifference(Struct, frozen=True):
    """`condition` minus `baseline`, over the task and seed pairs that both finished."""

    condition: str
    baseline: str
    pairs: int
    intervals: dict[str, ConfidenceInterval]


class EvaluationSummary(Struct, frozen=True):
    """The result of an evaluation.

    Attributes:
        conditions: The summary of each condition, by name.
        differences: The first condition minus each of the others.
        results: The result of every trial.
    """

    conditions: dict[str, GroupSummary]
    differences: list[PairedDifference]
    results: list[EpisodeResult]

    def as_json(self) -> dict[str, Any]:
        """Return the content of `summary.json`, with the first condition also at the top level."""
        conditions = {name: _flatten_group(group) for name, group in self.conditions.items()}
        first_name = next(iter(conditions))
        comparison = {
            "conditions": conditions,
            "differences": msgspec.to_builtins(self.differences),
        }
        return (
            {"format": FORMAT_VERSION, "condition": first_name}
            | conditions[first_name]
            | comparison
        )


def summarize_results(results: list[EpisodeResult]) -> EvaluationSummary:
    """Group `results` by condition, and compare the first condition with each of the others."""
    results_by_condition: dict[str, list[EpisodeResult]] = {}
    for result in results:
        results_by_condition.setdefault(result.condition, []).append(result)
    first_results, *remaining_results = results_by_condition.values()
    groups = {
        name: _summarize_group(group_results, by_level=True)
        for name, group_results in results_by_condition.items()
    }
    return EvaluationSummary(
        groups,
        [_compute_difference(first_results, other_results) for other_results in remaining_results],
        results,
    )


def _summarize_group(results: Sequence[EpisodeResult], *, by_level: bool = False) -> GroupSummary:
    finished = [result.metrics for result in results if result.metrics]
    columns = {
        name: [value for metrics in finished if (value := getattr(metrics, name)) is not None]
        for name in EpisodeMetrics.__struct_fields__
    }
    levels = sorted({result.level for result in results if result.level and by_level})
    return GroupSummary(
        episodes=len(finished),
        endpoint_failures=len(results) - len(finished),
        means={name: fmean(values) if values else None for name, values in columns.items()},
        intervals={
            name: intervals.compute_mean_interval(columns[name])
            for name in METRIC_LABELS
            if columns[name]
        },
        endings=dict(Counter(result.ending for result in results if result.metrics)),
        tokens_estimated=any(result.tokens_estimated for result in results),
        levels={
            level: _summarize_group([result for result in results if result.level == level])
            for level in levels
        },
    )


def _compute_difference(
    results: Sequence[EpisodeResult], baseline_results: Sequence[EpisodeResult]
) -> PairedDifference:
    baseline_by_task = {(result.task, result.seed): result.metrics for result in baseline_results}
    pairs = [
        (result.metrics, baseline_metrics)
        for result in results
        if result.metrics and (baseline_metrics := baseline_by_task.get((result.task, result.seed)))
    ]
    metric_intervals = {}
    for name in METRIC_LABELS:
        scores = [
            (getattr(metrics, name), getattr(baseline_metrics, name))
            for metrics, baseline_metrics in pairs
        ]
        if scores := [pair for pair in scores if None not in pair]:
            metric_intervals[name] = intervals.compute_difference_interval(scores)
    return PairedDifference(
        results[0].condition, baseline_results[0].condition, len(pairs), metric_intervals
    )


def _flatten_group(group: GroupSummary) -> dict[str, Any]:
    data = msgspec.to_builtins(group)
    levels = {level: _flatten_group(level_group) for level, level_group in group.levels.items()}
    return dict(data.pop("means") | data | {"levels": levels})
