"""Evaluation of a model on held-out instances, with memory on and with memory off."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from atmem_sdk.agent import ObservationConfig
from atmem_trainers.ablation.instances import MAX_REPLY_TOKENS, SETTINGS, open_instance
from atmem_trainers.ablation.results import ScoredEpisode
from atmem_trainers.ablation.stages import build_model_config
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.model import load_model
from atmem_trainers.rl.engines.local import BatchGenerator
from atmem_trainers.rl.rollouts import EpisodePlan, RolloutRunner

_PARALLEL_EPISODES = 192


def score_model(model_directory: Path, seeds: Sequence[int]) -> list[ScoredEpisode]:
    """Run each seed at temperature 1, because greedy decoding would turn a 49% rate into 0%."""
    model = load_model(build_model_config(model_directory))
    plans = [
        EpisodePlan(seed, partial(open_instance, seed), memory_on, seed)
        for memory_on in (True, False)
        for seed in seeds
    ]
    rollout_runner = RolloutRunner(
        model.encoder,
        ObservationConfig(),
        SETTINGS,
        _PARALLEL_EPISODES,
        MAX_REPLY_TOKENS,
        model.config.max_length,
    )
    episodes = []
    for rollout in rollout_runner.run_rollouts(
        plans, BatchGenerator(model, temperature=1).generate
    ):
        outcome = rollout.outcome
        if outcome.error:
            raise TrainingError(f"Instance {outcome.group} could not be scored: {outcome.error}")
        recipe = open_instance(outcome.group).world.recipe
        episodes.append(
            ScoredEpisode(
                recipe.name,
                outcome.group,
                recipe.needs_memory,
                outcome.memory_on,
                success=outcome.success == 1,
                used_memory=outcome.active_step_count > 0,
            )
        )
    return episodes
