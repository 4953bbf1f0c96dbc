"""The self-contained HTML report with an evaluation's tables, plots and replays."""

import base64
from typing import Any

import jinja2
import msgspec

from atmem_datascope.evaluation.results import EpisodeResult, ResultStore
from atmem_datascope.evaluation.summary import METRIC_LABELS, EvaluationSummary
from atmem_datascope.phone.web.assets import (
    build_content_security_policy,
    build_phone_script,
    build_phone_style,
    read_asset,
)

MAX_REPLAY_BYTES = 32 * 2**20
"""The size limit of the compressed replays in a report. Failed episodes have priority."""

_COLORS = ("#2a62d9", "#7fa6f0", "#d9730d", "#efb36d", "#1b8a6b", "#7b8190", "#8e4ec6")


def render_report(name: str, summary: EvaluationSummary, store: ResultStore) -> str:
    """Return the report's HTML, titled `name`, with the replays that `store` contains."""
    groups, results = summary.conditions, summary.results
    script = build_phone_script() + read_asset(__name__, "replay.js")
    replays = _select_replays(results, store)
    results_by_task: dict[str, dict[str, list[EpisodeResult]]] = {}
    for result in results:
        results_by_task.setdefault(result.task, {}).setdefault(result.condition, []).append(result)
    jinja_environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return jinja_environment.get_template("report.html").render(
        name=name,
        groups=groups,
        differences=summary.differences,
        baselines={difference.baseline: difference for difference in summary.differences},
        metrics={
            key: label
            for key, label in METRIC_LABELS.items()
            if any(key in group.intervals for group in groups.values())
        },
        colors={condition: _COLORS[index % len(_COLORS)] for index, condition in enumerate(groups)},
        levels=sorted({result.level for result in results if result.level}),
        seeds=sorted({result.seed for result in results}),
        results_by_task=results_by_task,
        endpoint_failures=[result for result in results if result.failure],
        omitted_replay_count=len(results) - len(replays),
        episodes={
            result.key: _serialize_episode(result, replays.get(result.key)) for result in results
        },
        style=build_phone_style() + read_asset(__name__, "report.css"),
        script=script,
        content_security_policy=build_content_security_policy(script),
    )


def _serialize_episode(result: EpisodeResult, replay: bytes | None) -> dict[str, Any]:
    return dict(msgspec.to_builtins(result), replay=replay and base64.b64encode(replay).decode())


def _select_replays(results: list[EpisodeResult], store: ResultStore) -> dict[str, bytes]:
    replays, remaining_bytes = {}, MAX_REPLAY_BYTES
    for result in sorted(results, key=lambda result: result.metrics.sr if result.metrics else 0):
        compressed = store.read_compressed_replay(result)
        if compressed and len(compressed) <= remaining_bytes:
            replays[result.key], remaining_bytes = compressed, remaining_bytes - len(compressed)
    return replays
