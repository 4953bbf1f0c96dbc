"""The `atmem-sdk train` commands. They validate a config before importing torch."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from atmem_sdk import MissingExtra
from atmem_trainers.ablation.config import AblationConfig
from atmem_trainers.config import LoraConfig, ModelConfig, SftConfig, read_config
from atmem_trainers.rl.config import StrGrpoConfig

app = typer.Typer(
    add_completion=False, no_args_is_help=True, help="Train a model to use the memory."
)

ConfigFile = Annotated[Path, typer.Argument(help="A TOML file, such as one in recipes/.")]


class ModelShape(StrEnum):
    SMALL = "qwen3-vl-4b"
    LARGE = "qwen3-vl-8b"


class CheckPart(StrEnum):
    EQUIVALENCE = "equivalence"
    SFT = "sft"
    STR_GRPO = "str-grpo"


@app.command("sft")
def run_sft(config: ConfigFile) -> None:
    """Fine-tune a model on verified episodes. Run the command again to resume."""
    run_config = read_config(config, SftConfig)
    with _prepare_training_imports():
        from atmem_trainers import distributed
        from atmem_trainers.sft import train_sft
    typer.echo(train_sft(run_config))
    distributed.destroy_process_group()


@app.command("str-grpo")
def run_str_grpo(config: ConfigFile) -> None:
    """Train with paired rollouts, with memory on and off. Run the command again to resume."""
    run_config = read_config(config, StrGrpoConfig)
    with _prepare_training_imports():
        from atmem_trainers import distributed
        from atmem_trainers.rl.loop import train_str_grpo
    typer.echo(train_str_grpo(run_config))
    distributed.destroy_process_group()


@app.command("check")
def check_machine(
    shape: Annotated[
        ModelShape, typer.Option(help="The architecture to build.")
    ] = ModelShape.SMALL,
    lora: Annotated[bool, typer.Option("--lora/--full", help="The weights to train.")] = True,
    nf4: Annotated[bool, typer.Option("--nf4", help="4-bit base weights (QLoRA).")] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="A tiny shape, for a CPU.")] = False,
    only: Annotated[list[CheckPart] | None, typer.Option(help="Run only these parts.")] = None,
    steps: Annotated[int, typer.Option(min=1, max=50, help="SFT steps to time.")] = 4,
    baselines: Annotated[bool, typer.Option(help="Time flat SFT batches too.")] = True,
    gpu_memory_gb: Annotated[float | None, typer.Option(min=1, help="A memory limit.")] = None,
) -> None:
    """Report this machine's numerical accuracy, speed and memory use as JSON, with no download."""
    with _prepare_training_imports():
        from atmem_trainers.check import run_check
    config = ModelConfig(
        name="tiny-vl" if tiny else shape.value,
        lora=LoraConfig() if lora else None,
        quantization="nf4" if nf4 else None,
        gpu_memory_gb=gpu_memory_gb,
    )
    report = run_check(
        config, [part.value for part in only or CheckPart], steps, baselines=baselines
    )
    typer.echo(json.dumps(report, indent=2))
    raise typer.Exit(0 if report["passed"] else 1)


@app.command("ablation")
def compare_methods(
    output: Annotated[Path, typer.Argument(help="The output directory.")] = Path("runs/ablation"),
    seeds: Annotated[int, typer.Option(min=1, help="RL runs of each method.")] = 3,
    config: Annotated[Path | None, typer.Option(help="A TOML file that overrides sizes.")] = None,
) -> None:
    """Compare SFT, GRPO and STR-GRPO on a CPU, with no download. Run it again to resume."""
    run_config = read_config(config, AblationConfig) if config else AblationConfig()
    with _prepare_training_imports():
        from atmem_trainers.ablation.run import run_ablation
    typer.echo(run_ablation(output, run_config, seeds), nl=False)


@contextmanager
def _prepare_training_imports() -> Iterator[None]:
    """Configure the allocator and logging, and convert a failed import to `MissingExtra`."""
    # Packs differ in length, which fragments GPU memory unless its segments can grow.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    logger = logging.getLogger("atmem_trainers")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra("train") from error
