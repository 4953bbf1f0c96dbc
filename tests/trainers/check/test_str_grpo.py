from dataclasses import replace

from atmem_sdk.agent import ObservationConfig
from atmem_trainers.check.str_grpo import IterationBenchmark
from atmem_trainers.check.workload import iter_workload_texts
from atmem_trainers.random_models import random_model
from atmem_trainers.rl.config import RlOptimizerConfig
from atmem_trainers.rl.engines.local import LocalEngine
from atmem_trainers.training.learner import Learner


def test_both_engines_run_the_same_episodes_and_a_mismatch_is_detected():
    learner = Learner(random_model("tiny-text", iter_workload_texts()), RlOptimizerConfig(), 2)
    benchmark = IterationBenchmark(
        learner, group_count=1, group_size=2, max_steps=3, sight=ObservationConfig()
    )
    optimized, flat = (
        benchmark.time_iteration(is_optimized=True),
        benchmark.time_iteration(is_optimized=False),
    )
    for name in ("steps/prompt_tokens", "steps/reply_tokens", "episodes/steps", "train/groups"):
        assert optimized[name] == flat[name] > 0
    assert optimized["steps/refused"] == 0
    assert optimized["train/tokens"] < flat["train/tokens"] / 2

    one_step = replace(benchmark, max_steps=1)
    assert (
        one_step.measure_mismatch(LocalEngine(1), 1, 4)
        < 1e-4
        < one_step.measure_mismatch(LocalEngine(0.2), 1, 4)
    )
