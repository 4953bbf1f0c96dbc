"""Timing of complete SFT steps, from PNG bytes to updated weights, against flat packing."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch

from atmem_trainers.config import OptimizerConfig
from atmem_trainers.data.batching import build_batches
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.samples import Sample
from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.sft import encode_episodes, run_sft_step
from atmem_trainers.synthesis import Demonstration
from atmem_trainers.training.learner import Learner

logger = logging.getLogger(__name__)

PAPER_STEP_COUNT = 21_713
# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first key in the GPU's name applies.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}
# Both keep flash attention, logits only at replies, and the least recomputation that fits.
_BASELINES = {"flat": {"tree": False}, "flat_eager": {"tree": False, "compile": False}}


def check_sft(
    model: PolicyModel,
    episodes: Sequence[Demonstration],
    step_count: int,
    *,
    tiny: bool,
    baselines: bool,
) -> dict[str, Any]:
    """Measure speed and memory on `episodes`, and on one sample of the maximum length."""
    learner = Learner(model, OptimizerConfig(), total_steps=1000)
    warm_up_batch, *batches = build_timing_batches(model.encoder, episodes, step_count, tiny=tiny)
    for batch in batches:  # The attention kernels' plans for these shapes are built once.
        run_sft_step(learner, batch)
    tree = measure_throughput(learner, warm_up_batch[:4], batches)
    longest = extend_sample(
        warm_up_batch[0], 2 * len(warm_up_batch[0]) if tiny else model.config.max_length
    )
    report = {
        "mean_sample_tokens": round(fmean(len(sample) for batch in batches for sample in batch)),
        "tree": tree,
        "longest": {"tokens": len(longest)}
        | measure_throughput(learner, warm_up_batch[:1], [[longest]]),
        f"hours_for_{PAPER_STEP_COUNT}_steps": round(
            PAPER_STEP_COUNT / tree["samples_per_second"] / 3600, 2
        ),
    }
    for name, config_overrides in _BASELINES.items() if baselines else ():
        flat = report[name] = measure_throughput(
            learner, warm_up_batch[:4], batches, **config_overrides
        )
        report[f"speedup_over_{name}"] = round(flat["seconds"] / tree["seconds"], 2)
    return report


def build_timing_batches(
    encoder: SampleEncoder, episodes: Sequence[Demonstration], step_count: int, *, tiny: bool
) -> list[list[Sample]]:
    """Return a warm-up batch, followed by the `step_count` batches to time."""
    samples = list(encode_episodes(encoder, episodes).values())
    return build_batches(samples, 4 if tiny else 32, 8, (0,))[: step_count + 1]


def measure_throughput(
    learner: Learner,
    warm_up_batch: Sequence[Sample],
    batches: Sequence[Sequence[Sample]],
    **config_overrides: Any,
) -> dict[str, Any]:
    """Time training on `batches` with `config_overrides`, starting with an empty vision cache."""
    model, config = learner.model, learner.model.config
    is_gpu = model.device.type == "cuda"
    model.config = config.model_copy(update=config_overrides)
    run_sft_step(learner, warm_up_batch)
    model.vision_cache.clear()
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    start_time = _read_synchronized_clock(is_gpu)
    step_stats = [
        run_sft_step(learner, *batches[index : index + 2]).compute_stats
        for index in range(len(batches))
    ]
    seconds = _read_synchronized_clock(is_gpu) - start_time
    model.config = config
    tflops = sum(stats.flops for stats in step_stats) / seconds / 1e12
    gpu_name = torch.cuda.get_device_name() if is_gpu else ""
    peak_tflops = next(
        (peak_tflops for name, peak_tflops in _PEAK_TFLOPS.items() if name in gpu_name), None
    )
    result = {
        "seconds": round(seconds, 3),
        "samples_per_second": round(sum(map(len, batches)) / seconds, 2),
        "tokens_per_second": round(sum(stats.flat_token_count for stats in step_stats) / seconds),
        "computed_tokens_per_second": round(
            sum(stats.token_count for stats in step_stats) / seconds
        ),
        "tflops": round(tflops, 4),
        "flop_utilisation": peak_tflops and round(tflops / peak_tflops, 3),
        "peak_memory_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1) if is_gpu else None,
    }
    logger.info("SFT on %d samples %s: %s", sum(map(len, batches)), config_overrides or "", result)
    return result


def extend_sample(sample: Sample, length: int) -> Sample:
    """Prepend copies of the sample's leading text until it has `length` tokens."""
    added_count = length - len(sample)
    return Sample(
        np.concatenate(
            [np.resize(sample.tokens[: sample.images[0].start], added_count), sample.tokens]
        ),
        np.pad(sample.roles, (added_count, 0)),
        tuple(
            replace(image, start=image.start + added_count, end=image.end + added_count)
            for image in sample.images
        ),
        sample.prompt_length + added_count,
    )


def _read_synchronized_clock(is_gpu: bool) -> float:
    if is_gpu:
        torch.cuda.synchronize()
    return time.perf_counter()
