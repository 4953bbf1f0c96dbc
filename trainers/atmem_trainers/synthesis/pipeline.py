"""The synthesis pipeline, which runs a teacher and keeps the episodes that pass verification."""

from collections.abc import Callable, Container, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from random import Random
from typing import Any, Literal, NamedTuple, TypeAlias

from atmem_datascope.environment import PhoneEnvironment, find_recipe
from atmem_datascope.evaluation.concurrency import EpisodeThreadPool, create_temporary_task
from atmem_datascope.evaluation.plan import is_held_out
from atmem_datascope.families import FAMILIES
from atmem_datascope.recipe import LEVELS, Recipe
from atmem_datascope.templates import TEMPLATES
from atmem_datascope.world import build_world
from atmem_sdk import AtmemError, Memory, Task
from atmem_sdk.agent import (
    Action,
    EndpointError,
    Environment,
    Episode,
    EpisodeSettings,
    ObservationConfig,
    Prompt,
    PromptTooLong,
    Reply,
    Step,
    Trajectory,
    open_environment,
    run_episode,
)
from atmem_sdk.agent.settings import DEFAULT_SETTINGS, TEXT_ONLY
from atmem_trainers.synthesis.demonstration import Demonstration, Split, build_examples
from atmem_trainers.synthesis.faults import FaultInjector
from atmem_trainers.synthesis.teachers import Teacher, reference

AttemptStatus: TypeAlias = Literal["added", "already_there", "not_verified", "endpoint_failures"]

MAX_EPISODES = 1_000_000
_FIRST_ENVIRONMENT_SEED = 2**30  # Evaluation uses the smaller seeds.
_VALIDATION_INTERVAL = 10


class TemplateInstance(NamedTuple):
    recipe: Recipe
    level: str
    seed: int

    @property
    def id(self) -> str:
        return f"{self.recipe.name}:{self.level}#{self.seed}"


class EnvironmentInstance(NamedTuple):
    """A seed of the environment that `open_environment` resolves from `name`."""

    name: str
    seed: int

    @property
    def id(self) -> str:
        return f"{self.name}#{self.seed}"

    @property
    def split(self) -> Split:
        position = self.seed - _FIRST_ENVIRONMENT_SEED + 1
        return "train" if position % _VALIDATION_INTERVAL else "validation"


class SynthesisAttempt(NamedTuple):
    """The result of one instance. `rejection_reason` says why it failed verification."""

    id: str
    status: AttemptStatus
    demonstration: Demonstration | None = None
    endpoint_error: str | None = None
    rejection_reason: str | None = None


def synthesize(
    episodes: int,
    *,
    seed: int = 0,
    sight: ObservationConfig = TEXT_ONLY,
    settings: EpisodeSettings = DEFAULT_SETTINGS,
    teacher: Teacher = reference,
    templates: Sequence[str] | None = None,
    levels: Sequence[str] = LEVELS,
    recoveries: float = 0.3,
    environments: Sequence[str] = (),
    workers: int = 1,
    skip: Container[str] = (),
    on_attempt: Callable[[SynthesisAttempt], object] = lambda attempt: None,
) -> Generator[Demonstration, None, None]:
    """Run a teacher, and yield the episodes that pass verification.

    Args:
        episodes: The number of episodes to attempt, cycling through the templates and the levels.
        seed: The seed of the task data and the faults.
        sight: The observation format of the model to be trained.
        settings: Its episode settings. Each instance has its own step limit.
        teacher: `reference`, `from_policy(...)`, `scripted(...)` or `grounded(...)`.
        templates: Template names, or dotted paths of your own recipes. The default is all
            templates.
        levels: The task sizes.
        recoveries: The fraction of episodes in which a fault is planned.
        environments: Names for `open_environment`, to use instead of the templates. They need a
            teacher other than `reference`, and have no levels and no planned faults.
        workers: The number of concurrent episodes.
        skip: The IDs of episodes to omit.
        on_attempt: Called with the result of every attempt.

    Yields:
        The verified episodes, in an order that does not depend on `workers`.

    Raises:
        AtmemError: An argument is invalid, a template is a DataScope family, or the teacher's
            endpoint fails repeatedly.
    """
    if not 0 <= episodes <= MAX_EPISODES:
        raise AtmemError(f"episodes must be from 0 to {MAX_EPISODES:,}, not {episodes}.")
    if environments and (templates or teacher is reference):
        raise AtmemError(
            "Other environments need a model or a script as the teacher, and no templates."
        )
    instances: Iterator[TemplateInstance | EnvironmentInstance] = (
        _iter_environment_instances(episodes, seed, list(dict.fromkeys(environments)))
        if environments
        else _iter_template_instances(episodes, seed, templates or list(TEMPLATES), levels)
    )
    thread_pool = EpisodeThreadPool(workers)
    with Memory(":memory:") as memory:
        job = _SynthesisJob(teacher, sight, settings, recoveries, skip, memory, thread_pool)
        with closing(
            thread_pool.run_jobs(job.run_attempt, instances, max_pending=4 * workers)
        ) as attempts:
            for attempt in attempts:
                on_attempt(attempt)
                thread_pool.record_outcome(attempt.endpoint_error)
                if attempt.demonstration:
                    yield attempt.demonstration


