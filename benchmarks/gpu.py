"""Measures the GPU targets: `train check`, TRL on the same batches, and QLoRA in 24 GB.

Needs `pip install trl liger-kernel bitsandbytes`. A tiny run uses a CPU, and includes TRL
only if it is installed.
"""

import gc
import json
import logging
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

import torch

from atmem_trainers.check import run_check
from atmem_trainers.check.report import build_tokenizer_corpus, synthesize_episodes
from atmem_trainers.check.sft import build_timing_batches
from atmem_trainers.config import LoraConfig, ModelConfig
from atmem_trainers.random_models import random_model
from atmem_trainers.synthesis import Demonstration
from benchmarks.context import BenchmarkContext, Metrics

Stage = Callable[[Sequence[Demonstration]], Metrics]

QLORA_MEMORY_GB = 24
TRL_SETTINGS: dict[str, Metrics] = {
    "default kernels": {"micro_batch_size": 2},
    "Liger kernels": {"micro_batch_size": 4, "use_liger": True},
    "compiled layers": {"micro_batch_size": 4, "compile_layers": True},
}


def measure_gpu_targets(context: BenchmarkContext) -> Metrics:
    """Run each stage in its own process. A stage that fails records its error, and the rest run."""
    if not (context.is_tiny or torch.cuda.device_count()):
        raise SystemExit("PyTorch finds no GPU. `--tiny` runs on a CPU.")
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    start_time, stages = time.monotonic(), _build_stages(context)
    metrics: Metrics = {}
    with ExitStack() as stack:
        # CUDA does not survive a fork. All processes start now, so that their imports overlap.
        mp_context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, mp_context)) for name in stages}
        for pool in pools.values():
            pool.submit(_configure_logging)
        episodes = synthesize_episodes(tiny=context.is_tiny)
        for name, stage in stages.items():
            try:
                metrics[name] = pools[name].submit(stage, episodes).result()
            except Exception as error:
                if context.is_tiny:
                    raise
                traceback.print_exc()
                metrics[name] = {"passed": False, "error": repr(error)}
            pools[name].shutdown()
            print(
                f"{time.monotonic() - start_time:.0f} s, {name}:",
                json.dumps(metrics[name]),
                flush=True,
            )
    if not context.is_tiny:
        torch.cuda.init()  # The stored result then names the GPU.
    trl_metrics = {name: metrics.pop(name) for name in TRL_SETTINGS if name in metrics}
    return metrics | {"trl": trl_metrics, "seconds": time.monotonic() - start_time}


def _build_stages(context: BenchmarkContext) -> dict[str, Stage]:
    small_shape, large_shape = (
        ("tiny-vl", "tiny-vl") if context.is_tiny else ("qwen3-vl-4b", "qwen3-vl-8b")
    )
    step_count = context.scale_count(3, 1)
    lora = ModelConfig(name=small_shape, lora=LoraConfig(), fused_decoding=True)
    qlora = ModelConfig(
        name=large_shape, lora=LoraConfig(), quantization="nf4", gpu_memory_gb=QLORA_MEMORY_GB
    )
    stages: dict[str, Stage] = {
        "check": partial(run_check, lora, ["equivalence", "sft", "str-grpo"], step_count),
        "qlora": partial(run_check, qlora, ["sft"], 1, baselines=False),
    }
    for name, setting in TRL_SETTINGS.items():
        # Liger's kernels need a GPU, and compiling for a CPU takes minutes.
        if not context.is_tiny or (name == "default kernels" and find_spec("trl")):
            stages[name] = partial(_time_trl, small_shape, step_count, setting)
    return stages


def _time_trl(
    shape: str, step_count: int, setting: Metrics, episodes: Sequence[Demonstration]
) -> Metrics:
    """Time TRL with `setting`, halving its micro-batch size until it fits in memory."""
    from benchmarks.gpu_trl import TrlSetting, time_trl

    model = random_model(shape, build_tokenizer_corpus(episodes))
    _, *batches = build_timing_batches(model.encoder, episodes, step_count, tiny=shape == "tiny-vl")
    try:
        return setting | time_trl(model, batches, TrlSetting(**setting))
    except torch.OutOfMemoryError:
        if setting["micro_batch_size"] == 1:
            raise
    del model
    gc.collect()
    halved = setting | {"micro_batch_size": setting["micro_batch_size"] // 2}
    return _time_trl(shape, step_count, halved, episodes)


def _configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("atmem_trainers").setLevel(logging.INFO)
