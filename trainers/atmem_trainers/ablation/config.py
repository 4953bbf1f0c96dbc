"""The sizes of an ablation. The defaults are those of the published run."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from atmem_trainers.ablation.instances import MAX_INSTANCES
from atmem_trainers.config import ConfigSection
from atmem_trainers.rl.config import ObjectiveConfig

METHODS = {
    "grpo": ObjectiveConfig(paired=False, alpha=0),
    "str-grpo": ObjectiveConfig(),
    "str-grpo-paper": ObjectiveConfig(paper=True),
}


class AblationConfig(ConfigSection):
    """The model and run sizes. SFT runs `epochs` over `episodes`, regardless of its loss."""

    layers: PositiveInt = 3
    width: Annotated[int, Field(gt=0, multiple_of=16)] = 64
    episodes: Annotated[int, Field(ge=6, le=MAX_INSTANCES)] = 4800
    epochs: PositiveInt = 1
    sft_learning_rate: PositiveFloat = 3e-3
    iterations: PositiveInt = 90
    groups: PositiveInt = 12
    group_size: Annotated[int, Field(ge=2, multiple_of=2)] = 8
    rl_learning_rate: PositiveFloat = 2e-4
    held_out: Annotated[int, Field(ge=6, le=MAX_INSTANCES)] = 600
