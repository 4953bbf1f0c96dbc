"""Concurrent rollouts of the SDK's episode loop, with one engine call per step of the batch."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from atmem_sdk import Memory
from atmem_sdk.agent import (
    Environment,
    Episode,
    EpisodeSettings,
    ObservationConfig,
    PromptTooLong,
    Reply,
    Trajectory,
    split_reply_segments,
)
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.samples import Sample
from atmem_trainers.errors import TrainingError
from atmem_trainers.rl.engines.protocol import Completion, GenerateFunction, GenerationRequest

logger = logging.getLogger(__name__)

# How long a step waits for an environment to open. A slower one joins a later step.
_OPEN_TIMEOUT_SECONDS = 5.0


def derive_seed(*parts: int) -> int:
    """Hash `parts` to a seed from 2**30 to 2**31, which excludes evaluation's small seeds."""
    return 2**30 + int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0]) % 2**30


@dataclass(frozen=True)
class EpisodePlan:
    """An episode to run. `seed` is for sampling; `open_environment` has its own bound seed."""

    group: int
    open_environment: Callable[[], Environment]
    memory_on: bool
    seed: int


@dataclass(frozen=True)
class EpisodeOutcome:
    """The summary of an episode that all ranks share. One with an `error` is not trained on."""

    group: int
    memory_on: bool
    error: str | None = None
    goal: str = ""
    success: float = 0.0
    step_count: int = 0
    active_step_count: int = 0
    refused_step_count: int = 0
    block_count: int = 0
    accepted_block_count: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reply_tokens: int = 0


@dataclass(frozen=True)
class Rollout:
    """An episode's outcome, with the prompt and the completion of each step."""

    outcome: EpisodeOutcome
    steps: Sequence[tuple[Sample, Completion]] = ()


EpisodeGenerator = Generator[GenerationRequest, Completion, Rollout]


@dataclass(frozen=True)
class RolloutRunner:
    """Runs episodes. `max_length` limits the length of a prompt plus `max_reply_tokens`."""

    encoder: SampleEncoder
    sight: ObservationConfig
    settings: EpisodeSettings
    parallel: int
    max_reply_tokens: int
    max_length: int

    def run_rollouts(
        self, plans: Sequence[EpisodePlan], generate: GenerateFunction
    ) -> list[Rollout]:
        """Return the rollout of each plan. When an episode ends, a pending one replaces it."""
        pending_plans = deque(enumerate(plans))
        active_threads: dict[int, _EpisodeThread] = {}
        rollouts: dict[int, Rollout] = {}
        with Memory(":memory:") as memory:
            try:
                while pending_plans or active_threads:
                    while pending_plans and len(active_threads) < self.parallel:
                        index, plan = pending_plans.popleft()
                        active_threads[index] = _EpisodeThread(
                            self._run_episode_catching_errors(index, plan, memory)
                        )
                    requests = []
                    for index, thread in _select_open_threads(active_threads).items():
                        if isinstance(result := thread.get_result(), GenerationRequest):
                            requests.append(result)
                        else:
                            rollouts[index] = result
                            active_threads.pop(index).close()
                    if requests and (len(active_threads) == self.parallel or not pending_plans):
                        for request, completion in zip(requests, generate(requests), strict=True):
                            active_threads[request.episode_index].send_completion(completion)
            finally:
                # Close open episodes first, because the others may be waiting for their devices.
                for thread in sorted(
                    active_threads.values(), key=lambda thread: not thread.first_request.done()
                ):
                    thread.close()
        return [rollouts[index] for index in range(len(plans))]

    def _run_episode_catching_errors(
        self, index: int, plan: EpisodePlan, memory: Memory
    ) -> EpisodeGenerator:
        """Exclude an episode whose environment raises, because that is not the policy's failure."""
        try:
            with closing(plan.open_environment()) as environment:
                return (yield from self._run_episode(index, plan, environment, memory))
        except TrainingError:
            raise
        except Exception as error:
            logger.debug("An environment crashed.", exc_info=True)
            return _create_excluded_rollout(plan, f"{type(error).__name__}: {error}")

    def _run_episode(
        self, index: int, plan: EpisodePlan, environment: Environment, memory: Memory
    ) -> EpisodeGenerator:
        task = memory.task(str(index)) if plan.memory_on else None
        episode = Episode(
            environment, task, sight=self.sight, settings=self._get_training_settings(environment)
        )
        steps: list[tuple[Sample, Completion]] = []
        while not episode.done:
            prompt = self.encoder.encode_prompt(episode.prompt().messages())
            if len(prompt) + self.max_reply_tokens > self.max_length:
                error = PromptTooLong(
                    f"A prompt of {len(prompt):,} tokens and rollouts.max_reply_tokens "
                    f"({self.max_reply_tokens:,}) exceed model.max_length ({self.max_length:,})."
                )
                episode.handle_context_overflow(error)
                logger.warning("An episode ends unfinished. %s", error)
                break
            seed = derive_seed(plan.seed, len(steps))
            completion = yield GenerationRequest(index, prompt, seed, self.max_reply_tokens)
            steps.append((prompt, completion))
            token_counts = len(prompt), len(completion.tokens), completion.cached_tokens
            episode.advance(Reply(self.encoder.decode_reply(completion.tokens), *token_counts))
        return Rollout(_summarize_trajectory(plan, episode.trajectory()), steps)

    def _get_training_settings(self, environment: Environment) -> EpisodeSettings:
        max_steps = self.settings.for_environment(environment).max_steps
        if "max_steps" in self.settings.model_fields_set:
            max_steps = min(max_steps, self.settings.max_steps)
        # A guard or a free retry would help only the episodes with memory, and so be rewarded.
        overrides = {"guard": False, "max_refusals": None, "max_steps": max_steps}
        return self.settings.model_copy(update=overrides)