def _iter_template_instances(
    episode_count: int, seed: int, names: Sequence[str], levels: Sequence[str]
) -> Iterator[TemplateInstance]:
    if not levels or not set(levels) <= set(LEVELS):
        raise AtmemError(f"The levels must be among {', '.join(LEVELS)}.")
    recipes = list({recipe.name: recipe for recipe in map(find_recipe, names)}.values())
    _reject_benchmark_recipes(*recipes)
    Random(f"order:{seed}").shuffle(recipes)
    return (
        TemplateInstance(
            recipes[index], levels[(cycle + index) % len(levels)], seed * MAX_EPISODES + cycle
        )
        for cycle, index in (
            divmod(episode_index, len(recipes)) for episode_index in range(episode_count)
        )
    )


def _iter_environment_instances(
    episode_count: int, seed: int, names: Sequence[str]
) -> Iterator[EnvironmentInstance]:
    for episode_index in range(episode_count):
        cycle, index = divmod(episode_index, len(names))
        yield EnvironmentInstance(
            names[index], _FIRST_ENVIRONMENT_SEED + seed * MAX_EPISODES + cycle
        )


def _reject_benchmark_recipes(*recipes: Recipe) -> None:
    if family_names := sorted(recipe.name for recipe in recipes if recipe.name in FAMILIES):
        raise AtmemError(
            f"{family_names[0]} is a DataScope family. Training on it contaminates the benchmark."
        )


def _get_split(recipe: Recipe) -> Split:
    return "validation" if is_held_out(recipe.name) else "train"


def _verify_attempt(trajectory: Trajectory, demonstration: Demonstration) -> SynthesisAttempt:
    if trajectory.success:
        return SynthesisAttempt(demonstration.id, "added", demonstration)
    summary = f"ended as {trajectory.ending}, with a score of {trajectory.score:g}."
    reason = f"{summary} {trajectory.reason or ''}"
    return SynthesisAttempt(demonstration.id, "not_verified", rejection_reason=reason.strip())


@dataclass(frozen=True)
class _SynthesisJob:
    teacher: Teacher
    sight: ObservationConfig
    settings: EpisodeSettings
    recoveries: float
    skip: Container[str]
    memory: Memory
    thread_pool: EpisodeThreadPool

    def run_attempt(self, instance: TemplateInstance | EnvironmentInstance) -> SynthesisAttempt:
        if instance.id in self.skip:
            return SynthesisAttempt(instance.id, "already_there")
        try:
            with create_temporary_task(self.memory) as task:
                if isinstance(instance, EnvironmentInstance):
                    return self._run_environment_instance(instance, task)
                return self._run_template_instance(instance, task)
        except EndpointError as error:
            return SynthesisAttempt(instance.id, "endpoint_failures", endpoint_error=str(error))

    def _run_environment_instance(
        self, instance: EnvironmentInstance, task: Task[Any]
    ) -> SynthesisAttempt:
        self.thread_pool.raise_if_cancelled()
        with closing(open_environment(instance.name, seed=instance.seed)) as environment:
            split = instance.split
            if isinstance(environment, PhoneEnvironment):
                _reject_benchmark_recipes(recipe := environment.world.recipe)
                split = _get_split(recipe)
            policy = _TeacherPolicy(self, environment)
            trajectory = run_episode(environment, policy, task, settings=policy.settings)
        return _verify_attempt(
            trajectory,
            Demonstration(instance.id, build_examples(trajectory.steps), split, instance.name),
        )

    def _run_template_instance(
        self, instance: TemplateInstance, task: Task[Any]
    ) -> SynthesisAttempt:
        world, random = build_world(*instance), Random(f"faults:{instance.id}")
        environment, sight = PhoneEnvironment(world), self.sight
        policy = _TeacherPolicy(self, environment)
        fault_injector = FaultInjector(world, sight, random, self.recoveries)
        episode = Episode(environment, task, sight=sight, settings=policy.settings)
        steps: list[Step] = []
        mistake_indices: list[int] = []
        while not episode.done:
            try:
                reply = policy.reply(episode.prompt()).text
            except PromptTooLong as error:
                episode.handle_context_overflow(error)
                break
            if corrupted_reply := fault_injector.corrupt_reply(reply, environment.phone.tree):
                mistake_indices.append(len(steps))
            steps.append(episode.advance(Reply(corrupted_reply or reply)))
            if not episode.done and fault_injector.should_restart_after(reply):
                environment.act(Action("wait" if random.random() < 0.5 else "navigate_home"))
                episode = Episode(environment, task, sight=sight, settings=policy.settings)
        recipe, examples = instance.recipe, build_examples(steps, mistake_indices)
        demonstration = Demonstration(
            instance.id, examples, _get_split(recipe), recipe.name, fault_injector.injected_fault
        )
        return _verify_attempt(episode.trajectory(), demonstration)


class _TeacherPolicy:
    """Adapts a job's teacher to the `Policy` interface for one episode."""

    def __init__(self, job: _SynthesisJob, environment: Environment) -> None:
        self._job, self._environment = job, environment
        self.sight, self.settings = job.sight, job.settings.for_environment(environment)

    def reply(self, prompt: Prompt) -> Reply:
        self._job.thread_pool.raise_if_cancelled()
        return Reply(self._job.teacher(prompt, self._environment, self.sight, self.settings))
