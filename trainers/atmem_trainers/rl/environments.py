"""Resolution of a config's environment names to one function that opens them by seed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random

from atmem_datascope.evaluation.plan import is_held_out
from atmem_datascope.templates import TEMPLATES
from atmem_sdk.agent import Environment, open_environment
from atmem_trainers import distributed
from atmem_trainers.errors import TrainingError
from atmem_trainers.training.output_directory import supports_cross_node_locks

EnvironmentFactory = Callable[[int], Environment]

_ALL_TEMPLATES_PATTERN = "datascope:*"


def create_environment_factory(
    patterns: Sequence[str], parallel_count: int = 1
) -> EnvironmentFactory:
    """Return a function that opens one of the named environments, chosen by its seed.

    Each name is opened once now, because later a misspelled name would look like a crashed episode
    and be skipped.

    Args:
        patterns: Environment names. `datascope:*` matches every training template.
        parallel_count: The number of concurrent episodes over all processes.

    Raises:
        TrainingError: `patterns` is empty, a device pool is too small, or its locks do not work
            across nodes.
    """
    names = tuple(name for pattern in patterns for name in _expand_pattern(pattern))
    if not names:
        raise TrainingError(
            f"environments: name at least one, such as {_ALL_TEMPLATES_PATTERN}:V1."
        )
    rank_names = sorted(set(names))[distributed.get_rank() :: distributed.get_world_size()]
    lock_directories = distributed.gather_values(
        {_check_device_pool(name, parallel_count) for name in rank_names}
    )
    for directory in sorted(
        {
            directory
            for rank_directories in lock_directories
            for directory in rank_directories
            if directory
        }
    ):
        if not supports_cross_node_locks(directory):
            raise TrainingError(
                f"A lock in {directory} does not apply on every node, so two episodes could "
                "acquire one device. Set ATMEM_DEVICE_LOCKS to a directory that all nodes share "
                "and can lock."
            )
    return partial(_open_random_environment, names)


def _check_device_pool(name: str, parallel_count: int) -> Path | None:
    """Check the size of the environment's device pool, and return its lock directory, if any."""
    with closing(open_environment(name)) as environment:
        if parallel_count > (device_count := getattr(environment, "pool_size", parallel_count)):
            raise TrainingError(
                f"rollouts.parallel: {parallel_count} episodes at once, over all processes, "
                f"need as many devices, and {name} has {device_count}."
            )
        return getattr(environment, "pool_locks", None)


def _expand_pattern(pattern: str) -> Iterator[str]:
    if pattern.startswith(_ALL_TEMPLATES_PATTERN):
        yield from (pattern.replace("*", name, 1) for name in TEMPLATES if not is_held_out(name))
    else:
        yield pattern


def _open_random_environment(names: tuple[str, ...], seed: int) -> Environment:
    # Choosing by `seed % len(names)` would give each name only a subset of the seeds.
    return open_environment(names[Random(seed).randrange(len(names))], seed=seed)