class _EpisodeThread:
    """Runs one episode on a dedicated thread, as browser drivers require."""

    def __init__(self, generator: EpisodeGenerator) -> None:
        self._generator = generator
        self._executor = ThreadPoolExecutor(1, "episode")
        self._open_deadline = time.monotonic() + _OPEN_TIMEOUT_SECONDS
        self.first_request: Future[GenerationRequest] = self._executor.submit(next, generator)
        self._next_result = self.first_request

    def wait_until_open(self) -> bool:
        return bool(wait([self.first_request], max(0, self._open_deadline - time.monotonic())).done)

    def send_completion(self, completion: Completion) -> None:
        self._next_result = self._executor.submit(self._generator.send, completion)

    def get_result(self) -> GenerationRequest | Rollout:
        try:
            return self._next_result.result()
        except StopIteration as stop:
            rollout: Rollout = stop.value
            return rollout

    def close(self) -> None:
        self._executor.submit(self._generator.close)
        self._executor.shutdown()


def _select_open_threads(active_threads: dict[int, _EpisodeThread]) -> dict[int, _EpisodeThread]:
    """Skip episodes that are still opening, which may need a device that another must release."""
    wait([thread.first_request for thread in active_threads.values()], return_when=FIRST_COMPLETED)
    return {index: thread for index, thread in active_threads.items() if thread.wait_until_open()}


def _create_excluded_rollout(plan: EpisodePlan, error: str) -> Rollout:
    logger.warning("An episode is excluded from its group. %s", error)
    return Rollout(EpisodeOutcome(plan.group, plan.memory_on, error))


def _summarize_trajectory(plan: EpisodePlan, trajectory: Trajectory) -> EpisodeOutcome:
    if not 0 <= trajectory.score <= 1:
        raise TrainingError(f"An environment's score must be from 0 to 1, not {trajectory.score}.")
    steps = trajectory.steps
    steps_with_block = [
        step
        for step in steps
        if any(role == "memory" for role, *_ in split_reply_segments(step.reply.text))
    ]
    return EpisodeOutcome(
        plan.group,
        plan.memory_on,
        goal=trajectory.goal,
        success=trajectory.score if trajectory.is_stop_accepted else 0.0,
        step_count=len(steps),
        active_step_count=sum(step.active for step in steps),
        refused_step_count=sum(step.refusal is not None for step in steps),
        block_count=len(steps_with_block),
        accepted_block_count=sum(step.refusal is None for step in steps_with_block),
        prompt_tokens=sum(step.reply.input_tokens for step in steps),
        cached_tokens=sum(step.reply.cached_tokens for step in steps),
        reply_tokens=sum(step.reply.output_tokens for step in steps),
    )
