"""Fixtures that run the reference policy through the real episode loop, parser and store."""

import itertools

import pytest

from atmem_datascope.environment import open_environment
from atmem_datascope.reference import open_policy
from atmem_sdk import Memory
from atmem_sdk.agent import EpisodeSettings, run_episode


@pytest.fixture(scope="session")
def create_task():
    names = itertools.count()
    with Memory(":memory:") as memory:
        yield lambda: memory.task(f"task {next(names)}")


@pytest.fixture
def solve_task(create_task):
    """Return a function that solves a task and returns the environment and the trajectory.

    Its `on_step` argument is called with the memory task after each step.
    """

    def run_reference_policy(spec, seed=0, *, memory=True, on_step=None, **settings):
        environment = open_environment(spec, seed=seed)
        settings = EpisodeSettings(**settings)
        task = create_task() if memory else None
        trajectory = run_episode(
            environment,
            open_policy(environment, settings),
            task,
            settings=settings,
            on_step=on_step and (lambda _: on_step(task)),
        )
        return environment, trajectory

    return run_reference_policy
