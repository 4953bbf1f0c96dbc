"""The STR-GRPO part of `train check`: agreement of sampling with training, and speed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from atmem_sdk.agent import EpisodeSettings, ObservationConfig
from atmem_trainers.check.workload import ENVIRONMENT_NAMES, ScriptedEngine, build_scripted_groups
from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.random_models import randomize_adapters
from atmem_trainers.rl.config import ObjectiveConfig, RlOptimizerConfig, StrGrpoConfig
from atmem_trainers.rl.engines.local import LocalEngine
from atmem_trainers.rl.engines.padded import PaddedEngine
from atmem_trainers.rl.engines.protocol import GenerateFunction, RolloutEngine
from atmem_trainers.rl.iteration import StrGrpoTrainer
from atmem_trainers.rl.rollouts import RolloutRunner
from atmem_trainers.training.learner import Learner

# The mean difference in logprobs, in nats, that rounding explains.
_MISMATCH_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.05}


class _MergedPaddedEngine(PaddedEngine):
    """A padded engine with merged adapters, because `generate` is bound by kernel launches."""

    @contextmanager
    def serve_weights(self, learner: Learner) -> Iterator[GenerateFunction]:
        with ExitStack() as stack:
            for layer in learner.model.modules():
                if isinstance(layer, LoraLayer):
                    layer.merge()
                    stack.callback(layer.unmerge)
            yield stack.enter_context(super().serve_weights(learner))


@dataclass(frozen=True)
class IterationBenchmark:
    """Runs the first `max_steps` steps of DataScope episodes, all in one batch."""

    learner: Learner
    group_count: int
    group_size: int
    max_steps: int
    sight: ObservationConfig

    def measure_mismatch(
        self, engine: RolloutEngine, temperature: float, max_reply_tokens: int
    ) -> float:
        """Return the mean absolute difference between sampled and recomputed logprobs."""
        model = self.learner.model
        plans, _ = build_scripted_groups(
            ENVIRONMENT_NAMES[: self.group_count], self.group_size, EpisodeSettings()
        )
        with engine.serve_weights(self.learner) as generate:
            rollouts = self._create_rollout_runner(max_reply_tokens).run_rollouts(plans, generate)
        steps = [step for rollout in rollouts for step in rollout.steps]
        samples = [
            model.encoder.append_reply_tokens(prompt, completion.tokens)
            for prompt, completion in steps
        ]
        recomputed = model.compute_logprobs(
            samples, temperature=temperature, banned_ids=model.encoder.banned_ids
        )
        sampled = torch.tensor(
            [logprob for _, completion in steps for logprob in completion.logprobs]
        )
        return float((torch.cat(recomputed) - sampled).abs().mean())

    def time_iteration(self, *, is_optimized: bool) -> dict[str, float]:
        """Time one iteration. The unoptimized one uses padded `generate` and flat packing."""
        model, original_config = self.learner.model, self.learner.model.config
        plans, scripts = build_scripted_groups(
            ENVIRONMENT_NAMES[: self.group_count], self.group_size, EpisodeSettings()
        )
        local_engine = LocalEngine(1.0)
        engine = ScriptedEngine(local_engine if is_optimized else _MergedPaddedEngine(1.0), scripts)
        # The paper's reward gives advantages even to truncated episodes, so no group is skipped.
        objective = ObjectiveConfig(paper=True)
        config = StrGrpoConfig(
            output=Path(), model=original_config, iterations=1, objective=objective
        )
        model.vision_cache.clear()
        initial_encoded_count = model.vision_cache.encoded_count
        model.config = original_config.model_copy(update={"tree": is_optimized})
        try:
            metrics = StrGrpoTrainer(
                config, self.learner, engine, self._create_rollout_runner(1024)
            ).run_iteration(plans)
        finally:
            model.config = original_config
        reported_prefixes = ("seconds/", "steps/", "episodes/", "train/groups", "train/tokens")
        decode_metrics = (
            {
                "decode_ms_per_token": 1000
                * local_engine.stats.seconds
                / local_engine.stats.step_count
            }
            if is_optimized
            else {}
        )
        return {
            **decode_metrics,
            "seconds": metrics["seconds/rollouts"] + metrics["seconds/update"],
            **{
                name: value for name, value in metrics.items() if name.startswith(reported_prefixes)
            },
            "distinct_screenshots": model.vision_cache.encoded_count - initial_encoded_count,
        }

    def _create_rollout_runner(self, max_reply_tokens: int) -> RolloutRunner:
        model, parallel = self.learner.model, self.group_count * self.group_size
        settings = EpisodeSettings(max_steps=self.max_steps)
        return RolloutRunner(
            model.encoder, self.sight, settings, parallel, max_reply_tokens, model.config.max_length
        )


def check_str_grpo(model: PolicyModel, tiny: bool) -> dict[str, Any]:
    """Check and time a short iteration on screenshots. This modifies the weights of `model`."""
    randomize_adapters(model)
    learner = Learner(model, RlOptimizerConfig(), total_steps=3)
    sight = ObservationConfig(text=False, screenshot=True, max_side=128 if tiny else None)
    benchmark = IterationBenchmark(
        learner,
        group_count=1,
        group_size=2 if tiny else 16,
        max_steps=2 if tiny else 6,
        sight=sight,
    )
    mismatch = replace(benchmark, max_steps=2).measure_mismatch(
        LocalEngine(0.8), 0.8, max_reply_tokens=16
    )
    if not tiny:
        replace(benchmark, max_steps=2).time_iteration(
            is_optimized=True
        )  # Compiles what the timed runs need.
    optimized, padded = (
        benchmark.time_iteration(is_optimized=True),
        benchmark.time_iteration(is_optimized=False),
    )
    return {
        "passed": mismatch < _MISMATCH_TOLERANCE[model.dtype],
        "logprob_mismatch": mismatch,
        "iteration": optimized,
        "padded_and_flat": padded,
        "speed_up": padded["seconds"] / optimized["seconds"],
    }
