"""The episode loop, which `run`, evaluation, synthesis and training all use."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from atmem_sdk.agent.action import Action, extract_reason, read_action
from atmem_sdk.agent.environment import Environment
from atmem_sdk.agent.policy import Policy, Reply
from atmem_sdk.agent.prompt import Prompt, Turn, build_system_prompt, encode_png
from atmem_sdk.agent.settings import DEFAULT_SETTINGS, TEXT_ONLY, EpisodeSettings, ObservationConfig
from atmem_sdk.errors import AtmemError, EnvironmentGone, PromptTooLong, Refused
from atmem_sdk.protocol import ScannedReply, read_block, scan, turn
from atmem_sdk.protocol.turn import Intent, ParsedReply, TurnCounters, TurnDecision, TurnSettings
from atmem_sdk.runtime.turn_driver import ReplyProcessor
from atmem_sdk.state import Update
from atmem_sdk.task import Task

Ending: TypeAlias = Literal[turn.Ending, "step_limit", "context_limit"]

_MAX_TURN_CHARS = 2_000


class Step(Struct, frozen=True):
    """The record of one step of an episode.

    Attributes:
        prompt: The policy's input.
        reply: The policy's output.
        action: The released action, in the environment's pixels, or None if it was withheld.
        refusal: The reason why the reply was refused.
        message: The feedback from the environment or the completion guard.
        active: Whether the memory was non-empty after this step.
    """

    prompt: Prompt
    reply: Reply
    action: Action | None = None
    refusal: str | None = None
    message: str | None = None
    active: bool = False


class Trajectory(Struct, frozen=True):
    """The record of an episode that has ended.

    Attributes:
        goal: The environment's goal.
        steps: Every step, in order.
        ending: How the episode ended.
        score: The verifier's score, which is computed for every ending.
        reason: The explanation of an ending other than `done`.
        skipped: Each skipped item's reason, by ID.
        skipped_sources: Each skipped source's reason, by ID.
        memory_on: Whether the episode had a task.
    """

    goal: str
    steps: list[Step]
    ending: Ending
    score: float
    reason: str | None = None
    skipped: dict[str, str] = {}
    skipped_sources: dict[str, str] = {}
    memory_on: bool = True
    # Unset while no item has failed, so that the key is then absent from a stored trajectory.
    _failed: dict[str, str] | UnsetType = field(default=UNSET, name="failed")

    @property
    def failed(self) -> dict[str, str]:
        """Each failed item's error, by ID."""
        return self._failed or {}

    @property
    def is_stop_accepted(self) -> bool:
        """Whether the agent reported completion, and the guard was off or found no blockers."""
        if self.ending == "incomplete":  # A stop that the guard rejected has a message.
            return self.steps[-1].message is None
        return self.ending in ("done", "failed")

    @property
    def success(self) -> bool:
        """Whether the stop was accepted, the score is 1, and no item has failed."""
        return self.is_stop_accepted and self.score >= 1 and not self.failed


