"""The micro suite's instances by seed, and the episode settings that all stages use."""

from functools import lru_cache

from atmem_datascope.environment import PhoneEnvironment
from atmem_datascope.micro_suite import MICRO_SUITE
from atmem_datascope.world import World, build_world
from atmem_sdk.agent import EpisodeSettings

# A randomly initialized model cannot use instructions, so the system prompt is minimal.
SETTINGS = EpisodeSettings(instructions="Use the phone.", guard=False, history=1, max_steps=9)
MAX_REPLY_TOKENS = 32

# RL uses seeds from 2**30, so the four ranges are disjoint.
FIRST_HELD_OUT_SEED, FIRST_VALIDATION_SEED, FIRST_TRAIN_SEED = 0, 10**6, 2 * 10**6
MAX_INSTANCES = 10**6

_RECIPES = tuple(MICRO_SUITE.values())


def open_instance(seed: int) -> PhoneEnvironment:
    """Open the instance of `seed`. Consecutive seeds cycle through the tasks."""
    return PhoneEnvironment(_build_cached_world(seed))


@lru_cache(maxsize=1024)
def _build_cached_world(seed: int) -> World:
    return build_world(_RECIPES[seed % len(_RECIPES)], "V1", seed)
