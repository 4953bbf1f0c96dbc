"""`atmem-sdk run`: one episode, with live progress, resuming the task if it exists."""

import os
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console

from atmem_sdk.agent import Environment, Trajectory, open_environment, run_episode
from atmem_sdk.agent.policy import load_policy_factory
from atmem_sdk.cli import options
from atmem_sdk.cli.agent_options import EpisodeOptions, ModelOptions
from atmem_sdk.cli.output import EXIT_UNSUCCESSFUL, format_line, print_json
from atmem_sdk.cli.progress import EpisodeProgress
from atmem_sdk.errors import EnvironmentGone, TaskNotFound
from atmem_sdk.memory import Memory
from atmem_sdk.state import TaskOutcome

app = typer.Typer(add_completion=False)


@app.command("run")
@options.flatten_option_groups
def run_agent(
    *,
    env: Annotated[
        str, typer.Option(help="The environment, such as miniwob:click-test or module:Class.")
    ],
    task: Annotated[
        str | None, typer.Option(help="The task's name.", show_default="env and seed")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help="A scripted policy, instead of --model.")
    ] = None,
    db: options.Db = "tasks.db",
    namespace: options.Namespace = "default",
    seed: options.Seed = 0,
    worlds: Annotated[
        Path, typer.Option(help="The state directory of simulated environments.")
    ] = Path(".atmem-sdk"),
    record: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the trajectory to this JSON file.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 3 unless the episode succeeds.")
    ] = False,
    json: options.Json = False,
    model_options: ModelOptions,
    episode_options: EpisodeOptions,
) -> None:
    """Run or resume one episode with a model or a scripted policy."""
    model_options.require_model_or_policy(policy)
    if record and not os.access(record.parent, os.W_OK):
        raise typer.BadParameter(f"Cannot write in {record.parent}.", param_hint="--record")
    console, name = Console(stderr=True, highlight=False), task or f"{env}#{seed}"
    serving_config = model_options.read_serving_config()
    with ExitStack() as stack:
        memory = state_directory = resume = None
        if episode_options.memory is options.OnOff.ON:
            memory = stack.enter_context(Memory(db, namespace=namespace))
            state_directory, resume = worlds, _get_saved_environment(memory, name)
        environment = stack.enter_context(
            closing(_open_or_resume_environment(env, seed, state_directory, resume, name))
        )
        settings = episode_options.build_settings(serving_config.settings).for_environment(
            environment, episode_options.max_steps
        )
        if policy:
            agent_policy = load_policy_factory(policy)(environment, settings)
        else:
            observation_config = model_options.build_observation_config(serving_config.sight)
            agent_policy = stack.enter_context(model_options.create_policy(observation_config))
        episode_task = memory.task(name) if memory else None
        heading = f"{'Resuming' if resume else 'Goal'}: {environment.goal}"
        console.print(format_line(heading, "bold", max_chars=2000))
        with EpisodeProgress(console, episode_task) as print_step:
            trajectory = run_episode(
                environment, agent_policy, episode_task, settings=settings, on_step=print_step
            )
        outcome = episode_task.state.outcome if episode_task else None
    if record:
        record.write_bytes(msgspec.json.encode({"format": 1, "trajectory": trajectory}))
    _print_result(trajectory, name, outcome, json)
    if check and not trajectory.success:
        raise typer.Exit(EXIT_UNSUCCESSFUL)


def _get_saved_environment(memory: Memory, name: str) -> str | None:
    with suppress(TaskNotFound):
        return memory.task(name, create=False).state.environment
    return None


def _open_or_resume_environment(
    env: str, seed: int, state_directory: Path | None, resume: str | None, task: str
) -> Environment:
    try:
        environment = open_environment(
            env, seed=seed, state_directory=state_directory, resume=resume
        )
        if resume in (None, environment.identity):
            return environment
        environment.close()
        raise EnvironmentGone("It was started in another environment, or before a reset.")
    except EnvironmentGone as error:
        raise EnvironmentGone(
            f"Cannot resume the task {task!r}. {error} Use another --task, or delete this one."
        ) from None


def _print_result(
    trajectory: Trajectory, name: str, outcome: TaskOutcome | None, json: bool
) -> None:
    steps = trajectory.steps
    if json:
        result: dict[str, Any] = msgspec.structs.asdict(trajectory)
        del result["_failed"]
        result |= {"steps": len(steps), "failed": trajectory.failed, "outcome": outcome}
        return print_json({"task": name, "success": trajectory.success} | result)
    console = Console(highlight=False)
    headline = "[green]Success[/]" if trajectory.success else "[red]No success[/]"
    if trajectory.success and (trajectory.skipped or trajectory.skipped_sources):
        headline = "[yellow]Success, with skips[/]"
    console.print(
        f"{headline}: ended as {trajectory.ending} after {len(steps)} steps, "
        f"with a score of {trajectory.score:g}."
    )
    if trajectory.reason:
        console.print(format_line(trajectory.reason))
    for id, reason in [*trajectory.skipped.items(), *trajectory.skipped_sources.items()]:
        console.print(format_line(f"Skipped {id}: {reason}"))
    for id, error in trajectory.failed.items():
        console.print(format_line(f"Failed {id}: {error}"))
    return None
