"""The I/O around `decide_turn`: applying a reply, and asking the model again until one is usable.

A turn does no I/O with a model. It yields what to show, and is sent the reply in the adapter's own
type.
"""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from atmem_sdk.errors import NoUsableReply, Refused
from atmem_sdk.protocol import scan
from atmem_sdk.protocol.parse import read_json
from atmem_sdk.protocol.tool_prompt import ToolPrompt, build_tool_prompt
from atmem_sdk.protocol.turn import (
    AppliedReply,
    Ending,
    FeedbackCode,
    ParsedReply,
    RawUpdate,
    TurnCounters,
    TurnDecision,
    TurnSettings,
    decide_refused_calls,
    decide_turn,
    extract_update,
    needs_state,
)
from atmem_sdk.runtime.external_calls import begin_calls
from atmem_sdk.state import State, TaskOutcome, ToolBinding, Update
from atmem_sdk.state.collection import ATTEMPTED
from atmem_sdk.task import Task

R = TypeVar("R")

DEFAULT_SETTINGS = TurnSettings()
MAX_WITHHELD_REPLIES = 25

_EMPTY_STATE: State[Any] = State()
_STOP_HINT = 'No action was taken. If you cannot go on, write "ask" or "give_up" in an update.'


class WithheldReply(Struct, Generic[R], frozen=True):
    """A reply that the agent never sees, and the feedback that the model gets to it."""

    reply: R
    feedback: str
    reason_code: FeedbackCode


class ModelRequest(Struct, Generic[R], frozen=True):
    """What to show the model after the agent's own prompt: the withheld replies, then the view."""

    view: str
    withheld: tuple[WithheldReply[R], ...] = ()


class Wait(Struct, frozen=True):
    """A pause before the next `ModelRequest`, until an item can be attempted."""

    seconds: float


class TurnResult(Struct, Generic[R], frozen=True):
    """The last reply of a turn, whose update is durable.

    Attributes:
        text: Its text without the block.
        is_released: Whether the agent may take its action. If not, end the run with `reason`.
        ending: How the run ends, or None if it goes on.
        reason: The question, the reason for giving up, or what is open or has failed.
        withheld: The earlier replies of the turn.
        skipped: At an ending, each skipped item's reason by ID.
        skipped_sources: At an ending, each skipped source's reason by name.
        failed: At an ending, each failed item's error by ID.
        outcome: At an ending, the task's `State.outcome`.
    """

    reply: R
    text: str
    is_released: bool = True
    ending: Ending | None = None
    reason: str | None = None
    withheld: tuple[WithheldReply[R], ...] = ()
    skipped: dict[str, str] = {}
    skipped_sources: dict[str, str] = {}
    failed: dict[str, str] = {}
    outcome: TaskOutcome | None = None


Turn: TypeAlias = Generator[ModelRequest[R] | Wait, R, TurnResult[R]]


class ReplyProcessor:
    """Applies and decides the replies of one run. The episode loop and `TurnDriver` share it.

    Args:
        task: The memory. With None, updates are ignored and every stop is released.
        settings: The run's settings.
        counters: The counters that earlier replies left.
        key: Derives the idempotency keys of the updates, so that a retry applies none twice.
    """

    def __init__(
        self,
        task: Task[Any] | None,
        settings: TurnSettings,
        counters: TurnCounters,
        key: str | None = None,
    ) -> None:
        self._task, self._settings, self._counters, self._key = task, settings, counters, key
        self._applied_counts: Counter[str] = Counter()

    def process_reply(self, parse_reply: Callable[[], ParsedReply]) -> tuple[TurnDecision, str]:
        """Return a reply's decision, and its text without the block.

        Args:
            parse_reply: Returns the reply, or raises `Refused` if its format is wrong.
        """
        reply: AppliedReply | Refused
        try:
            reply = self._apply_update(parse_reply())
        except Refused as refusal:
            reply = refusal
        decision = self._decide(reply)
        self._counters = decision.counters
        return decision, "" if isinstance(reply, Refused) else reply.text

    def _apply_update(self, reply: ParsedReply) -> AppliedReply:
        scanned, dialect = scan(reply.text), self._settings.dialect
        if self._task is None:
            return AppliedReply(reply, scanned.text(), None)
        raw_update = extract_update(reply, scanned, dialect)
        identity, key = _normalize_update(scanned.body(), raw_update) if self._key else "", None
        if self._key:
            parts = self._key, identity, self._applied_counts[identity]
            key = hashlib.sha256(ascii(parts).encode()).hexdigest()
        outcome = self._task.observe(raw_update, dialect=dialect, key=key)
        if outcome.refusal:
            raise Refused(outcome.refusal, outcome.refusal_code or "invalid_reply")
        self._applied_counts[identity] += 1
        return AppliedReply(reply, scanned.text(), outcome.update)

    def _decide(self, reply: AppliedReply | Refused) -> TurnDecision:
        task, counters, settings = self._task, self._counters, self._settings
        if task is None or not needs_state(reply):
            decision = decide_turn(_EMPTY_STATE, reply, counters, settings)
        else:
            decisions: list[TurnDecision] = []

            def build_update(state: "State[Any]", now: float) -> Update:
                decisions.append(decide_turn(state, reply, counters, settings, now))
                return decisions[-1].update or Update()

            task.transact(build_update)
            decision = decisions[-1]
        if (
            task
            and decision.is_released
            and isinstance(reply, AppliedReply)
            and reply.parsed.external_calls
        ):
            version = task.state.version
            if problems := begin_calls(task, reply.parsed.external_calls):
                state = task.state
                return decide_refused_calls(
                    state, problems, counters, has_progress=state.version > version
                )
        return decision


