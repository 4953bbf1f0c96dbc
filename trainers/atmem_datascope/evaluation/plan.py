"""The tasks, seeds and conditions that an evaluation runs."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from atmem_datascope.environment import find_recipe
from atmem_datascope.families import FAMILIES
from atmem_datascope.recipe import LEVELS
from atmem_datascope.templates import TEMPLATES
from atmem_sdk import AtmemError
from atmem_sdk.agent import PAPER, EpisodeSettings
from atmem_sdk.agent.policy import PolicyFactory
from atmem_sdk.agent.settings import DEFAULT_SETTINGS

CONDITION_NAMES = ("delta", "delta-noguard", "snapshot", "snapshot-noguard", "notes", "none")
"""The conditions that `--compare` runs. `paper` runs only if it is requested by name."""
_FIRST_HELD_OUT_SEED = 900_000


class Rival(NamedTuple):
    """A baseline agent, which runs a condition instead of the evaluated agent.

    Attributes:
        name: The baseline's name in the report.
        open_policy: Returns the baseline's policy for an environment and its settings.
        details: Any further text that identifies the baseline. It is part of each trial's key.
    """

    name: str
    open_policy: PolicyFactory
    details: str = ""


class Condition(NamedTuple):
    """A configuration under which a policy is evaluated.

    Attributes:
        name: The condition's name in the summary and the report.
        memory: "task" for the task memory, "notes" for free-text notes, or "none".
        settings: The episode settings.
        max_steps: The step limit. If None, the environment's limit applies, or else that of
            `settings`.
        rival: A baseline agent to run instead of the evaluated agent.
    """

    name: str
    memory: Literal["task", "notes", "none"] = "task"
    settings: EpisodeSettings = DEFAULT_SETTINGS
    max_steps: int | None = None
    rival: Rival | None = None


class Trial(NamedTuple):
    """One episode to run. `task` is an environment name that `open_environment` accepts."""

    task: str
    seed: int
    condition: Condition

    @property
    def key(self) -> str:
        """A digest of the task, the seed and the condition, which names the result's file."""
        name, memory, settings, max_steps, rival = self.condition
        parts = [self.task, self.seed, name, memory, settings.model_dump(), max_steps]
        return compute_digest([*parts, rival.name, rival.details] if rival else parts)


def compute_digest(data: object) -> str:
    return hashlib.sha256(msgspec.json.encode(data, order="sorted")).hexdigest()[:20]


def build_condition(
    name: str, base_settings: EpisodeSettings = DEFAULT_SETTINGS, max_steps: int | None = None
) -> Condition:
    """Build a predefined condition.

    Args:
        name: One of `CONDITION_NAMES`, or "paper".
        base_settings: The source of the settings that `name` does not determine.
        max_steps: The step limit, or None for the environment's limit.

    Returns:
        The condition.

    Raises:
        AtmemError: `name` is unknown.
    """
    if name not in (*CONDITION_NAMES, "paper"):
        raise AtmemError(
            f"There is no condition {name!r}. Use: {', '.join(CONDITION_NAMES)}, paper."
        )
    if name in ("none", "notes"):
        return Condition(name, "notes" if name == "notes" else "none", base_settings, max_steps)
    dialect, _, noguard_suffix = name.partition("-")
    overrides = {"dialect": dialect, "guard": not noguard_suffix}
    return Condition(
        name,
        "task",
        PAPER if name == "paper" else base_settings.model_copy(update=overrides),
        max_steps,
    )


def is_held_out(template_name: str) -> bool:
    """Return whether a template is excluded from training, as about one in ten is.

    The result depends only on `template_name`, so all datasets use the same split.
    """
    return zlib.crc32(template_name.encode()) % 10 == 0


def suite(
    name: str = "datascope", *, only: Sequence[str] = (), levels: Sequence[str] = LEVELS
) -> list[str]:
    """List the tasks of a suite.

    Args:
        name: "datascope", "templates" or "held-out".
        only: Recipe names to use instead of the suite's recipes.
        levels: The levels to include.

    Returns:
        One environment name for each recipe and level.

    Raises:
        AtmemError: The suite or a recipe in `only` is unknown.
    """
    suites = {
        "datascope": list(FAMILIES),
        "templates": list(TEMPLATES),
        "held-out": list(filter(is_held_out, TEMPLATES)),
    }
    if name not in suites:
        raise AtmemError(f"There is no suite {name!r}. Use: {', '.join(suites)}.")
    for recipe_name in only:
        find_recipe(recipe_name)
    return [
        f"datascope:{recipe_name}:{level}"
        for recipe_name in only or suites[name]
        for level in levels
    ]


def choose_default_seed(tasks: Sequence[str]) -> int:
    """Return 0, or a large seed if `tasks` has a recipe whose small seeds `synth` trains on."""
    recipe_names = {task.split(":")[1] for task in tasks if task.startswith("datascope:")}
    return 0 if recipe_names <= FAMILIES.keys() else _FIRST_HELD_OUT_SEED


def list_trials(
    tasks: Sequence[str], seeds: Sequence[int], conditions: Sequence[Condition]
) -> list[Trial]:
    """List every combination of a seed, a task and a condition.

    The conditions of one task are adjacent, so that an interrupted run still has paired results.

    Raises:
        AtmemError: An argument is empty, or two different conditions have the same name.
    """
    unique_conditions = list(dict.fromkeys(conditions))
    if len({condition.name for condition in unique_conditions}) < len(unique_conditions):
        raise AtmemError("Two different conditions have the same name.")
    if not (tasks and seeds and unique_conditions):
        raise AtmemError("An evaluation needs at least one task, one seed and one condition.")
    return [
        Trial(task, seed, condition)
        for seed in dict.fromkeys(seeds)
        for task in dict.fromkeys(tasks)
        for condition in unique_conditions
    ]
