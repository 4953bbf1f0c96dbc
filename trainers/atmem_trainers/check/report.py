"""Execution of the check's parts on newly synthesized episodes with full-size screenshots."""

import gc
import logging
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from atmem_sdk.agent import ObservationConfig
from atmem_trainers import distributed
from atmem_trainers.check import workload
from atmem_trainers.check.equivalence import check_equivalence
from atmem_trainers.check.sft import check_sft
from atmem_trainers.check.str_grpo import check_str_grpo
from atmem_trainers.config import ModelConfig
from atmem_trainers.errors import TrainingError
from atmem_trainers.random_models import random_model
from atmem_trainers.synthesis import Demonstration, synthesize

logger = logging.getLogger(__name__)

_SCREENSHOT_ONLY = ObservationConfig(text=False, screenshot=True, coordinates="thousandths")


def run_check(
    config: ModelConfig,
    parts: Sequence[str],
    step_count: int,
    episodes: Sequence[Demonstration] = (),
    *,
    baselines: bool = True,
) -> dict[str, Any]:
    """Run the named `parts` on a model with random weights.

    Args:
        config: The model's options. `config.name` is a shape of `random_model`.
        parts: Any of `equivalence`, `sft` and `str-grpo`.
        step_count: The number of SFT steps to time.
        episodes: The workload. By default, it is synthesized.
        baselines: Whether to time flat SFT batches too.

    Returns:
        The report. A part that runs out of memory is reported as failed, and the others still run.

    Raises:
        TrainingError: There is no GPU, and the shape is not `tiny-vl`.
    """
    tiny = config.name == "tiny-vl"
    if not (tiny or torch.cuda.is_available()):
        raise TrainingError("PyTorch finds no GPU. `--tiny` checks on a CPU.")
    episodes = episodes or synthesize_episodes(tiny=tiny)
    texts = build_tokenizer_corpus(episodes)
    create_model = partial(random_model, config.name, texts, config)
    checks: dict[str, Callable[[], dict[str, Any]]] = {
        "equivalence": lambda: check_equivalence(config, texts, episodes[0]),
        "sft": lambda: check_sft(
            create_model(), episodes, step_count, tiny=tiny, baselines=baselines
        ),
        "str-grpo": lambda: check_str_grpo(create_model(), tiny),
    }
    results = {}
    for part in parts:
        results[part] = _run_part(checks[part])
        logger.info("Finished %s: %s", part, results[part])
    return {
        "format": 1,
        "device": torch.cuda.get_device_name()
        if distributed.get_device().type == "cuda"
        else "cpu",
        "versions": {name: version(name) for name in ("torch", "transformers", "peft")},
        "shape": config.name,
        "trained": "lora" if config.lora else "full",
        "quantization": config.quantization,
        **results,
        "passed": _has_passed(results),
    }


def synthesize_episodes(count: int | None = None, *, tiny: bool = False) -> list[Demonstration]:
    """Return the episodes that `atmem-sdk synth` generates for a screenshot-only model."""
    sight = _SCREENSHOT_ONLY.model_copy(update={"max_side": 256}) if tiny else _SCREENSHOT_ONLY
    count = count or (2 if tiny else 48)
    return list(synthesize(count, sight=sight, workers=1 if tiny else min(12, os.cpu_count() or 1)))


def build_tokenizer_corpus(episodes: Sequence[Demonstration]) -> list[str]:
    """Return the distinct texts of `episodes` and of the STR-GRPO workload."""
    steps = [step for episode in episodes for step in episode.steps]
    texts = (
        text
        for step in steps
        for text in (step.prompt.system, step.prompt.goal, step.prompt.view, step.reply)
    )
    return [text for text in dict.fromkeys([*texts, *workload.iter_workload_texts()]) if text]


def _has_passed(result: dict[str, Any]) -> bool:
    nested_results = (_has_passed(value) for value in result.values() if isinstance(value, dict))
    return result.get("passed", True) and all(nested_results)


def _run_part(check: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    start_time = time.perf_counter()
    try:
        result = check()
    except torch.OutOfMemoryError as error:
        result = {"passed": False, "error": str(error)}
    gc.collect()
    torch.cuda.empty_cache()
    return result | {"seconds": round(time.perf_counter() - start_time, 1)}
