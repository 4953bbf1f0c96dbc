"""The config sections that both trainers share, and the TOML reader."""

import tomllib
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from atmem_trainers.errors import TrainingError

Fraction = Annotated[float, Field(ge=0, lt=1)]


class ConfigSection(BaseModel):
    """A table of a config file. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class LoraConfig(ConfigSection):
    """Low-rank adapters on the decoder's linear layers: all, unless `targets` names some."""

    rank: PositiveInt = 16
    alpha: PositiveInt = 32
    targets: tuple[str, ...] = ()


class ModelConfig(ConfigSection):
    """The model to train, and the options of its forward and backward passes."""

    name: Annotated[str, Field(min_length=1)]
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    lora: LoraConfig | None = None
    quantization: Literal["nf4"] | None = None
    max_length: PositiveInt = 20_768
    tree: bool = True
    pack_tokens: PositiveInt | None = None
    compile: bool = True
    fused_decoding: bool = False
    recompute: Literal["auto", "always", "never"] = "auto"
    gpu_memory_gb: PositiveFloat | None = None


class OptimizerConfig(ConfigSection):
    """AdamW and its learning rate schedule. `warmup` is a fraction of all steps."""

    learning_rate: PositiveFloat = 1e-5
    weight_decay: NonNegativeFloat = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    max_grad_norm: PositiveFloat = 1.0
    warmup: Fraction = 0.03
    schedule: Literal["cosine", "constant"] = "cosine"


class TrainConfig(ConfigSection):
    """The keys that every training run has."""

    # A run may resume with these keys or tables changed. They do not alter what a step computes.
    MUTABLE_KEYS: ClassVar[tuple[str, ...]] = (
        "output",
        "checkpoint_every",
        "keep_checkpoints",
        "model.tree",
        "model.pack_tokens",
        "model.compile",
        "model.fused_decoding",
        "model.recompute",
        "model.gpu_memory_gb",
    )

    output: Path
    model: ModelConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    seed: NonNegativeInt = 0
    checkpoint_every: PositiveInt = 100
    keep_checkpoints: PositiveInt = 2

    @model_validator(mode="after")
    def _reject_overwriting_base_model(self) -> Self:
        if Path(self.model.name).resolve().is_relative_to((self.output / "model").resolve()):
            raise ValueError("the result would replace model.name. Choose another output directory")
        return self


class SftConfig(TrainConfig):
    """The config of an SFT run.

    A batch has `batch_size` episode steps over all processes. The shuffle keeps `run_length`
    consecutive steps of an episode together.
    """

    MUTABLE_KEYS = (*TrainConfig.MUTABLE_KEYS, "evaluate_every", "held_out_steps")

    data: Path
    epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 32
    run_length: PositiveInt = 8
    skip_long: bool = False
    evaluate_every: PositiveInt = 100
    held_out_steps: PositiveInt = 256


ConfigT = TypeVar("ConfigT", bound=ConfigSection)


def read_config(path: Path, config_class: type[ConfigT]) -> ConfigT:
    """Read and validate a TOML file.

    Args:
        path: The file.
        config_class: The class that defines its keys.

    Returns:
        The validated config.

    Raises:
        TrainingError: The file is unreadable or invalid. The message names every invalid key.
    """
    try:
        return config_class.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, UnicodeDecodeError, RecursionError, tomllib.TOMLDecodeError) as error:
        raise TrainingError(f"Cannot read {path} as UTF-8 TOML: {error}") from error
    except ValidationError as error:
        messages = (
            f"{'.'.join(map(str, detail['loc'])) or 'config'}: {detail['msg']}"
            for detail in error.errors()
        )
        raise TrainingError(f"{path}: {'; '.join(messages)}") from error
