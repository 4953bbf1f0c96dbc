"""LLM wrappers for M3A and T3A. They implement android_world's interface without importing it."""

import logging
import uuid
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from PIL import Image

from atmem_adapters import gui
from atmem_adapters.gui.wrapper import EXTRA_OUTPUT_TOKENS
from atmem_sdk import EndpointError, Memory, Task
from atmem_sdk.agent import ModelPolicy
from atmem_sdk.agent.prompt import encode_png
from atmem_sdk.chat_client import OPENAI_BASE_URL
from atmem_sdk.runtime.turn_driver import TurnResult

logger = logging.getLogger(__name__)

AgentT = TypeVar("AgentT")
Prediction: TypeAlias = tuple[str, bool | None, Any]
"""The text, whether it passed a safety filter, and the raw response, which is None on a failure."""

_ACTION_PROMPT_SUFFIX = "Your Answer:\n"
_GPT4_WRAPPER_MAX_TOKENS = 1000


class ChatLlm:
    """An LLM wrapper for any OpenAI-compatible endpoint. `Gpt4Wrapper` has a fixed URL."""

    def __init__(self, model: ModelPolicy) -> None:
        self._model = model

    def predict(self, text_prompt: str) -> Prediction:
        return self.predict_mm(text_prompt, [])

    def predict_mm(self, text_prompt: str, images: Sequence[Any]) -> Prediction:
        parts: list[dict[str, Any]] = [{"type": "text", "text": text_prompt}]
        for image in map(Image.fromarray, images):
            parts.append({"type": "image", "image": encode_png(image, image.size)})
        try:
            reply = self._model.chat(
                [{"role": "user", "content": parts if images else text_prompt}]
            )
        except EndpointError as error:
            logger.error("%s", error)  # The agents do not log the cause.
            return "Error calling LLM", None, None
        return reply.text, None, reply


class _UnusablePredictionError(Exception):
    """The call failed or was filtered. The agents handle such a prediction themselves."""


class MemoryLlm:
    """An LLM wrapper that adds one task's memory to the calls that choose actions.

    Args:
        llm: The android_world LLM wrapper to call.
        task: The task that holds the memory. It is available as the attribute `task`.
        budget: The view's maximum size in tokens.
    """

    def __init__(self, llm: Any, task: Task[Any], *, budget: int = 1500) -> None:
        self.task, self._llm, self._action_llm = task, llm, _increase_token_limit(llm)
        self._choose_action = gui.with_memory(
            self._call_action_llm, task, gui.ANDROID_WORLD, budget=budget
        )
        self._last_prediction: Prediction = ("", None, None)

    @property
    def result(self) -> TurnResult[str] | None:
        """The result of the last action call. Its `ending` and `reason` describe the run's end."""
        return self._choose_action.result

    def predict(self, text_prompt: str) -> Prediction:
        return self._dispatch_prompt(text_prompt, "predict")

    def predict_mm(self, text_prompt: str, images: Sequence[Any]) -> Prediction:
        return self._dispatch_prompt(text_prompt, "predict_mm", images)

    def _dispatch_prompt(self, prompt: str, method_name: str, *images: Sequence[Any]) -> Prediction:
        if not prompt.endswith(_ACTION_PROMPT_SUFFIX):
            summary: Prediction = getattr(self._llm, method_name)(prompt, *images)
            return summary
        try:
            text = self._choose_action(prompt, method_name, *images)
        except _UnusablePredictionError:
            return self._last_prediction
        _, is_safe, raw_response = self._last_prediction
        return text, is_safe, raw_response

    def _call_action_llm(self, prompt: str, method_name: str, *images: Sequence[Any]) -> str:
        self._last_prediction = getattr(self._action_llm, method_name)(prompt, *images)
        text, is_safe, raw_response = self._last_prediction
        if is_safe is False or not raw_response:
            raise _UnusablePredictionError
        return str(text or "")


def _increase_token_limit(llm: Any) -> Any:
    """Replace a `Gpt4Wrapper`, whose `max_tokens` is hard-coded, with an equivalent `ChatLlm`."""
    if type(llm).__name__ != "Gpt4Wrapper":
        return llm
    options = {
        "temperature": llm.temperature,
        "max_tokens": _GPT4_WRAPPER_MAX_TOKENS + EXTRA_OUTPUT_TOKENS,
    }
    api_key = llm.openai_api_key
    return ChatLlm(
        ModelPolicy(llm.model, base_url=OPENAI_BASE_URL, api_key=api_key, options=options)
    )


def with_memory(agent: AgentT, memory: Memory, *, budget: int = 1500) -> AgentT:
    """Give an M3A or T3A agent a new task after each `reset`, and whenever its goal changes.

    Args:
        agent: The agent, which is modified in place.
        memory: The database in which the tasks are created.
        budget: The view's maximum size in tokens.

    Returns:
        `agent`. Its `llm` is the `MemoryLlm` of the current or most recent episode.
    """
    untyped_agent: Any = agent
    llm, original_step, original_reset = untyped_agent.llm, untyped_agent.step, untyped_agent.reset
    current_goal: str | None = None

    def step_with_memory(goal: str) -> Any:
        nonlocal current_goal
        if goal != current_goal:
            task = memory.task(f"{type(agent).__name__}-{uuid.uuid4().hex[:12]}", goal=goal)
            untyped_agent.llm, current_goal = MemoryLlm(llm, task, budget=budget), goal
        return original_step(goal)

    def reset_with_memory(*args: Any, **kwargs: Any) -> None:
        nonlocal current_goal
        current_goal = None
        original_reset(*args, **kwargs)

    untyped_agent.step, untyped_agent.reset = step_with_memory, reset_with_memory
    return agent
