"""The `atmem-sdk synth` command, which creates or extends a dataset of verified episodes."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.progress import Progress

from atmem_datascope.evaluation.terminal import (
    Level,
    LevelsOption,
    WorkersOption,
    create_progress_bar,
)
from atmem_sdk import AtmemError
from atmem_sdk.agent import ObservationConfig
from atmem_sdk.agent.policy import load_policy_factory
from atmem_sdk.agent.settings import Coordinates
from atmem_sdk.cli import options
from atmem_sdk.cli.agents import DialectOptions, ModelOptions
from atmem_sdk.cli.output import plain, print_json, print_table
from atmem_trainers.synthesis import teachers
from atmem_trainers.synthesis.dataset import MANIFEST_FILENAME, Dataset
from atmem_trainers.synthesis.pipeline import (
    MAX_EPISODES,
    AttemptStatus,
    SynthesisAttempt,
    synthesize,
)

app = typer.Typer(add_completion=False)

_MAX_PRINTED_REJECTIONS = 3


def _create_grounding_option(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Grounding")


@dataclass(frozen=True)
class GroundingOptions:
    grounding_model: Annotated[
        str | None, _create_grounding_option("Locates --model's targets.")
    ] = None
    grounding_url: Annotated[
        str | None,
        _create_grounding_option("Its endpoint, if different. GROUNDING_API_KEY has its key."),
    ] = None
    grounding_coordinates: Annotated[
        Coordinates, _create_grounding_option("Its coordinate system.")
    ] = "pixels"


@app.command("synth")
@options.grouped
def synthesize_dataset(
    *,
    out: Annotated[Path, typer.Option(help="The dataset directory to create or extend.")],
    episodes: Annotated[
        int, typer.Option(help="The number of episodes to attempt.", min=1, max=MAX_EPISODES)
    ] = 1500,
    seed: options.Seed = 0,
    template: Annotated[
        list[str] | None, typer.Option(help="A name, or your.module.RECIPE.", show_default="all")
    ] = None,
    level: LevelsOption = None,
    env: Annotated[
        list[str] | None, typer.Option(help="An environment to use instead of the templates.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help="A scripted teacher, such as your module:Class.")
    ] = None,
    recoveries: Annotated[
        float, typer.Option(help="The fraction of episodes with a planned fault.", min=0, max=1)
    ] = 0.3,
    add: Annotated[
        list[Path] | None, typer.Option(help="Only add this file from `run --record`.")
    ] = None,
    workers: WorkersOption = None,
    json: options.Json = False,
    agent: ModelOptions,
    student: DialectOptions,
    grounding: GroundingOptions,
) -> None:
    """Generate training data. The default teacher is the reference policy."""
    if grounding != GroundingOptions() and not (agent.model and grounding.grounding_model):
        raise typer.BadParameter("Grounding needs both --model and --grounding-model.")
    if agent.model and policy:
        raise typer.BadParameter("Give either --model or --policy.")
    if env and not (agent.model or policy):
        raise typer.BadParameter("--env needs a teacher: --model, or a script as --policy.")
    if env and (template or level or add):
        raise typer.BadParameter("--env takes no --template, --level or --add.")
    serving_config = agent.recorded()
    sight, settings = agent.sight(serving_config.sight), student.settings(serving_config.settings)
    if add:
        has_episodes = (out / MANIFEST_FILENAME).exists() and not Dataset(out).is_empty
        dataset = Dataset(out) if has_episodes else Dataset.create(out, sight, settings)
        return _print_report(dataset, {"added": dataset.add_runs(*add)}, json)
    with ExitStack() as stack:
        teacher = (
            _open_model_teacher(agent, grounding, sight, stack)
            if agent.model
            else _load_scripted_teacher(policy)
        )
        dataset = Dataset.create(out, sight, settings)
        tracker = _ProgressTracker(stack.enter_context(create_progress_bar()), episodes)
        demonstrations = synthesize(
            episodes,
            seed=seed,
            sight=sight,
            settings=settings,
            teacher=teacher,
            templates=template,
            levels=[selected_level.value for selected_level in level or Level],
            recoveries=recoveries,
            environments=env or (),
            workers=workers or (8 if agent.model or sight.screenshot else 1),
            skip=dataset.read_ids(),
            on_attempt=tracker,
        )
        dataset.add(stack.enter_context(closing(demonstrations)))
    return _print_report(dataset, tracker.status_counts, json)


def _load_scripted_teacher(policy: str | None) -> teachers.Teacher:
    if policy and policy != "reference":
        return teachers.scripted(load_policy_factory(policy))
    return teachers.reference


def _open_model_teacher(
    agent: ModelOptions, grounding: GroundingOptions, sight: ObservationConfig, stack: ExitStack
) -> teachers.Teacher:
    planner = stack.enter_context(agent.open(sight))
    if not grounding.grounding_model:
        return teachers.from_policy(planner)
    url = grounding.grounding_url
    grounder_options = ModelOptions(
        grounding.grounding_model, url or agent.base_url, timeout=agent.timeout
    )
    grounder = grounder_options.open(
        ObservationConfig(screenshot=True, coordinates=grounding.grounding_coordinates),
        "GROUNDING_API_KEY" if url else "OPENAI_API_KEY",
    )
    return teachers.grounded(planner, stack.enter_context(grounder))


class _ProgressTracker:
    def __init__(self, progress_bar: Progress, total: int) -> None:
        self._progress_bar = progress_bar
        self._task_id = progress_bar.add_task("Episodes", total=total, note="")
        self.status_counts: dict[str, int] = dict.fromkeys(get_args(AttemptStatus), 0)

    def __call__(self, attempt: SynthesisAttempt) -> None:
        self.status_counts[attempt.status] += 1
        self._progress_bar.update(
            self._task_id, advance=1, note=f"{self.status_counts['added']} added"
        )
        if attempt.endpoint_error:
            self._progress_bar.console.print(
                plain(f"{attempt.id}: {attempt.endpoint_error}", "yellow")
            )
        elif (
            attempt.rejection_reason
            and self.status_counts[attempt.status] <= _MAX_PRINTED_REJECTIONS
        ):
            self._progress_bar.console.print(
                plain(f"{attempt.id} {attempt.rejection_reason}", "yellow", most=800)
            )


def _print_report(dataset: Dataset, status_counts: dict[str, int], as_json: bool) -> None:
    splits = dataset.compute_statistics()
    total = splits.pop("all")
    if as_json:
        print_json(total | status_counts | {"splits": splits})
    else:
        rows: list[list[object]] = [
            [name, *counts.values()] for name, counts in (splits | {"all": total}).items()
        ]
        print_table(["split", *(name.replace("_", " ") for name in total)], rows)
        summary = ", ".join(
            f"{count} {status.replace('_', ' ')}" for status, count in status_counts.items()
        )
        typer.echo(f"{dataset.directory}: {summary}.")
    if status_counts.get("endpoint_failures"):
        raise AtmemError(
            "Some episodes failed at the endpoint. Run the same command to retry them."
        )
    if not total["episodes"]:
        raise AtmemError("No episode passed its verifier, so the dataset is empty.")