class TurnDriver:
    """Runs the turns of one agent on one task. Keep it for the whole run, since it counts stops.

    Args:
        task: The memory.
        budget: The view's size in tokens.
        settings: One worker among several has neither `guard` nor `completes_task`.
    """

    def __init__(
        self, task: Task[Any], *, budget: int = 1500, settings: TurnSettings = DEFAULT_SETTINGS
    ) -> None:
        self.task, self._budget, self._settings = task.pin_worker(), budget, settings
        self._counters = TurnCounters()
        self._tool_prompt: tuple[tuple[ToolBinding, ...], ToolPrompt] | None = None

    def get_tool_prompt(self, state: State[Any]) -> ToolPrompt:
        """Return the prompt for a model that calls tools. Only a new binding changes it."""
        if self._tool_prompt is None or self._tool_prompt[0] != state.tools:
            self._tool_prompt = state.tools, build_tool_prompt(state)
        return self._tool_prompt[1]

    def would_reject_stop(self) -> bool:
        """Return whether the guard would reject a stop, as the task now stands."""
        return self._settings.guard and self.task.state.why_blocked() is not None

    def run_turn(
        self,
        call_model: Callable[[ModelRequest[R]], R],
        parse_reply: Callable[[R], ParsedReply],
        *,
        key: str | None = None,
    ) -> TurnResult[R]:
        """Drive `start_turn` with a function that calls the model."""
        turn = self.start_turn(parse_reply, key=key)
        step = advance_turn(turn, None)
        while not isinstance(step, TurnResult):
            if isinstance(step, Wait):
                time.sleep(step.seconds)
            step = advance_turn(turn, None if isinstance(step, Wait) else call_model(step))
        return step

    async def arun_turn(
        self,
        call_model: Callable[[ModelRequest[R]], Awaitable[R]],
        parse_reply: Callable[[R], ParsedReply],
        *,
        key: str | None = None,
    ) -> TurnResult[R]:
        """Like `run_turn`, with the model awaited and the database on a worker thread."""
        turn = self.start_turn(parse_reply, key=key)
        step = await asyncio.to_thread(advance_turn, turn, None)
        while not isinstance(step, TurnResult):
            reply = await (
                asyncio.sleep(step.seconds) if isinstance(step, Wait) else call_model(step)
            )
            step = await asyncio.to_thread(advance_turn, turn, reply)
        return step

    def start_turn(
        self, parse_reply: Callable[[R], ParsedReply], *, key: str | None = None
    ) -> Turn[R]:
        """Return a generator that asks the model until a reply is released or the run ends.

        Args:
            parse_reply: Converts a reply. It may raise `Refused`, to have the model asked again.
            key: Identifies the turn. When the turn is retried, an update that it has made is not
                applied again, and a different one is.

        Raises:
            NoUsableReply: Three refusals in a row, or 25 replies with nothing for the agent.
        """
        task, settings = self.task, self._settings
        processor = ReplyProcessor(task, settings, replace(self._counters, refusal_count=0), key)
        withheld: tuple[WithheldReply[R], ...] = ()
        # `decide_refused_calls` has its own limit, which progress resets.
        while sum(each.reason_code != "call_refused" for each in withheld) < MAX_WITHHELD_REPLIES:
            reply = yield ModelRequest(task.view(self._budget, dialect=settings.dialect), withheld)
            decision, text = processor.process_reply(partial(parse_reply, reply))
            self._counters = decision.counters
            if decision.ending == "refused":
                count = settings.max_refusals
                raise NoUsableReply(
                    f"The model's reply was refused {count} times. {decision.reason}"
                )
            if decision.ending:
                state = task.state
                details = *state.why_skipped(), state.get_failures(), state.outcome
                ending, reason = decision.ending, decision.reason
                return TurnResult(
                    reply, text, decision.is_released, ending, reason, withheld, *details
                )
            if not (decision.feedback and decision.feedback_code):
                return TurnResult(reply, text, withheld=withheld)
            hint = f" {_STOP_HINT}" if decision.feedback_code == "stop_rejected" else ""
            withheld += (WithheldReply(reply, decision.feedback + hint, decision.feedback_code),)
            if decision.wait_seconds:
                yield Wait(decision.wait_seconds)
        raise NoUsableReply(
            f"The model replied {MAX_WITHHELD_REPLIES} times without an action or an answer."
        )


def _normalize_update(block: str | None, raw_update: RawUpdate) -> str:
    """Return the same text for the same update, whatever the reply says around it."""
    if isinstance(raw_update, str):
        return repr(block and read_json(block.strip() or "{}", "The task_memory block"))
    return repr(raw_update)


def advance_turn(turn: Turn[R], reply: R | None) -> ModelRequest[R] | Wait | TurnResult[R]:
    """Send a turn its reply, or None first and after a `Wait`. No `StopIteration` is raised."""
    try:
        return turn.send(reply)  # type: ignore[arg-type]
    except StopIteration as stop:
        result: TurnResult[R] = stop.value
        return result


def open_agent_run(task: Task[Any]) -> Task[Any]:
    """Return a handle to which an earlier agent's starts are in doubt. A claim keeps its lease."""
    records = task.state.item_records.iter_by_status(ATTEMPTED)
    has_starts = any(record.attempt and record.attempt.expires_at is None for record in records)
    return task.new_run() if has_starts else task
