"""The episode plans of an iteration, and the advantages and metrics of their outcomes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean

from atmem_trainers.errors import TrainingError
from atmem_trainers.rl.advantages import group_advantages
from atmem_trainers.rl.config import ObjectiveConfig, StrGrpoConfig
from atmem_trainers.rl.environments import EnvironmentFactory
from atmem_trainers.rl.rollouts import EpisodeOutcome, EpisodePlan, derive_seed


def plan_groups(
    config: StrGrpoConfig, open_world: EnvironmentFactory, iteration: int
) -> list[EpisodePlan]:
    """Plan every episode of `iteration`. The result is equal on every rank and after a resume."""
    group_size = config.rollouts.group_size
    return [
        EpisodePlan(
            group,
            partial(open_world, derive_seed(config.seed, iteration, group)),
            memory_on=member < group_size // 2 or not config.objective.paired,
            seed=derive_seed(config.seed, iteration, group, member),
        )
        for group in range(config.rollouts.groups)
        for member in range(group_size)
    ]


def compute_advantages(
    outcomes: Sequence[EpisodeOutcome], objective: ObjectiveConfig
) -> list[float]:
    """Return one advantage per episode. An episode with an error gets 0 and affects no other.

    Raises:
        TrainingError: Every episode has an error, or the goals in a group differ.
    """
    groups: dict[int, dict[int, EpisodeOutcome]] = defaultdict(dict)
    for index, outcome in enumerate(outcomes):
        if not outcome.error:
            groups[outcome.group][index] = outcome
    if not groups:
        raise TrainingError(f"Every episode was excluded. The first error: {outcomes[0].error}")
    advantage_by_index: dict[int, float] = {}
    for group in groups.values():
        if len(goals := sorted({outcome.goal for outcome in group.values()})) > 1:
            raise TrainingError(
                f"One seed opened environments with different goals, {goals[0]!r} and "
                f"{goals[1]!r}. All episodes of a group must start from the same state."
            )
        values = group_advantages(
            [outcome.success for outcome in group.values()],
            [outcome.memory_on for outcome in group.values()],
            [outcome.active_step_count / outcome.step_count for outcome in group.values()],
            objective.alpha,
            objective.paper,
        )
        advantage_by_index.update(zip(group, values, strict=True))
    return [advantage_by_index.get(index, 0.0) for index in range(len(outcomes))]


def compute_rollout_metrics(outcomes: Sequence[EpisodeOutcome]) -> dict[str, float]:
    """Summarize `outcomes`. Metrics of a memory condition without episodes are omitted."""
    completed = [outcome for outcome in outcomes if not outcome.error]
    memory_on, memory_off = (
        [outcome for outcome in completed if outcome.memory_on == half] for half in (True, False)
    )
    step_count = sum(outcome.step_count for outcome in completed)
    prompt_tokens = sum(outcome.prompt_tokens for outcome in completed)
    metrics = {
        f"success/{name}": fmean(outcome.success for outcome in half)
        for name, half in (("on", memory_on), ("off", memory_off))
        if half
    }
    if memory_on and memory_off:
        metrics["success/gap"] = metrics["success/on"] - metrics["success/off"]
    if memory_on:
        metrics["memory/episodes"] = fmean(outcome.active_step_count > 0 for outcome in memory_on)
        metrics["memory/steps"] = fmean(
            outcome.active_step_count / outcome.step_count for outcome in memory_on
        )
    if block_count := sum(outcome.block_count for outcome in memory_on):
        metrics["memory/valid_updates"] = (
            sum(outcome.accepted_block_count for outcome in memory_on) / block_count
        )
    return metrics | {
        "episodes/left_out": len(outcomes) - len(completed),
        "episodes/steps": step_count / len(completed),
        "steps/refused": sum(outcome.refused_step_count for outcome in completed) / step_count,
        "steps/prompt_tokens": prompt_tokens / step_count,
        "steps/reply_tokens": sum(outcome.reply_tokens for outcome in completed) / step_count,
        "steps/cached_share": sum(outcome.cached_tokens for outcome in completed) / prompt_tokens,
    }