class Episode:
    """An episode that the caller advances step by step, so that model calls can be batched.

    Args:
        environment: The environment to act on.
        task: The task, of which the episode is a new run, or None to switch memory off.
        sight: The policy's observation format and coordinate system.
        settings: The dialect, the guard and the limits.

    Raises:
        EnvironmentGone: The task was started in an environment with another identity.
        AtmemError: The task is already complete.
    """

    def __init__(
        self,
        environment: Environment,
        task: Task[Any] | None,
        *,
        sight: ObservationConfig = TEXT_ONLY,
        settings: EpisodeSettings | None = None,
    ) -> None:
        self._environment, self._sight = environment, sight
        self._settings = settings or DEFAULT_SETTINGS
        if "max_steps" not in self._settings.model_fields_set:
            self._settings = self._settings.for_environment(environment)
        self._task = task and task.new_run().pin_worker()
        self._is_resumed = self._task is not None and _bind_environment(self._task, environment)
        turn_settings = TurnSettings(
            dialect=self._settings.dialect,
            guard=self._settings.guard,
            max_refusals=self._settings.max_refusals,
        )
        self._processor = ReplyProcessor(self._task, turn_settings, TurnCounters())
        self._steps: list[Step] = []
        self._history: tuple[Turn, ...] = ()
        self._pending_prompt: Prompt | None = None
        self._screen_size = (0, 0)
        self._ending_and_reason: tuple[Ending, str | None] | None = None

    @property
    def done(self) -> bool:
        """Whether the episode has ended."""
        return self._ending_and_reason is not None

    def prompt(self) -> Prompt:
        """Return the next step's prompt, which stays the same until `advance` is called.

        Raises:
            RuntimeError: The episode has ended.
            AtmemError: The policy requires a screenshot, and the environment returned none.
        """
        if self._ending_and_reason:
            raise RuntimeError("The episode has ended.")
        self._pending_prompt = self._pending_prompt or self._build_prompt()
        return self._pending_prompt

    def advance(self, reply: Reply) -> Step:
        """Apply the reply's update and then its action, or neither if the reply is refused.

        Args:
            reply: The policy's reply to the current prompt.

        Returns:
            The record of the step.

        Raises:
            RuntimeError: The episode has ended.
        """
        prompt, scanned = self.prompt(), scan(reply.text)
        self._pending_prompt = None
        action: Action | None = None

        def parse_reply() -> ParsedReply:
            nonlocal action
            action = self._read_action(scanned)
            return ParsedReply(reply.text, intent=_get_intent(action))

        decision, _ = self._processor.process_reply(parse_reply)
        action, message = self._execute_decision(decision, action, scanned)
        refusal = decision.reason if decision.feedback_code == "refused" else None
        is_active = self._task is not None and self._task.state.active
        step = Step(prompt, reply, action, refusal, None if refusal else message, is_active)
        self._steps.append(step)
        self._append_to_history(Turn(len(self._steps), _get_history_text(scanned), message))
        if not self._ending_and_reason and len(self._steps) >= self._settings.max_steps:
            self._ending_and_reason = (
                "step_limit",
                f"The limit of {len(self._steps)} steps was reached.",
            )
        return step

    def handle_context_overflow(self, error: PromptTooLong) -> None:
        """End the episode as `context_limit`, because the prompt exceeds the context window.

        The agent's own steps made the prompt grow, so the episode is scored like any other.

        Args:
            error: The exception that the policy raised.

        Raises:
            PromptTooLong: The first prompt is too long, which is a configuration error.
        """
        if not self._steps:
            raise error
        self._ending_and_reason = "context_limit", str(error)

    def trajectory(self) -> Trajectory:
        """Run the verifier and return the episode's record.

        Raises:
            RuntimeError: The episode has not ended.
        """
        if not self._ending_and_reason:
            raise RuntimeError("The episode has not ended.")
        (ending, reason), environment = self._ending_and_reason, self._environment
        score = float(environment.score())
        trajectory = Trajectory(environment.goal, self._steps, ending, score, reason)
        if self._task is None:
            return replace(trajectory, memory_on=False)
        state = self._task.state
        (skipped_items, skipped_sources), failed = (
            state.why_skipped(),
            state.get_failures() or UNSET,
        )
        return replace(
            trajectory, skipped=skipped_items, skipped_sources=skipped_sources, _failed=failed
        )

    def _build_prompt(self) -> Prompt:
        sight, settings, task = self._sight, self._settings, self._task
        screen = self._environment.observe(screenshot=sight.screenshot)
        self._screen_size = screen.size
        screenshot = screen.screenshot if sight.screenshot else None
        if sight.screenshot and screenshot is None:
            raise AtmemError("The policy needs a screenshot, but the environment returned none.")
        return Prompt(
            system=build_system_prompt(settings, sight, screen.size, task is not None),
            goal=self._environment.goal,
            history=self._history,
            view=task.view(settings.budget, dialect=settings.dialect) if task else None,
            screen=screen.text if sight.text else None,
            image=encode_png(screenshot, sight.shown_size(screen.size)) if screenshot else None,
            view_in_system=settings.view_in_system,
            resumed=self._is_resumed,
        )

    def _execute_decision(
        self, decision: TurnDecision, action: Action | None, scanned: ScannedReply
    ) -> tuple[Action | None, str | None]:
        """Perform a released action, and return the action to record and the model's feedback."""
        if decision.ending:
            is_infeasible = decision.is_released and decision.ending == "gave_up"
            self._ending_and_reason = (
                decision.ending,
                extract_reason(_get_history_text(scanned)) if is_infeasible else decision.reason,
            )
        if action is None or decision.feedback_code == "refused":
            return None, decision.feedback
        if action.action_type == "status" and (decision.is_released or decision.feedback):
            return action, decision.feedback
        if not decision.is_released:
            return None, None
        if action.x is not None and action.y is not None:
            x, y = self._sight.to_screen(action.x, action.y, self._screen_size)
            action = replace(action, x=x, y=y)
        return action, self._environment.act(action)

    def _read_action(self, scanned: ScannedReply) -> Action | None:
        """Return the reply's action, or None if it needs none. Block errors take precedence."""
        try:
            return read_action(scanned)
        except Refused:
            body, dialect = scanned.body() if self._task else None, self._settings.dialect
            block = read_block(body, dialect) if body else None
            # The snapshot dialect is the paper's, in which every reply has an action.
            is_only_update = dialect == "delta" and not scanned.text()
            if block and (block.ask or block.give_up or is_only_update):
                return None
            raise

    def _append_to_history(self, last_turn: Turn) -> None:
        max_turns, history = self._settings.history, (*self._history, last_turn)
        self._history = history if len(history) <= max_turns else history[-(max_turns // 2 + 1) :]


def _bind_environment(task: Task[Any], environment: Environment) -> bool:
    """Store the environment's identity in the task, and return whether it was already stored."""
    state = task.state
    if state.environment not in (None, environment.identity):
        raise EnvironmentGone(
            f"The task {task.name!r} was started in another environment, or before this one was "
            "reset, so its memory does not describe the current state. Use another task name."
        )
    if state.complete:
        raise AtmemError(
            f"The task {task.name!r} is complete, and another run could repeat its work. "
            "Reopen an item, or use another task name."
        )
    goal = environment.goal if state.goal is None else None
    task.update(Update(goal=goal, environment=environment.identity))
    return state.environment is not None


def _get_intent(action: Action | None) -> Intent | None:
    if action is None:
        return None
    if action.action_type != "status":
        return "act"
    return "give_up" if action.goal_status == "infeasible" else "stop"


def _get_history_text(scanned: ScannedReply) -> str:
    """Return the last `_MAX_TURN_CHARS` of a reply, without its memory block and thinking."""
    visible_text = "".join(scanned.reply[start:end] for start, end in scanned.get_visible_spans())
    return visible_text.strip()[-_MAX_TURN_CHARS:]


def run_episode(
    environment: Environment,
    policy: Policy,
    task: Task[Any] | None = None,
    *,
    settings: EpisodeSettings | None = None,
    on_step: Callable[[Step], object] | None = None,
) -> Trajectory:
    """Run `policy` in `environment` until the episode ends.

    Args:
        environment: The environment to act on. The caller closes it.
        policy: The model or script that replies to each prompt.
        task: The task that holds the memory, or None to switch memory off.
        settings: The dialect, the guard and the limits.
        on_step: A callback that receives each step.

    Returns:
        The episode's record, with the verifier's score.

    Raises:
        EnvironmentGone: The task was started in an environment with another identity.
        EndpointError: The policy's endpoint failed, or rejected the first prompt as too long.
        AtmemError: The task is already complete, or the score is not from 0 to 1.
    """
    episode = Episode(environment, task, sight=policy.sight, settings=settings)
    while not episode.done:
        try:
            step = episode.advance(policy.reply(episode.prompt()))
        except PromptTooLong as error:
            episode.handle_context_overflow(error)
        else:
            if on_step:
                on_step(step)
    trajectory = episode.trajectory()
    if not 0 <= trajectory.score <= 1:
        raise AtmemError(f"An environment's score must be from 0 to 1, not {trajectory.score}.")
    return trajectory
