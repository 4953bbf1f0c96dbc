"""A run's progress bar, and its metrics in TensorBoard and `metrics.jsonl`."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from torch.utils.tensorboard import SummaryWriter

from atmem_trainers import distributed


class MetricsLogger:
    """Logs metrics on rank 0. It discards what an earlier run logged after `start_step`."""

    def __init__(
        self, output_directory: Path, *, total_steps: int, start_step: int = 0, description: str
    ) -> None:
        self._is_writer = distributed.get_rank() == 0
        self._stack = ExitStack()
        if not self._is_writer:
            return
        output_directory.mkdir(parents=True, exist_ok=True)
        self._jsonl_file = self._stack.enter_context(
            (output_directory / "metrics.jsonl").open("a+b", buffering=0)
        )
        self._jsonl_file.seek(0)
        complete_lines = [
            line for line in self._jsonl_file.read().splitlines(True) if line.endswith(b"\n")
        ]
        retained_lines = (
            line for line in complete_lines if start_step and json.loads(line)["step"] <= start_step
        )
        self._jsonl_file.truncate(sum(map(len, retained_lines)))
        self._summary_writer = SummaryWriter(
            output_directory / "tensorboard", purge_step=start_step and start_step + 1
        )
        self._stack.enter_context(self._summary_writer)
        latest_column = TextColumn("{task.fields[latest]}")
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), latest_column
        self._progress_bar = self._stack.enter_context(
            Progress(*columns, console=Console(stderr=True))
        )
        self._task_id = self._progress_bar.add_task(
            description, total=total_steps, completed=start_step, latest=""
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def log_step(self, step: int, values: Mapping[str, float]) -> None:
        """Record the `values` of `step`. The progress bar shows the first two."""
        if not self._is_writer:
            return
        self._jsonl_file.write(json.dumps({"step": step, **values}).encode() + b"\n")
        for name, value in values.items():
            self._summary_writer.add_scalar(name, value, step)
        latest = "  ".join(f"{name} {value:.3g}" for name, value in list(values.items())[:2])
        self._progress_bar.update(self._task_id, completed=step, latest=latest)
        if not self._progress_bar.console.is_terminal:
            self._progress_bar.console.print(f"step {step}  {latest}")
