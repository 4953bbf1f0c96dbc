"""The `Environment` implementation that runs a `World` on a simulated phone."""

import hashlib
import re
import uuid
from difflib import get_close_matches
from pathlib import Path

import msgspec

from atmem_datascope.dependencies import require_datascope_extra
from atmem_datascope.families import FAMILIES
from atmem_datascope.journal import FORMAT_VERSION, ActionJournal, JournalHeader
from atmem_datascope.micro_suite import MICRO_SUITE
from atmem_datascope.phone import HEIGHT, WIDTH, Phone
from atmem_datascope.recipe import LEVELS, Recipe
from atmem_datascope.templates import TEMPLATES
from atmem_datascope.verifier import Measures, compute_measures
from atmem_datascope.world import World, build_world
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action, EnvironmentGone, Screen
from atmem_sdk.agent.plugins import import_object


class PhoneEnvironment:
    """A simulated phone initialized with a world's data.

    Args:
        world: The task instance. It is immutable, so several environments can share it.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.phone = Phone(world.data, world.recipe.catalog)
        self.identity = uuid.uuid4().hex
        self._journal: ActionJournal | None = None

    @property
    def goal(self) -> str:
        return self.world.goal

    @property
    def max_steps(self) -> int:
        return self.world.max_steps

    def observe(self, *, screenshot: bool = False) -> Screen:
        """Return the current screen.

        Args:
            screenshot: Whether to render an image in addition to the text.
        """
        tree = self.phone.tree
        if not screenshot:
            return Screen(tree.text(), (WIDTH, HEIGHT))
        require_datascope_extra()
        from atmem_datascope.phone.screenshot import render_screenshot

        return Screen(tree.text(), (WIDTH, HEIGHT), render_screenshot(tree))

    def act(self, action: Action) -> str | None:
        """Append `action` to the journal, if there is one, and perform it.

        Returns:
            None, or the reason why the action had no effect.

        Raises:
            EnvironmentGone: Another process has written to the journal.
        """
        if self._journal:
            self._journal.append_entry(action)
        return self.phone.act(action)

    def measures(self) -> Measures:
        """Return the verifier's metrics for the phone's current data."""
        return compute_measures(self.world, self.phone)

    def score(self) -> float:
        """Return SR: 1 if every expected change and no other change was made, otherwise 0."""
        return self.measures().sr

    def clone(self) -> "PhoneEnvironment":
        """Return an independent copy with a new identity and no journal."""
        clone = PhoneEnvironment(self.world)
        clone.phone = self.phone.clone()
        return clone

    def close(self) -> None:
        """Do nothing: no resource is held open, and the journal is kept for resuming."""

    def attach_journal(self, state_directory: Path, resume: str | None = None) -> None:
        """Start a journal of actions, or replay and continue an existing one.

        Args:
            state_directory: The directory that contains the journals.
            resume: The identity of the environment to restore, or None to start a new journal.

        Raises:
            EnvironmentGone: The journal is missing or corrupt, or was written for another world.
            AtmemError: The journal cannot be written, or has a newer format.
        """
        if resume is not None and not re.fullmatch(r"[0-9a-f]{32}", resume):
            raise EnvironmentGone(
                f"{resume!r} is not a phone identity; the task began in another environment."
            )
        world = self.world
        journal = ActionJournal(state_directory / f"{resume or self.identity}.jsonl")
        digest = hashlib.sha256(msgspec.json.encode([world.goal, world.data])).hexdigest()
        header = JournalHeader(
            FORMAT_VERSION, f"{world.recipe.name}:{world.level}", world.seed, digest
        )
        if resume is None:
            journal.create_file(header)
        else:
            stored_header, actions = journal.recover_entries()
            if stored_header != header:
                raise EnvironmentGone(
                    f"The journal is for {stored_header.spec} with seed {stored_header.seed}. "
                    f"It cannot be rebuilt from {header.spec} with seed {header.seed} "
                    "in this release."
                )
            self.identity = resume
            for action in [*actions, Action("wait")]:  # The final wait dismisses any toast.
                self.phone.act(action)
        self._journal = journal


def find_recipe(name: str) -> Recipe:
    """Find a recipe by name.

    Args:
        name: The name of a family, a template or a micro suite task, or an import path such as
            `my_tasks.RECIPE`.

    Returns:
        The recipe.

    Raises:
        AtmemError: `name` is unknown, cannot be imported, or does not refer to a `Recipe`.
    """
    if recipe := FAMILIES.get(name) or TEMPLATES.get(name) or MICRO_SUITE.get(name):
        return recipe
    if "." not in name:
        closest_names = get_close_matches(name, [*FAMILIES, *TEMPLATES, *MICRO_SUITE], cutoff=0)
        raise AtmemError(
            f"There is no family or template {name!r}. The closest are: {', '.join(closest_names)}."
        )
    try:
        imported = import_object(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise AtmemError(f"Cannot load the recipe {name!r}: {error}") from error
    if not isinstance(imported, Recipe):
        raise AtmemError(f"{name} is a {type(imported).__name__}, not a Recipe.")
    return imported


def open_environment(
    spec: str, *, seed: int, state_directory: Path | None = None, resume: str | None = None
) -> PhoneEnvironment:
    """Build a world and return an environment for it.

    Args:
        spec: A recipe name and an optional level, such as "SmsDavidTodoToTasks:V2". The default
            level is V1.
        seed: The seed for the world's data.
        state_directory: The directory for the action journal. If None, the state is not persisted.
        resume: The identity of an environment to restore from its journal.

    Returns:
        The new or restored environment.

    Raises:
        AtmemError: The recipe or the level is unknown or invalid.
        EnvironmentGone: The environment `resume` cannot be restored.
    """
    name, _, level = spec.partition(":")
    try:
        environment = PhoneEnvironment(build_world(find_recipe(name), level or LEVELS[0], seed))
    except ValueError as error:
        raise AtmemError(str(error)) from error
    if state_directory is not None:
        environment.attach_journal(state_directory, resume)
    elif resume is not None:
        raise EnvironmentGone(f"Cannot resume the phone {resume!r} without a state directory.")
    return environment
