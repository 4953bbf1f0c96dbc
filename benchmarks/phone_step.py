"""Step latency of the simulated phone and of MiniWoB in Chromium, measured in the same run.

A step is an action and the following observation. Both environments replay the actions of their
scripted policy, and neither the policy nor the environment's startup is timed. Each round uses a
new seed, so the phone's text caches contain only entries from other data.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

from atmem_datascope.evaluation import suite
from atmem_sdk import Memory
from atmem_sdk.agent import Action, EpisodeSettings, open_environment, run_episode
from atmem_sdk.agent.policy import load_policy_factory
from atmem_sdk.agent.prompt import encode_png
from benchmarks.context import BenchmarkContext, Metrics
from benchmarks.timing import summarize_durations

ROUND_COUNT = 4
MINIWOB_TASK = "miniwob:social-media-all"
OBSERVATION_KINDS = ("text", "screenshot", "screenshot as PNG")


def record_actions(task: str, policy_name: str, seed: int) -> list[Action]:
    with closing(open_environment(task, seed=seed)) as environment, Memory(":memory:") as memory:
        settings = EpisodeSettings(max_steps=1000)
        policy = load_policy_factory(policy_name)(environment, settings)
        trajectory = run_episode(environment, policy, memory.task("task"), settings=settings)
    assert trajectory.success, task
    return [step.action for step in trajectory.steps[:-1] if step.action]


def time_steps(task: str, seed: int, actions: Sequence[Action], kind: str) -> list[float]:
    durations = []
    with closing(open_environment(task, seed=seed)) as environment:
        environment.observe(screenshot=kind != "text")
        for action in actions:
            start_time = time.perf_counter()
            environment.act(action)
            screen = environment.observe(screenshot=kind != "text")
            if screen.screenshot and kind == "screenshot as PNG":
                encode_png(screen.screenshot, screen.size)
            durations.append(time.perf_counter() - start_time)
        assert environment.score() == 1, task
    return durations


def measure_phone_steps(context: BenchmarkContext) -> Metrics:
    durations: dict[str, dict[str, list[float]]] = {
        kind: defaultdict(list) for kind in OBSERVATION_KINDS
    }
    for seed in range(context.scale_count(ROUND_COUNT, 1)):
        groups = {
            f"phone {level}": suite(levels=[level])[seed::ROUND_COUNT] for level in ("V1", "V3")
        }
        for group, tasks in (groups | {"MiniWoB": [MINIWOB_TASK]}).items():
            for task in tasks[: context.scale_count(len(tasks), 1)]:
                actions = record_actions(
                    task, "social-media" if task == MINIWOB_TASK else "reference", seed
                )
                for kind in OBSERVATION_KINDS:
                    durations[kind][group] += time_steps(task, seed, actions, kind)
    return {
        kind: {
            group: summarize_durations(group_durations) | {"steps": len(group_durations)}
            for group, group_durations in groups.items()
        }
        for kind, groups in durations.items()
    }
