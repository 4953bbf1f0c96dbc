"""Live progress output for an episode."""

from typing import Any

from rich.console import Console
from rich.status import Status

from atmem_sdk.agent import Step
from atmem_sdk.cli.output import format_line
from atmem_sdk.task import Task


class EpisodeProgress:
    """Prints a line for each step, above a live count of the task's items."""

    def __init__(self, console: Console, task: Task[Any] | None) -> None:
        self._console, self._task, self._step_count = console, task, 0
        self._status = Status("Waiting for the first reply", console=console)

    def __enter__(self) -> "EpisodeProgress":
        self._status.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._status.stop()

    def __call__(self, step: Step) -> None:
        self._step_count += 1
        action = format_line(step.action or "no action", max_chars=120)
        message = format_line(step.refusal or step.message or "", "yellow")
        self._console.print(
            format_line(f"{self._step_count:>4}", "dim"), action, message, soft_wrap=True
        )
        if self._task:
            counts = self._task.state.counts
            self._status.update(
                f"{counts.finished} finished, {counts.skipped} skipped, {counts.failed} failed, "
                f"{counts.remaining} remaining"
            )
        else:
            self._status.update("Memory is off")
