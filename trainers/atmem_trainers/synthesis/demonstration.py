"""The content of a dataset: verified episodes, as prompts and replies."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from atmem_datascope import files
from atmem_sdk import AtmemError
from atmem_sdk.agent import Prompt, Step, Trajectory

Split: TypeAlias = Literal["train", "validation"]
FaultKind: TypeAlias = Literal["wrong_tap", "refused_update", "restart"]


class Example(Struct, frozen=True):
    """One step. If `train` is false, the reply was a mistake and must not be trained on."""

    prompt: Prompt
    reply: str
    train: bool = True


class Demonstration(Struct, frozen=True):
    """One verified episode.

    Attributes:
        id: Unique in a dataset. A synthesized episode has `Template:V1#seed`.
        steps: The steps, in order.
        split: The dataset split.
        template: The name of the template or the environment, or None for a recorded run.
        fault: The injected fault from which the teacher recovered, if any.
    """

    id: str
    steps: list[Example]
    split: Split = "train"
    template: str | None = None
    fault: FaultKind | None = None


class _RecordedRun(Struct):
    trajectory: Trajectory


def build_examples(steps: Sequence[Step], mistake_indices: Collection[int] = ()) -> list[Example]:
    """Convert `steps` to examples. Mistakes, and steps that got feedback, are not trained on."""
    return [
        Example(
            step.prompt,
            step.reply.text,
            not (step.refusal or step.message or index in mistake_indices),
        )
        for index, step in enumerate(steps)
    ]


def convert_recorded_run(run: Trajectory | Path | str, split: Split = "train") -> Demonstration:
    """Convert a trajectory, or a file that `atmem-sdk run --record` wrote, to a demonstration.

    Raises:
        AtmemError: The file is unreadable, or the run did not succeed.
    """
    run_label = "The run"
    if not isinstance(run, Trajectory):
        run_label, run = (
            f"The run in {run}",
            files.read_document(Path(run), _RecordedRun, 1).trajectory,
        )
    if not (run.success and run.steps):
        raise AtmemError(
            f"{run_label} ended as {run.ending} after {len(run.steps)} steps, with a score of "
            f"{run.score:g}. A dataset takes only runs that ended as done with a score of 1."
        )
    steps = build_examples(run.steps)
    digest = hashlib.sha256(msgspec.json.encode(steps)).hexdigest()[:16]
    return Demonstration(f"recorded#{digest}", steps, split)
