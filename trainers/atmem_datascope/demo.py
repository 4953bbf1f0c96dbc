"""`atmem-sdk demo`: kill an agent between an action and its memory update, then resume it."""

import tempfile
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from atmem_datascope.demo_agent import (
    TASK_NAME,
    TASK_SPEC,
    AgentConfig,
    StepReport,
    run_agent_process,
)
from atmem_datascope.environment import PhoneEnvironment, open_environment
from atmem_datascope.reference import open_policy
from atmem_sdk import AtmemError, Memory, Task
from atmem_sdk.agent import run_episode

app = typer.Typer(add_completion=False)

LONG_TASK_SPEC = "CallLogTopContactsFavorite:V3"


@app.command("demo")
def run_demo(seed: Annotated[int, typer.Option(help="Seed for the task's data.")] = 0) -> None:
    """Kill an agent in the middle of a task and resume it. Requires no API key."""
    console = Console(highlight=False, width=min(100, Console().width))
    with tempfile.TemporaryDirectory(prefix="atmem-demo-") as state_directory:
        memory_on_config = _create_agent_config(
            state_directory, seed, f"{state_directory}/tasks.db"
        )
        memory_off_config = _create_agent_config(state_directory, seed, None)
        _print_section(
            console, "The task, on a simulated phone", memory_on_config.resume_environment().goal
        )
        memory_on_steps = _run_with_memory(console, memory_on_config)
        with console.status("Running it again with memory off"):
            memory_off_steps = sum(
                run_agent_process(memory_off_config, lambda *_: None, should_kill=should_kill)
                for should_kill in (True, False)
            )
            results = [
                (memory_on_config.resume_environment(), memory_on_steps),
                (memory_off_config.resume_environment(), memory_off_steps),
            ]
            long_task_results = [
                _run_long_task(seed, task) for task in (Memory(":memory:").task(TASK_NAME), None)
            ]
    _print_section(
        console,
        "4. The verifier reads the phone's data",
        "With memory off, the same policy has only its last few steps. It must reread the list "
        "to find its position, which takes more steps as the list grows.",
    )
    table = Table("", "memory on", "memory off", box=box.SIMPLE_HEAD, leading=1)
    table.add_row("This task,\nwith the kill", *(_format_verdict(*result) for result in results))
    table.add_row(
        "A longer one,\nwith no kill", *(_format_verdict(*result) for result in long_task_results)
    )
    console.print(table)
    _print_section(
        console,
        "The policy is scripted",
        "It demonstrates the SDK and does not measure any model. To run a model instead, "
        "use any OpenAI-compatible endpoint:",
    )
    console.print(
        f"\n  atmem-sdk run --env datascope:{TASK_SPEC} \\\n    --model MODEL --base-url "
        "http://localhost:8000/v1",
        soft_wrap=True,
    )
    if not results[0][0].score():
        raise AtmemError("The verifier failed the run with memory on.")


def _create_agent_config(state_directory: str, seed: int, database_path: str | None) -> AgentConfig:
    environment = open_environment(TASK_SPEC, seed=seed, state_directory=Path(state_directory))
    return AgentConfig(state_directory, seed, environment.identity, database_path)


def _run_with_memory(console: Console, config: AgentConfig) -> int:
    """Run, kill and resume the agent, printing its progress. Return the total step count."""

    def print_step(step_number: int, report: StepReport) -> None:
        if report.has_memory_update or "check" in report.reason:
            _print_wrapped(console, report.reason, label=f"step {step_number:2}  ")
        if report.saved_record:
            saved_record = ", ".join(filter(None, report.saved_record.split(" | ")))
            _print_wrapped(
                console,
                f"The phone saved: {saved_record}",
                "green",
                label=f"step {step_number:2}  ",
            )

    _print_section(console, "1. An agent starts, in a separate process")
    step_count = run_agent_process(config, print_step, should_kill=True)
    _print_section(
        console,
        "2. SIGKILL",
        "That expense is saved, but the agent was killed before it recorded that. SQLite holds:",
        style="bold red",
    )
    with Memory(str(config.database_path)) as memory:
        _print_wrapped(console, memory.task(TASK_NAME, create=False).view(), "cyan")
    _print_section(console, "3. A new process resumes, with an empty history")
    return step_count + run_agent_process(config, print_step, should_kill=False)


def _run_long_task(seed: int, task: Task[Any] | None) -> tuple[PhoneEnvironment, int]:
    environment = open_environment(LONG_TASK_SPEC, seed=seed)
    return environment, len(run_episode(environment, open_policy(environment), task).steps)


def _format_verdict(environment: PhoneEnvironment, step_count: int) -> str:
    measures = environment.measures()
    verdict = "[green]passed[/]" if measures.sr else "[red]failed[/]"
    progress = f"{measures.correct} of {measures.correct + measures.missed} done"
    step_summary = (
        f"at the limit, {step_count}"
        if step_count == environment.max_steps
        else f"after {step_count}"
    )
    return f"{verdict} {step_summary} steps\n{progress}, {measures.duplicates} repeated"


def _print_section(console: Console, heading: str, text: str = "", *, style: str = "bold") -> None:
    console.print(Text(f"\n{heading}", style))
    _print_wrapped(console, text)


def _print_wrapped(console: Console, text: str, style: str = "", *, label: str = "") -> None:
    for line in text.splitlines():
        for wrapped_line in textwrap.wrap(line, max(20, console.width - len(label) - 2)):
            console.print(Text.assemble((f"  {label}", "dim"), (wrapped_line, style)))
            label = " " * len(label)
