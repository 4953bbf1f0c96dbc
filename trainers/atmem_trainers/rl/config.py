"""The config of an STR-GRPO run."""

from typing import Annotated, Literal, Self

from pydantic import Field, HttpUrl, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from atmem_sdk.agent import EpisodeSettings, ObservationConfig
from atmem_sdk.agent.settings import ServingConfig
from atmem_trainers.config import ConfigSection, Fraction, OptimizerConfig, TrainConfig


class RolloutConfig(ConfigSection):
    """An iteration runs `groups` tasks `group_size` times each, `parallel` at a time per rank."""

    groups: PositiveInt = 32
    group_size: Annotated[int, Field(ge=2)] = 16
    parallel: PositiveInt = 64
    temperature: PositiveFloat = 1.0
    max_reply_tokens: PositiveInt = 1024
    screenshot_cache_gb: PositiveFloat = 8


class ObjectiveConfig(ConfigSection):
    """The reward and the loss. Plain GRPO is `paired = false` with `alpha = 0`."""

    paired: bool = True
    alpha: NonNegativeFloat = 0.1
    paper: bool = False
    clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    kl: NonNegativeFloat = 0.0
    updates: PositiveInt = 1


class VllmConfig(ConfigSection):
    """The vLLM servers that sample for the trainer. They read its weights from `output`."""

    urls: Annotated[tuple[HttpUrl, ...], Field(min_length=1)]
    api_key_variable: str = "VLLM_API_KEY"
    timeout: PositiveFloat = 600


class RlOptimizerConfig(OptimizerConfig):
    """A lower, constant learning rate, because policy gradients are noisier than SFT's."""

    learning_rate: PositiveFloat = 1e-6
    warmup: Fraction = 0.0
    schedule: Literal["cosine", "constant"] = "constant"


class StrGrpoConfig(TrainConfig):
    """The config of a run. Unset keys of `sight` and `settings` come from `atmem.json`."""

    MUTABLE_KEYS = (
        *TrainConfig.MUTABLE_KEYS,
        "iterations",
        "rollouts.parallel",
        "rollouts.screenshot_cache_gb",
        "vllm",
    )

    environments: tuple[str, ...] = ()
    iterations: PositiveInt
    sight: ObservationConfig = ObservationConfig()
    settings: EpisodeSettings = EpisodeSettings()
    rollouts: RolloutConfig = RolloutConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optimizer: RlOptimizerConfig = RlOptimizerConfig()
    vllm: VllmConfig | None = None
    checkpoint_every: PositiveInt = 1

    def with_serving_defaults(self, serving_config: ServingConfig) -> Self:
        """Return a copy whose unset `sight` and `settings` keys come from `serving_config`."""
        overrides = self.model_dump(include={"sight", "settings"}, exclude_unset=True)
        defaults = serving_config.model_dump(include={"sight", "settings"}, exclude_defaults=True)
        sight, settings = (
            config_class(**defaults.get(key, {}) | overrides.get(key, {}))
            for config_class, key in ((ObservationConfig, "sight"), (EpisodeSettings, "settings"))
        )
        return self.model_copy(update={"sight": sight, "settings": settings})

    @model_validator(mode="after")
    def _validate_group_counts(self) -> Self:
        if self.objective.paired and self.rollouts.group_size % 2:
            raise ValueError(
                "rollouts.group_size must be even, for equal halves with memory on and off"
            )
        if self.objective.updates > self.rollouts.groups:
            raise ValueError(
                "objective.updates cannot exceed rollouts.groups: each takes whole groups"
            )
        return self
