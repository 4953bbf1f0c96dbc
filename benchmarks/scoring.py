"""Evaluates a trained model on the simulated phone, for `pretrained` and `from_scratch`."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean

from atmem_datascope.environment import open_environment
from atmem_sdk.agent import EpisodeSettings, ObservationConfig
from atmem_trainers.config import ModelConfig
from atmem_trainers.modeling.model import load_model
from atmem_trainers.rl.engines.local import BatchGenerator
from atmem_trainers.rl.groups import compute_rollout_metrics
from atmem_trainers.rl.rollouts import EpisodePlan, RolloutRunner

_PRINTED_PREFIXES = ("success", "memory/episodes", "memory/valid", "steps/refused", "episodes/left")


def evaluate_model(
    config: ModelConfig,
    suites: Mapping[str, Sequence[str]],
    *,
    instance_count: int,
    is_memory_enabled: bool,
    settings: EpisodeSettings,
    max_reply_tokens: int,
) -> None:
    """Print the metrics of each suite, at temperature 0.2, on seeds from 0 and with no guard.

    As in training, a refused reply counts as a step.
    """
    model = load_model(config)
    environments, indexes_by_group = [], defaultdict(list)
    for suite, names in suites.items():
        for name in names:
            for seed in range(instance_count):
                environment = open_environment(name, seed=seed)
                kind = "need memory" if environment.world.recipe.needs_memory else "need none"
                indexes_by_group[f"{suite}, {kind}"].append(len(environments))
                environments.append(environment)
    plans = [
        EpisodePlan(0, partial(environments.__getitem__, index), is_memory_enabled, index)
        for index in range(len(environments))
    ]
    runner = RolloutRunner(
        model.encoder,
        ObservationConfig(),
        settings,
        len(plans),
        max_reply_tokens,
        config.max_length,
    )
    rollouts = runner.run_rollouts(plans, BatchGenerator(model, temperature=0.2).generate)
    for group, indexes in indexes_by_group.items():
        measures = [environments[index].measures() for index in indexes]
        metrics = compute_rollout_metrics([rollouts[index].outcome for index in indexes])
        print_metrics(
            model=config.name,
            tasks=group,
            n=len(indexes),
            **select_metrics(metrics, _PRINTED_PREFIXES),
            s_prog=fmean(measure.s_prog for measure in measures),
            s_scope=fmean(measure.s_scope for measure in measures),
        )


def select_metrics(metrics: Mapping[str, float], prefixes: tuple[str, ...]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if name.startswith(prefixes)}


def print_metrics(**metrics: object) -> None:
    """Print `metrics` as one line of JSON, with floats rounded to four decimal places."""
    rounded = {
        name: round(value, 4) if isinstance(value, float) else value
        for name, value in metrics.items()
    }
    print(json.dumps(rounded), flush=True)
