"""Execution of an ablation's unfinished stages, and its report."""

import json
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from atmem_datascope import files
from atmem_trainers.ablation import stages
from atmem_trainers.ablation.config import METHODS, AblationConfig
from atmem_trainers.ablation.instances import FIRST_HELD_OUT_SEED
from atmem_trainers.ablation.plot import write_plot
from atmem_trainers.ablation.results import FORMAT_VERSION, ModelResult, format_tables
from atmem_trainers.ablation.scoring import score_model
from atmem_trainers.errors import TrainingError
from atmem_trainers.training.output_directory import lock_output_directory

logger = logging.getLogger(__name__)


class _AblationManifest(Struct):
    format: int
    config: dict[str, Any]


def run_ablation(output_directory: Path, config: AblationConfig, seed_count: int = 3) -> str:
    """Train and score every model, rewriting the report after each seed.

    Args:
        output_directory: The run's directory. Pass it again to resume, or to add seeds.
        config: The model and run sizes.
        seed_count: The number of RL runs of each method.

    Returns:
        The result tables, as Markdown.

    Raises:
        AtmemError: `output_directory` is in use, or contains other files or another ablation.
    """
    with lock_output_directory(output_directory):
        _check_manifest(output_directory, config)
        return _run_stages(output_directory, config, seed_count)


def _run_stages(output_directory: Path, config: AblationConfig, seed_count: int) -> str:
    data_directory, base_directory, sft_directory = (
        output_directory / name for name in ("data", "base", "sft")
    )
    run_stage = partial(
        _run_stage, range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + config.held_out)
    )
    results = {
        "base": [
            run_stage(base_directory, partial(stages.create_base_model, config, data_directory))
        ],
        "sft": [
            run_stage(
                sft_directory, partial(stages.run_sft_stage, config, data_directory, base_directory)
            )
        ],
    }
    curves: dict[str, list[list[float]]] = {}
    for seed in range(seed_count):
        for method in METHODS:
            directory = output_directory / f"{method}-{seed}"
            train = partial(stages.run_rl_stage, config, method, seed, sft_directory)
            results.setdefault(method, []).append(run_stage(directory, train))
            curves.setdefault(method, []).append(_read_memory_curve(directory))
        files.write_atomic(output_directory / "table.md", format_tables(results).encode())
        write_plot(results, curves, output_directory / "plot.png")
    return format_tables(results)


def _check_manifest(output_directory: Path, config: AblationConfig) -> None:
    """Write the manifest or compare it with `config`, so that a table never mixes configs."""
    path, requested = output_directory / "ablation.json", config.model_dump()
    if not path.exists():
        files.require_empty_directory(output_directory, "ablation")
        files.write_atomic(path, msgspec.json.encode(_AblationManifest(FORMAT_VERSION, requested)))
    stored = files.read_document(path, _AblationManifest, FORMAT_VERSION).config
    if changed_keys := [key for key in requested if requested[key] != stored.get(key)]:
        raise TrainingError(
            f"{output_directory} contains an ablation that differs in: {', '.join(changed_keys)}. "
            "Undo the change to resume it, or choose another output directory."
        )


def _run_stage(
    held_out_seeds: range, directory: Path, train: Callable[[Path], None]
) -> ModelResult:
    """Train and score a model, unless its `result.json`, which is written last, exists."""
    path = directory / "result.json"
    if not path.exists():
        logger.info("Training %s", directory)
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        train(directory)
        episodes = score_model(directory / "model", held_out_seeds)
        result = ModelResult(
            FORMAT_VERSION,
            time.process_time() - cpu_start,
            time.perf_counter() - wall_start,
            episodes,
        )
        files.write_atomic(path, msgspec.json.encode(result))
    return files.read_document(path, ModelResult, FORMAT_VERSION)


def _read_memory_curve(directory: Path) -> list[float]:
    path = directory / "metrics.jsonl"
    with files.translate_file_errors(f"read {path}"):
        return [json.loads(line)["memory/episodes"] for line in path.read_bytes().splitlines()]
