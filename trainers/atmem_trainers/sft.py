"""Supervised fine-tuning on a dataset of verified episodes."""

import logging
import time
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from atmem_trainers import distributed
from atmem_trainers.config import SftConfig
from atmem_trainers.data.batching import build_batches, get_rank_shard
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.samples import Sample, TokenRole
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.model import PolicyModel, load_model
from atmem_trainers.synthesis import Dataset, Demonstration
from atmem_trainers.training.checkpoints import CheckpointStore
from atmem_trainers.training.learner import Learner, StepReport
from atmem_trainers.training.metrics import MetricsLogger
from atmem_trainers.training.output_directory import lock_output_directory

logger = logging.getLogger(__name__)


def train_sft(config: SftConfig) -> Path:
    """Fine-tune a model, resuming from the newest checkpoint in `config.output` if one exists.

    Args:
        config: The run's config.

    Returns:
        The directory of the trained Hugging Face model.

    Raises:
        TrainingError: The model cannot be loaded, a step is too long, the output directory belongs
            to another run, or the loss is not finite.
        AtmemError: The dataset or a checkpoint cannot be read.
    """
    dataset = Dataset(config.data)
    with lock_output_directory(config.output):
        return _run_training(config, dataset)


def _run_training(config: SftConfig, dataset: Dataset) -> Path:
    checkpoints = CheckpointStore(config, dataset.compute_fingerprint())
    model = load_model(config.model, config.seed)
    train_episodes = _encode_within_max_length(model, dataset.episodes("train"), config.skip_long)
    validation_episodes = _encode_within_max_length(
        model, dataset.episodes("validation"), config.skip_long
    )
    # An epoch has at least one step, so `max_steps` epochs are enough to reach `max_steps`.
    all_batches = (
        batch
        for epoch in range(config.epochs or config.max_steps or 1)
        for batch in build_batches(
            train_episodes, config.batch_size, config.run_length, (config.seed, epoch)
        )
    )
    batches = list(islice(all_batches, config.max_steps))
    if not batches:
        raise TrainingError(f"{config.data} has no step to train on in its train split.")
    learner = Learner(model, config.optimizer, len(batches))
    completed_steps = checkpoints.restore_latest(learner)
    validation_samples = [
        sample
        for batch in build_batches(
            validation_episodes, config.held_out_steps, config.run_length, (0,)
        )[:1]
        for sample in batch
    ]
    with MetricsLogger(
        config.output, total_steps=len(batches), start_step=completed_steps, description="SFT"
    ) as metrics_logger:
        for step in range(completed_steps + 1, len(batches) + 1):
            start_time = time.perf_counter()
            report = run_sft_step(learner, *batches[step - 1 : step + 1])
            metrics = _compute_step_metrics(report, time.perf_counter() - start_time)
            is_last_step = step == len(batches)
            if validation_samples and (is_last_step or step % config.evaluate_every == 0):
                metrics = (
                    {"loss": report.loss}
                    | compute_held_out_losses(model, validation_samples)
                    | metrics
                )
            metrics_logger.log_step(step, metrics)
            if is_last_step or step % config.checkpoint_every == 0:
                checkpoints.save_checkpoint(learner, step)
    learner.weights.export(config.output / "model", dataset.sight, dataset.settings)
    return config.output / "model"


def encode_episodes(
    encoder: SampleEncoder, episodes: Iterable[Demonstration]
) -> dict[str, list[Sample]]:
    """Return each episode's samples by episode ID, omitting steps whose `train` is false."""
    return {
        episode.id: [
            encoder.append_reply_text(encoder.encode_prompt(step.prompt.messages()), step.reply)
            for step in episode.steps
            if step.train
        ]
        for episode in episodes
    }


def run_sft_step(
    learner: Learner, batch: Sequence[Sample], next_batch: Sequence[Sample] = ()
) -> StepReport:
    """Take a step on the mean loss per reply token of `batch`, and prefetch for `next_batch`."""
    shard = get_rank_shard(batch)
    learner.model.prefetch_images(shard, get_rank_shard(next_batch))
    token_count = sum(len(sample.reply_tokens) for sample in shard)
    return learner.step(shard, lambda _, logprobs: -logprobs.sum(), token_count)


def compute_held_out_losses(model: PolicyModel, samples: Sequence[Sample]) -> dict[str, float]:
    """Return the mean loss per reply token, overall and for each role that occurs."""
    shard = get_rank_shard(samples)
    rank_sums = np.zeros((2, len(TokenRole)))
    for sample, logprobs in zip(shard, model.compute_logprobs(shard), strict=True):
        rank_sums[0] -= np.bincount(sample.reply_roles, logprobs.numpy(), len(TokenRole))
        rank_sums[1] += np.bincount(sample.reply_roles, minlength=len(TokenRole))
    losses, counts = np.sum(distributed.gather_values(rank_sums), axis=0)
    by_role = {
        f"held_out/{role.name.lower()}": losses[role] / counts[role]
        for role in TokenRole
        if counts[role]
    }
    return {"held_out/loss": losses.sum() / counts.sum()} | by_role


def _encode_within_max_length(
    model: PolicyModel, split: Iterable[Demonstration], skip_long: bool
) -> list[list[Sample]]:
    episodes, max_length = encode_episodes(model.encoder, split), model.config.max_length
    oversized = [
        (len(sample), episode_id)
        for episode_id, samples in episodes.items()
        for sample in samples
        if len(sample) > max_length
    ]
    if oversized:
        longest_length, episode_id = max(oversized)
        message = (
            f"{len(oversized):,} of {sum(map(len, episodes.values())):,} steps are over "
            f"model.max_length ({max_length:,}). The longest has {longest_length:,} tokens, "
            f"in {episode_id}."
        )
        if not skip_long:
            raise TrainingError(
                f"{message} Steps are never truncated: raise the limit, or set skip_long."
            )
        logger.warning("%s They are skipped.", message)
    return [
        [sample for sample in samples if len(sample) <= max_length] for samples in episodes.values()
    ]


def _compute_step_metrics(report: StepReport, seconds: float) -> dict[str, float]:
    rank_stats = distributed.gather_values(report.compute_stats)
    token_count, flat_token_count = (
        sum(stats.token_count for stats in rank_stats),
        sum(stats.flat_token_count for stats in rank_stats),
    )
    return {
        "loss": report.loss,
        "tokens_per_second": flat_token_count / seconds,
        "computed_share": token_count / flat_token_count,
        "grad_norm": report.grad_norm,
        "learning_rate": report.learning_rate,
    }
