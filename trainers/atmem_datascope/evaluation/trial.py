"""Execution of one trial, with collection of its metrics and its replay."""

import io
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import lru_cache
from statistics import fmean
from typing import Any

from msgspec.structs import asdict

from atmem_datascope.environment import PhoneEnvironment
from atmem_datascope.evaluation.concurrency import create_temporary_task
from atmem_datascope.evaluation.notes import NotesPolicy
from atmem_datascope.evaluation.plan import Trial
from atmem_datascope.evaluation.results import (
    FORMAT_VERSION,
    EpisodeMetrics,
    EpisodeReplay,
    EpisodeResult,
    ReplayFrame,
)
from atmem_datascope.verifier import Measures
from atmem_sdk import Memory, Task
from atmem_sdk.agent import (
    EndpointError,
    Environment,
    EpisodeSettings,
    Prompt,
    Step,
    Trajectory,
    open_environment,
    run_episode,
)
from atmem_sdk.agent.policy import PolicyFactory
from atmem_sdk.protocol import estimate_tokens

# Consecutive prompts share most of their parts.
_estimate_tokens_cached = lru_cache(maxsize=1024)(estimate_tokens)


def run_trial(
    trial: Trial, open_policy: PolicyFactory, memory: Memory, after_step: Callable[[], None]
) -> tuple[EpisodeResult, EpisodeReplay]:
    """Run the episode that `trial` describes.

    Args:
        trial: The task, the seed and the condition.
        open_policy: Returns the policy, unless the condition has a baseline agent.
        memory: The store for the episode's temporary task.
        after_step: Called after each step. It may raise to cancel the episode.

    Returns:
        The result and the replay. An endpoint failure is recorded in the result and not raised.
    """
    condition = trial.condition
    with ExitStack() as stack:
        environment = stack.enter_context(closing(open_environment(trial.task, seed=trial.seed)))
        settings = condition.settings.for_environment(environment, condition.max_steps)
        task = (
            stack.enter_context(create_temporary_task(memory))
            if condition.memory == "task"
            else None
        )
        policy = (condition.rival.open_policy if condition.rival else open_policy)(
            environment, settings
        )
        notes_policy = NotesPolicy(policy) if condition.memory == "notes" else None
        recorder = _TrialRecorder(environment, task, notes_policy, settings)

        def on_step(step: Step) -> None:
            recorder.record_step(step)
            after_step()

        outcome: dict[str, Any]
        try:
            trajectory = run_episode(
                environment, notes_policy or policy, task, settings=settings, on_step=on_step
            )
            outcome = {"ending": trajectory.ending, "metrics": recorder.compute_metrics(trajectory)}
        except EndpointError as error:
            outcome = {"ending": "endpoint_failure", "failure": str(error)}
        result = EpisodeResult(
            key=trial.key,
            task=trial.task,
            seed=trial.seed,
            condition=condition.name,
            level=environment.world.level if isinstance(environment, PhoneEnvironment) else None,
            tokens_estimated=recorder.tokens_estimated,
            **outcome,
        )
        return result, recorder.build_replay()


class _TrialRecorder:
    """A collector of one episode's replay frames, token counts and memory lengths."""

    def __init__(
        self,
        environment: Environment,
        task: Task[Any] | None,
        notes_policy: NotesPolicy | None,
        settings: EpisodeSettings,
    ) -> None:
        self._environment, self._task, self._notes_policy = environment, task, notes_policy
        self._settings, self._start_time = settings, time.perf_counter()
        self._frames: list[ReplayFrame] = []
        self._image_indexes: dict[bytes, int] = {}
        self._memory_lengths: list[int] = []
        self._input_tokens = self._output_tokens = 0
        self.tokens_estimated = False
        self._capture_next_state()

    def _capture_next_state(self) -> None:
        """Save the widget tree and the notes with which the next step begins."""
        environment = self._environment
        self._tree = environment.phone.tree if isinstance(environment, PhoneEnvironment) else None
        self._notes_before_step = self._notes_policy.notes if self._notes_policy else None

    def record_step(self, step: Step) -> None:
        notes_policy, prompt, reply = self._notes_policy, step.prompt, step.reply
        raw_reply, memory_text = (
            (notes_policy.raw_reply, self._notes_before_step)
            if notes_policy
            else (reply.text, prompt.view)
        )
        frame = ReplayFrame(self._tree, None, None, memory_text, raw_reply, step.action)
        frame.message = step.refusal or step.message
        if self._tree is None:
            frame.screen, frame.image = prompt.screen, self._add_image(prompt.image)
        self._frames.append(frame)
        if step.active or (notes_policy and notes_policy.notes):
            self._memory_lengths.append(len(self._render_memory() or ""))
        self.tokens_estimated |= not reply.input_tokens
        self._input_tokens += reply.input_tokens or _estimate_prompt_tokens(
            notes_policy.add_notes_to_prompt(prompt) if notes_policy else prompt
        )
        self._output_tokens += reply.output_tokens or estimate_tokens(raw_reply)
        self._capture_next_state()

    def compute_metrics(self, trajectory: Trajectory) -> EpisodeMetrics:
        steps, score = trajectory.steps, trajectory.score
        verifier_metrics: dict[str, Any] = {"sr": float(score == 1)}
        get_measures = getattr(self._environment, "measures", None)
        if callable(get_measures) and isinstance(measures := get_measures(), Measures):
            verifier_metrics = asdict(measures)
            del verifier_metrics["correct"]
            verifier_metrics["early_stops"] = (
                trajectory.is_stop_accepted and verifier_metrics["missed"] > 0
            )
        cached_tokens = sum(step.reply.cached_tokens for step in steps)
        return EpisodeMetrics(
            **verifier_metrics,
            score=score,
            success=trajectory.success,
            steps=len(steps),
            refusals=sum(step.refusal is not None for step in steps),
            tasks_using_memory=bool(self._memory_lengths),
            steps_using_memory=len(self._memory_lengths) / len(steps),
            memory_length=fmean(self._memory_lengths) if self._memory_lengths else None,
            input_tokens=self._input_tokens,
            cached_tokens=None if self.tokens_estimated else cached_tokens,
            output_tokens=self._output_tokens,
            seconds=time.perf_counter() - self._start_time,
        )

    def build_replay(self) -> EpisodeReplay:
        screen = None if self._tree else self._environment.observe().text
        frames = [*self._frames, ReplayFrame(self._tree, screen, memory=self._render_memory())]
        return EpisodeReplay(
            FORMAT_VERSION,
            self._environment.goal,
            frames,
            list(map(_encode_thumbnail, self._image_indexes)),
        )

    def _render_memory(self) -> str | None:
        if self._task:
            return self._task.view(self._settings.budget, dialect=self._settings.dialect)
        return self._notes_policy.notes if self._notes_policy else None

    def _add_image(self, png: bytes | None) -> int | None:
        return self._image_indexes.setdefault(png, len(self._image_indexes)) if png else None


def _estimate_prompt_tokens(prompt: Prompt) -> int:
    parts = [prompt.system, prompt.goal, *map(str, prompt.history), prompt.view, prompt.screen]
    return sum(_estimate_tokens_cached(part) for part in parts if part)


def _encode_thumbnail(png: bytes) -> bytes:
    from PIL import Image

    image, buffer = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    image.thumbnail((960, 960))
    image.save(buffer, "WEBP", quality=80)
    return buffer.getvalue()
