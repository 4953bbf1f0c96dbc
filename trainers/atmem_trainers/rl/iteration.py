"""One iteration of STR-GRPO: run the rollouts, compute the advantages, and update the model."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from atmem_trainers import distributed
from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.rl.config import StrGrpoConfig
from atmem_trainers.rl.engines.protocol import RolloutEngine
from atmem_trainers.rl.groups import compute_advantages, compute_rollout_metrics
from atmem_trainers.rl.objective import ClippedObjective, Experience
from atmem_trainers.rl.rollouts import EpisodePlan, Rollout, RolloutRunner
from atmem_trainers.training.learner import Learner


@dataclass(frozen=True)
class StrGrpoTrainer:
    """The components of a run. `reference_model` is the initial model, for the KL penalty."""

    config: StrGrpoConfig
    learner: Learner
    engine: RolloutEngine
    rollout_runner: RolloutRunner
    reference_model: PolicyModel | None = None

    def run_iteration(self, plans: Sequence[EpisodePlan]) -> dict[str, float]:
        """Train on the episodes of `plans`, and return the metrics. Every process must call it."""
        start_time = time.perf_counter()
        # Each rank runs a contiguous range, because adjacent episodes share the most tokens.
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        rank_slice = slice(len(plans) * rank // world_size, len(plans) * (rank + 1) // world_size)
        with self.engine.serve_weights(self.learner) as generate:
            rollouts = self.rollout_runner.run_rollouts(plans[rank_slice], generate)
        outcomes_by_rank = distributed.gather_values([rollout.outcome for rollout in rollouts])
        outcomes = list(chain.from_iterable(outcomes_by_rank))
        rollout_end_time = time.perf_counter()

        advantages = compute_advantages(outcomes, self.config.objective)
        trained_groups = sorted(
            {
                outcome.group
                for outcome, advantage in zip(outcomes, advantages, strict=True)
                if advantage
            }
        )
        update_count = min(self.config.objective.updates, len(trained_groups))
        reports = []
        for update_index in range(update_count):
            update_groups = trained_groups[update_index::update_count]
            episodes = [
                (rollout, advantage)
                for rollout, advantage in zip(rollouts, advantages[rank_slice], strict=True)
                if rollout.outcome.group in update_groups
            ]
            reports.append(self._update_policy(episodes))

        return {
            **compute_rollout_metrics(outcomes),
            "train/groups": len(trained_groups),
            **_compute_training_metrics(reports),
            "seconds/rollouts": rollout_end_time - start_time,
            "seconds/update": time.perf_counter() - rollout_end_time,
        }

    def _update_policy(self, episodes: Sequence[tuple[Rollout, float]]) -> dict[str, float]:
        encoder = self.learner.model.encoder
        experiences = [
            Experience(
                encoder.append_reply_tokens(prompt, completion.tokens),
                completion.logprobs,
                advantage,
                rollout.outcome.memory_on,
            )
            for rollout, advantage in episodes
            for prompt, completion in rollout.steps
        ]
        samples = [experience.sample for experience in experiences]
        temperature, banned_ids = self.config.rollouts.temperature, encoder.banned_ids
        reference_logprobs = None
        if self.reference_model:
            reference_logprobs = self.reference_model.compute_logprobs(
                samples, temperature=temperature, banned_ids=banned_ids
            )
        objective = ClippedObjective(experiences, self.config.objective, reference_logprobs)
        report = self.learner.step(
            samples,
            objective,
            objective.token_count,
            temperature=temperature,
            banned_ids=banned_ids,
        )
        sums = objective.get_metric_sums() | {
            "tokens": report.compute_stats.token_count,
            "flat": report.compute_stats.flat_token_count,
        }
        all_sums = distributed.gather_values(sums)
        totals = {name: sum(rank_sums[name] for rank_sums in all_sums) for name in sums}
        return totals | {"grad_norm": report.grad_norm}


def _compute_training_metrics(reports: list[dict[str, float]]) -> dict[str, float]:
    if not reports:
        return {}
    sums = {name: sum(report[name] for report in reports) for name in reports[0]}
    return {
        # Only the first update runs on the weights that sampled the rollouts.
        "train/mismatch": reports[0]["drift"] / reports[0]["trained"],
        "train/clipped": sums["clipped"] / sums["trained"],
        "train/kl": sums["kl"] / sums["trained"],
        "train/grad_norm": sums["grad_norm"] / len(reports),
        "train/tokens": sums["tokens"],
        "train/flat_tokens": sums["flat"],
    }
