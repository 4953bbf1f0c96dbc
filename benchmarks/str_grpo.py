"""An STR-GRPO iteration on a CPU, against padded `generate` with one flat row per step.

Both run the same DataScope episodes with the same model, and compute the same update.
"""

import time
from pathlib import Path
from typing import Any

from atmem_sdk.agent import ObservationConfig
from atmem_trainers.check.str_grpo import IterationBenchmark
from atmem_trainers.check.workload import ENVIRONMENT_NAMES, iter_workload_texts
from atmem_trainers.config import ModelConfig
from atmem_trainers.modeling.model import load_model
from atmem_trainers.rl.config import RlOptimizerConfig
from atmem_trainers.training.learner import Learner, StepReport
from benchmarks.context import BenchmarkContext, Metrics
from benchmarks.reduced_model import save_reduced_model
from benchmarks.time_slicing import ResourceMeter, SlicedJob, run_round_robin

_RUN_ITERATION = f"{__name__}:run_iteration"


def measure_str_grpo(context: BenchmarkContext) -> Metrics:
    environment_names = ENVIRONMENT_NAMES[: context.scale_count(len(ENVIRONMENT_NAMES), 1)]
    model_directory = save_reduced_model(context, iter_workload_texts(environment_names))
    group_size, max_steps = context.scale_count(16, 2), context.scale_count(100, 3)
    arguments = model_directory, group_size, max_steps
    jobs = {
        "ours": SlicedJob(_RUN_ITERATION, (*arguments, True)),
        "peer": SlicedJob(_RUN_ITERATION, (*arguments, False), slices_per_round=3),
    }
    return {"group_size": group_size, **run_round_robin(jobs)}


def run_iteration(
    model_directory: Path, group_size: int, max_steps: int, is_optimized: bool
) -> Metrics:
    model = load_model(ModelConfig(name=str(model_directory)))
    meter = ResourceMeter()
    learner = _TimedLearner(model, RlOptimizerConfig(), total_steps=1)
    benchmark = IterationBenchmark(learner, 1, group_size, max_steps, ObservationConfig())
    metrics = benchmark.time_iteration(is_optimized=is_optimized)
    return meter.read_usage() | {
        "update_seconds": learner.cpu_seconds,
        "steps": round(group_size * metrics["episodes/steps"]),
        "prompt_tokens": metrics["steps/prompt_tokens"],
        "reply_tokens": metrics["steps/reply_tokens"],
        "cached_share": metrics["steps/cached_share"],
        "trained_tokens": metrics["train/tokens"],
    }


class _TimedLearner(Learner):
    """Sums the CPU time of updates. Wall-clock time would include the other job's time slices."""

    cpu_seconds = 0.0

    def step(self, *args: Any, **kwargs: Any) -> StepReport:
        start_time = time.process_time()
        report = super().step(*args, **kwargs)
        self.cpu_seconds += time.process_time() - start_time
        return report
