"""`atmem-sdk eval`: score a model or a scripted policy under one or more conditions."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from rich.progress import Progress

from atmem_datascope.dependencies import require_datascope_extra
from atmem_datascope.evaluation import plan
from atmem_datascope.evaluation.intervals import ConfidenceInterval
from atmem_datascope.evaluation.results import EpisodeResult
from atmem_datascope.evaluation.runner import REPORT_FILENAME, evaluate
from atmem_datascope.evaluation.summary import METRIC_LABELS, EvaluationSummary
from atmem_datascope.evaluation.terminal import (
    Level,
    LevelsOption,
    WorkersOption,
    create_progress_bar,
)
from atmem_sdk import AtmemError
from atmem_sdk.agent import PAPER, EpisodeSettings, ModelPolicy, ObservationConfig
from atmem_sdk.agent.policy import PolicyFactory, load_policy_factory
from atmem_sdk.cli import options
from atmem_sdk.cli.agent_options import EpisodeOptions, ModelOptions
from atmem_sdk.cli.output import format_line, print_json, print_table

app = typer.Typer(add_completion=False)

_DEFAULT_OUTPUT_ROOT, _FINISHED_MARKER = Path("atmem-eval"), ".finished"


def _create_task_option(help: str, **kwargs: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Tasks", **kwargs)


def _create_baseline_option(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Baseline")


@dataclass(frozen=True)
class BaselineOptions:
    baseline: Annotated[
        str | None, _create_baseline_option("A model to compare with, such as the base model.")
    ] = None
    baseline_url: Annotated[
        str | None,
        _create_baseline_option("The baseline's endpoint, if different. Uses BASELINE_API_KEY."),
    ] = None


@app.command("eval")
@options.flatten_option_groups
def run_evaluation(
    *,
    policy: Annotated[
        str | None, typer.Option(help="A scripted policy, such as reference.")
    ] = None,
    condition: Annotated[
        list[str] | None,
        typer.Option(
            help=f"A condition to run. Repeatable: {', '.join(plan.CONDITION_NAMES)}, paper."
        ),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run every condition except paper.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="The output directory.", show_default=f"under {_DEFAULT_OUTPUT_ROOT}"),
    ] = None,
    workers: WorkersOption = None,
    json: options.Json = False,
    suite: Annotated[
        str | None,
        _create_task_option(
            "The task suite: datascope, templates or held-out.", show_default="datascope"
        ),
    ] = None,
    family: Annotated[
        list[str] | None, _create_task_option("Run only this recipe. Repeatable.")
    ] = None,
    env: Annotated[
        list[str] | None, _create_task_option("An environment to run, by name. Repeatable.")
    ] = None,
    level: LevelsOption = None,
    seed: Annotated[
        int | None,
        _create_task_option(
            "The first seed for the tasks' data.", show_default="0, or 900000 on a template"
        ),
    ] = None,
    seeds: Annotated[
        int, _create_task_option("The number of consecutive seeds.", min=1, max=10_000)
    ] = 1,
    model_options: ModelOptions,
    episode_options: EpisodeOptions,
    baseline_options: BaselineOptions,
) -> None:
    """Score a model or a scripted policy, compare conditions, and write a report."""
    require_datascope_extra()  # Before the progress bar starts.
    model_options.require_model_or_policy(policy)
    if baseline_options != BaselineOptions() and not (
        model_options.model and baseline_options.baseline
    ):
        raise typer.BadParameter("A comparison of models needs both --model and --baseline.")
    recorded_config = model_options.read_serving_config()
    condition_names = _select_condition_names(
        condition or [], compare, writes_notes=policy != "reference"
    )
    conditions = _build_conditions(condition_names, episode_options, recorded_config.settings)
    tasks = _select_task_names(suite, family or [], env or [], level or [])
    seed = plan.choose_default_seed(tasks) if seed is None else seed
    with ExitStack() as stack:
        details: dict[str, Any] = {}
        if model_options.model:
            model_policy = stack.enter_context(
                model_options.create_policy(
                    model_options.build_observation_config(recorded_config.sight)
                )
            )
            details = _describe_model(model_options, model_policy.sight)
        if baseline_options.baseline:
            baseline_model_options = replace(
                model_options,
                model=baseline_options.baseline,
                base_url=baseline_options.baseline_url or model_options.base_url,
            )
            baseline_config = (
                baseline_model_options.read_serving_config()
                if baseline_model_options.is_model_directory
                else recorded_config
            )
            api_key_variable = (
                "BASELINE_API_KEY" if baseline_options.baseline_url else "OPENAI_API_KEY"
            )
            baseline_policy = stack.enter_context(
                baseline_model_options.create_policy(
                    baseline_model_options.build_observation_config(baseline_config.sight),
                    api_key_variable,
                )
            )
            first_condition = _build_conditions(
                condition_names, episode_options, baseline_config.settings
            )[0]
            conditions.append(
                first_condition._replace(
                    name="baseline",
                    rival=_create_baseline_agent(baseline_model_options, baseline_policy),
                )
            )
        policy_factory: PolicyFactory = (
            load_policy_factory(policy) if policy else lambda *_: model_policy
        )
        agent_name, seed_range = model_options.model or policy or "", range(seed, seed + seeds)
        trial_keys = [trial.key for trial in plan.list_trials(tasks, seed_range, conditions)]
        output_directory = out or _find_default_output_directory([agent_name, details, trial_keys])
        summary = evaluate(
            policy_factory,
            tasks,
            output_directory,
            name=agent_name,
            details=details,
            conditions=conditions,
            seeds=seed_range,
            workers=workers or (8 if model_options.model else 1),
            on_result=_ProgressReporter(
                stack.enter_context(create_progress_bar()), len(trial_keys), output_directory
            ),
        )
    if json:
        print_json(summary.as_json() | {"report": str(output_directory / REPORT_FILENAME)})
    else:
        _print_summary(summary, output_directory)
    if failure_count := sum(group.endpoint_failures for group in summary.conditions.values()):
        raise AtmemError(
            f"The endpoint failed in {failure_count} of {len(trial_keys)} episodes, which are "
            "excluded from the metrics. Run the same command to retry them."
        )
    if not out:
        (output_directory / _FINISHED_MARKER).touch()


def _select_condition_names(
    requested_names: list[str], compare: bool, *, writes_notes: bool
) -> list[str]:
    if "notes" in requested_names and not writes_notes:
        raise AtmemError("The reference policy writes no free-text notes. Use --model instead.")
    return requested_names + [
        name for name in plan.CONDITION_NAMES if compare and (writes_notes or name != "notes")
    ]


def _build_conditions(
    names: list[str], episode_options: EpisodeOptions, base_settings: EpisodeSettings
) -> list[plan.Condition]:
    """Build the conditions in `names`, or the one that `episode_options` describes."""
    settings, max_steps = episode_options.build_settings(base_settings), episode_options.max_steps
    if names:
        if episode_options != EpisodeOptions(max_steps=max_steps):
            raise typer.BadParameter(
                "A condition already sets --memory, --dialect, --guard, --paper."
            )
        return [plan.build_condition(name, settings, max_steps) for name in names]
    if episode_options.memory is options.OnOff.OFF:
        return [plan.build_condition("none", settings, max_steps)]
    name = settings.dialect if settings.guard else f"{settings.dialect}-noguard"
    return [plan.Condition("paper" if settings == PAPER else name, "task", settings, max_steps)]


def _select_task_names(
    suite: str | None, families: list[str], environments: list[str], levels: list[Level]
) -> list[str]:
    if suite or families or not environments:
        level_names = [level.value for level in levels or Level]
        return environments + plan.suite(suite or "datascope", only=families, levels=level_names)
    if levels:
        raise typer.BadParameter("--level is for suites. Put it in the name: datascope:NAME:V1.")
    return environments


def _describe_model(model_options: ModelOptions, sight: ObservationConfig) -> dict[str, Any]:
    """Return the options that identify the model. They are stored, so credentials are removed."""
    endpoint = str(httpx.URL(model_options.base_url).copy_with(userinfo=b"", query=None))
    sampling = {"max_tokens": model_options.max_tokens, "temperature": model_options.temperature}
    details = {"endpoint": endpoint, **dict(sight), **sampling}
    if model_options.is_model_directory:  # Further training changes the weights but not the name.
        weight_paths = sorted(Path(model_options.model or "").glob("*.safetensors"))
        details["weights"] = plan.compute_digest([path.stat().st_mtime_ns for path in weight_paths])
    return details


def _create_baseline_agent(model_options: ModelOptions, policy: ModelPolicy) -> plan.Rival:
    details = plan.compute_digest(_describe_model(model_options, policy.sight))
    return plan.Rival(model_options.model or "", lambda *_: policy, details)


def _find_default_output_directory(run_identity: Sequence[object]) -> Path:
    """Return the first directory for `run_identity` that has no finished marker.

    An interrupted run is therefore resumed. A finished run is not reused, because the model that is
    served under a name may have changed.
    """
    directories = (
        _DEFAULT_OUTPUT_ROOT / f"{plan.compute_digest(run_identity)[:8]}-{number}"
        for number in count(1)
    )
    return next(
        directory for directory in directories if not (directory / _FINISHED_MARKER).exists()
    )


class _ProgressReporter:
    def __init__(self, progress: Progress, episode_count: int, output_directory: Path) -> None:
        self._progress = progress
        self._progress_task_id = progress.add_task("Episodes", total=episode_count, note="")
        self._counts = {"passed": 0, "not passed": 0, "endpoint failures": 0, "reused": 0}
        progress.console.print(
            format_line(
                f"Writing to {output_directory}. If interrupted, run the command again to resume."
            )
        )

    def __call__(self, result: EpisodeResult, is_reused: bool) -> None:
        if result.metrics:
            self._counts["passed" if result.metrics.sr else "not passed"] += 1
        else:
            self._counts["endpoint failures"] += 1
            self._progress.console.print(
                format_line(f"{result.task}: {result.failure}", "yellow", max_chars=800)
            )
        self._counts["reused"] += is_reused
        note = ", ".join(
            f"{episode_count} {label}"
            for label, episode_count in self._counts.items()
            if episode_count
        )
        self._progress.update(self._progress_task_id, advance=1, note=note)


def _print_summary(summary: EvaluationSummary, output_directory: Path) -> None:
    groups = summary.conditions
    metrics = [
        name for name in METRIC_LABELS if any(name in group.intervals for group in groups.values())
    ]

    def format_cells(intervals: dict[str, ConfidenceInterval], sign: str = "") -> list[str]:
        return [
            intervals[name].format_percent(sign) if name in intervals else "" for name in metrics
        ]

    headings = [f"{METRIC_LABELS[name]} %" for name in metrics]
    print_table(
        ["condition", "episodes", *headings],
        [[name, group.episodes, *format_cells(group.intervals)] for name, group in groups.items()],
    )
    if differences := summary.differences:
        typer.echo()
        print_table(
            [f"{differences[0].condition} minus", "pairs", *headings],
            [[row.baseline, row.pairs, *format_cells(row.intervals, "+")] for row in differences],
        )
    typer.echo(f"\nBrackets show 95% intervals. Report: {output_directory / REPORT_FILENAME}")
