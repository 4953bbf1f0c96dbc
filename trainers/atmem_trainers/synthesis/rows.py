"""The serialized form of an episode, which stores the parts that its steps share once."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from atmem_sdk.agent import Prompt, Turn
from atmem_trainers.synthesis.demonstration import Demonstration, Example, FaultKind, Split

FORMAT_VERSION = 1


class StepRow(Struct):
    """One step. `history` has indices in `turns`. A null `system` or `goal` is the episode's."""

    system: str | None
    goal: str | None
    history: list[Annotated[int, Meta(ge=0)]]
    view: str | None
    screen: str | None
    image: Annotated[str, Meta(pattern=r"^images/[0-9a-f]{2}/[0-9a-f]{30}\.png\Z")] | None
    resumed: bool
    reply: str
    train: bool


class EpisodeRow(Struct):
    format: int
    id: str
    template: str | None
    fault: FaultKind | None
    system: str
    goal: str
    view_in_system: bool
    turns: list[Turn]
    steps: Annotated[list[StepRow], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if any(index >= len(self.turns) for step in self.steps for index in step.history):
            raise ValueError("a step's history names a turn that the episode does not have")


def encode_row(episode: Demonstration, store_image: Callable[[bytes], str]) -> EpisodeRow:
    """Convert `episode` to a row. `store_image` saves a PNG and returns its relative path."""
    first_prompt = episode.steps[0].prompt
    index_by_turn: dict[Turn, int] = {}

    def encode_step(step: Example) -> StepRow:
        prompt = step.prompt
        return StepRow(
            system=None if prompt.system == first_prompt.system else prompt.system,
            goal=None if prompt.goal == first_prompt.goal else prompt.goal,
            history=[index_by_turn.setdefault(turn, len(index_by_turn)) for turn in prompt.history],
            view=prompt.view,
            screen=prompt.screen,
            image=store_image(prompt.image) if prompt.image else None,
            resumed=prompt.resumed,
            reply=step.reply,
            train=step.train,
        )

    steps = [encode_step(step) for step in episode.steps]
    shared = first_prompt.system, first_prompt.goal, first_prompt.view_in_system
    return EpisodeRow(
        FORMAT_VERSION,
        episode.id,
        episode.template,
        episode.fault,
        *shared,
        list(index_by_turn),
        steps,
    )


def decode_row(row: EpisodeRow, split: Split, load_image: Callable[[str], bytes]) -> Demonstration:
    """Convert `row` to an episode. `load_image` reads the PNG at a relative path."""

    def decode_step(step: StepRow) -> Example:
        prompt = Prompt(
            system=row.system if step.system is None else step.system,
            goal=row.goal if step.goal is None else step.goal,
            history=tuple(row.turns[index] for index in step.history),
            view=step.view,
            screen=step.screen,
            image=load_image(step.image) if step.image else None,
            view_in_system=row.view_in_system,
            resumed=step.resumed,
        )
        return Example(prompt, step.reply, step.train)

    return Demonstration(row.id, list(map(decode_step, row.steps)), split, row.template, row.fault)
