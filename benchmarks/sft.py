"""An SFT epoch on a CPU, against TRL's SFTTrainer with the same model, batches and optimizer.

Needs `pip install trl`. A tiny run uses this trainer without prefix sharing as the baseline.
"""

from pathlib import Path
from statistics import fmean

import numpy as np

from atmem_trainers.check.report import build_tokenizer_corpus
from atmem_trainers.config import ModelConfig, OptimizerConfig
from atmem_trainers.data.batching import build_batches
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.samples import Sample
from atmem_trainers.modeling.model import load_model
from atmem_trainers.sft import encode_episodes, run_sft_step
from atmem_trainers.synthesis import synthesize
from atmem_trainers.training.learner import Learner
from benchmarks.context import BenchmarkContext, Metrics
from benchmarks.reduced_model import save_reduced_model
from benchmarks.time_slicing import ResourceMeter, SlicedJob, run_round_robin

OPTIMIZER = OptimizerConfig(learning_rate=1e-4, warmup=0, schedule="constant")
SIMPLEST_TRL_SETTING = "One row a pass"
TRL_SETTINGS: dict[str, Metrics] = {
    SIMPLEST_TRL_SETTING: {},
    "One row a pass, logits at every token": {"compute_all_logits": True},
    "One row a pass, layers compiled": {"compile_layers": True},
    "One row a pass, checkpointed": {"activation_checkpointing": True},
    "Padded rows of 2, sorted by length": {"per_device_train_batch_size": 2},
    "Padding-free rows of 2": {"per_device_train_batch_size": 2, "padding_free": True},
    "Packed to 4,096 tokens": {"packing": True, "max_length": 4096},
}
_RUN_EPOCH = f"{__name__}:run_epoch"
_TRIAL_SAMPLE_COUNT = 6


def measure_sft(context: BenchmarkContext) -> Metrics:
    """Try each TRL setting on a few samples, and then time a whole epoch with the fastest.

    The simplest setting also runs the epoch, because the compiler inflates TRL's memory usage.
    """
    episodes = list(synthesize(context.scale_count(6, 1), seed=7, levels=["V1"]))
    model_directory = save_reduced_model(context, build_tokenizer_corpus(episodes))
    encoded = encode_episodes(SampleEncoder.load(str(model_directory)), episodes).values()
    samples_by_episode = [steps[: context.scale_count(len(steps), 3)] for steps in encoded]
    batches = build_batches(samples_by_episode, 32, 8, (7,))
    samples = [sample for batch in batches for sample in batch]
    if context.is_tiny:
        trial_metrics = {}
        jobs = {"Flat rows, not TRL": SlicedJob(_RUN_EPOCH, (model_directory, batches, False))}
    else:
        trial_batch = samples[:: len(samples) // _TRIAL_SAMPLE_COUNT][:_TRIAL_SAMPLE_COUNT]
        trial_metrics = run_round_robin(
            {name: _create_trl_job(model_directory, [trial_batch], name) for name in TRL_SETTINGS}
        )
        fastest_setting = min(trial_metrics, key=lambda name: trial_metrics[name]["seconds"])
        jobs = {
            name: _create_trl_job(model_directory, batches, name)._replace(slices_per_round=3)
            for name in (fastest_setting, SIMPLEST_TRL_SETTING)
        }
    epoch_metrics = run_round_robin(
        {"ours": SlicedJob(_RUN_EPOCH, (model_directory, batches, True)), **jobs}
    )
    return {
        "episodes": len(episodes),
        "steps": len(samples),
        "batches": len(batches),
        "mean_tokens": fmean(map(len, samples)),
        "longest": max(map(len, samples)),
        "trial": trial_metrics,
        "ours": epoch_metrics.pop("ours"),
        "peers": epoch_metrics,
    }


def run_epoch(model_directory: Path, batches: list[list[Sample]], use_prefix_tree: bool) -> Metrics:
    model = load_model(ModelConfig(name=str(model_directory), tree=use_prefix_tree))
    meter = ResourceMeter()
    learner = Learner(model, OPTIMIZER, len(batches))
    reports = [run_sft_step(learner, batch) for batch in batches]
    computed_token_count = sum(report.compute_stats.token_count for report in reports)
    total_token_count = sum(report.compute_stats.flat_token_count for report in reports)
    return meter.read_usage() | {
        "loss": fmean(report.loss for report in reports),
        "computed_share": computed_token_count / total_token_count,
    }


def _create_trl_job(
    model_directory: Path, batches: list[list[Sample]], setting_name: str
) -> SlicedJob:
    row_batches = [list(map(_convert_to_row, sorted(batch, key=len))) for batch in batches]
    settings = TRL_SETTINGS[setting_name] | {"learning_rate": OPTIMIZER.learning_rate}
    return SlicedJob("benchmarks.sft_trl:run_epoch", (model_directory, row_batches, settings))


def _convert_to_row(sample: Sample) -> dict[str, list[int]]:
    labels = np.where(sample.roles, sample.tokens, -100)
    return {"input_ids": sample.tokens.tolist(), "labels": labels.tolist()}
