"""Scores a model on all of AndroidWorld or MobileWorld, with and without task memory.

export ATMEM_ANDROID_WORLD_URLS=http://localhost:5000,http://localhost:5001
python examples/android_benchmark.py android-world MODEL http://localhost:8000/v1
"""

import os
import sys

from atmem_adapters.android_world import AndroidWorld
from atmem_adapters.devices import Pool
from atmem_adapters.mobile_world import MobileWorld
from atmem_datascope.evaluation import evaluate
from atmem_sdk.agent import ModelPolicy, ObservationConfig


def main(benchmark, model, base_url):
    environment_class = {"android-world": AndroidWorld, "mobile-world": MobileWorld}[benchmark]
    tasks = [f"{benchmark}:{name}" for name in environment_class.tasks()]
    sight = ObservationConfig(text=False, screenshot=True, max_side=1280, coordinates="thousandths")
    api_key = os.environ.get("OPENAI_API_KEY")
    with ModelPolicy(model, base_url=base_url, api_key=api_key, sight=sight) as policy:
        summary = evaluate(
            lambda *_: policy,
            tasks,
            f"{benchmark}-results",
            name=model,
            conditions=["delta", "none"],
            workers=len(Pool.named_by(environment_class.URLS)),
        )
    # AndroidWorld counts a task only if the agent also reported completion.
    metric = "success" if environment_class is AndroidWorld else "sr"
    for name, condition in summary.conditions.items():
        if condition.endpoint_failures:
            sys.exit("The endpoint failed in some episodes. Run this script again to retry them.")
        print(f"{name}: {condition.means[metric]:.0%} of {condition.episodes} tasks")


if __name__ == "__main__":
    main(*sys.argv[1:])
