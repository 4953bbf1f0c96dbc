"""The STR-GRPO training loop, with checkpoints and metrics."""

import logging
from contextlib import suppress
from pathlib import Path

import torch
from transformers.utils.hub import cached_file

from atmem_sdk.agent.settings import ServingConfig
from atmem_trainers import distributed
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.model import PolicyModel, load_model
from atmem_trainers.rl.config import StrGrpoConfig
from atmem_trainers.rl.engines.local import LocalEngine
from atmem_trainers.rl.engines.padded import PaddedEngine
from atmem_trainers.rl.engines.protocol import RolloutEngine
from atmem_trainers.rl.engines.vllm import VllmEngine
from atmem_trainers.rl.environments import EnvironmentFactory, create_environment_factory
from atmem_trainers.rl.groups import plan_groups
from atmem_trainers.rl.iteration import StrGrpoTrainer
from atmem_trainers.rl.rollouts import RolloutRunner
from atmem_trainers.training.checkpoints import CheckpointStore
from atmem_trainers.training.learner import Learner
from atmem_trainers.training.metrics import MetricsLogger
from atmem_trainers.training.output_directory import lock_output_directory

logger = logging.getLogger(__name__)

# In nats per token. Rounding in bfloat16 causes at most a tenth of this.
_MAX_LOGPROB_MISMATCH = 0.3


def train_str_grpo(config: StrGrpoConfig, open_world: EnvironmentFactory | None = None) -> Path:
    """Train with STR-GRPO, resuming from the newest checkpoint in `config.output` if one exists.

    Args:
        config: The run's config.
        open_world: Creates an environment from a seed, instead of `config.environments`. Equal
            seeds must give separate environments in equal states.

    Returns:
        The directory of the trained Hugging Face model.

    Raises:
        TrainingError: The model or the environments are unusable, the output directory belongs to
            another run, or the sampled logprobs do not match the model.
        EndpointError: A vLLM server failed.
    """
    episode_count = config.rollouts.groups * config.rollouts.group_size
    parallel_count = min(episode_count, config.rollouts.parallel * distributed.get_world_size())
    with suppress(OSError):  # The file is absent, or `load_model` reports the error.
        serving_path = cached_file(config.model.name, ServingConfig.FILENAME)
        config = (
            config.with_serving_defaults(ServingConfig.from_file(Path(serving_path)))
            if serving_path
            else config
        )
    with lock_output_directory(config.output):
        return _run_training(
            config, open_world or create_environment_factory(config.environments, parallel_count)
        )


def _run_training(config: StrGrpoConfig, open_world: EnvironmentFactory) -> Path:
    checkpoints = CheckpointStore(config)
    trainer = create_trainer(config, load_model(config.model, config.seed))
    completed_count = checkpoints.restore_latest(trainer.learner)
    if completed_count > config.iterations:
        raise TrainingError(
            f"iterations: the run in {config.output} has already completed {completed_count}."
        )
    with MetricsLogger(
        config.output,
        total_steps=config.iterations,
        start_step=completed_count,
        description="STR-GRPO",
    ) as metrics_logger:
        for iteration in range(completed_count + 1, config.iterations + 1):
            metrics = trainer.run_iteration(plan_groups(config, open_world, iteration))
            metrics_logger.log_step(iteration, metrics)
            _check_logprob_mismatch(metrics.get("train/mismatch", 0))
            if iteration % config.checkpoint_every == 0 or iteration == config.iterations:
                checkpoints.save_checkpoint(trainer.learner, iteration)
    if not trainer.learner.step_count:
        logger.warning(
            "No group had an advantage, so the result is %s unchanged. All episodes of each task "
            "had the same reward: run more SFT, or choose tasks that the model passes only "
            "sometimes.",
            config.model.name,
        )
    trainer.learner.weights.export(config.output / "model", config.sight, config.settings)
    return config.output / "model"


def create_trainer(config: StrGrpoConfig, model: PolicyModel) -> StrGrpoTrainer:
    """Create the trainer of `model`, for a caller that runs the iterations itself."""
    rollouts = config.rollouts
    model.vision_cache.reset_capacity(int(rollouts.screenshot_cache_gb * 1e9))
    rollout_runner = RolloutRunner(
        model.encoder,
        config.sight,
        config.settings,
        rollouts.parallel,
        rollouts.max_reply_tokens,
        model.config.max_length,
    )
    reference_model = None
    if config.objective.kl:
        reference_model = load_model(config.model.model_copy(update={"lora": None}))
        reference_model.vision_cache = model.vision_cache
    learner = Learner(model, config.optimizer, config.iterations * config.objective.updates)
    return StrGrpoTrainer(
        config, learner, _create_engine(config, model), rollout_runner, reference_model
    )


def _create_engine(config: StrGrpoConfig, model: PolicyModel) -> RolloutEngine:
    temperature = config.rollouts.temperature
    if config.vllm:
        return VllmEngine(config.vllm, temperature, config.output / "vllm")
    # On a GPU, the slot cache uses flash attention, which does not support float32.
    supports_slot_cache = model.supports_packing and (
        model.device.type == "cpu" or model.dtype == torch.bfloat16
    )
    return LocalEngine(temperature) if supports_slot_cache else PaddedEngine(temperature)


def _check_logprob_mismatch(mismatch: float) -> None:
    if mismatch > _MAX_LOGPROB_MISMATCH:
        raise TrainingError(
            f"Sampled and recomputed logprobs differ by {mismatch:.2f} per token, so the rollouts "
            "did not come from the model that is being trained, and this iteration is not saved. "
            "A vLLM server must serve model.name, with --logprobs-mode processed_logprobs."
        )
