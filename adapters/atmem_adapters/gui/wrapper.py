"""Wraps a prompt-to-reply function, so that the model uses the memory without the agent's help."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, cast

from cachetools import LRUCache

from atmem_adapters.gui.prompts import build_chat_prompt, build_text_prompt, restore_memory_blocks
from atmem_adapters.gui.styles import Style
from atmem_sdk import AtmemError, Refused, Task
from atmem_sdk.protocol import scan
from atmem_sdk.protocol.instructions import build_instructions
from atmem_sdk.protocol.turn import ParsedReply
from atmem_sdk.runtime.turn_driver import ModelRequest, TurnDriver, TurnResult, open_agent_run

P = ParamSpec("P")
T = TypeVar("T")

EXTRA_OUTPUT_TOKENS = 2048
"""The default number of tokens added to a reply's limit for the memory block."""

_TOKEN_LIMIT_KEYS = ("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens")


class MemoryWrapper(Generic[P, T]):
    """A prompt-to-reply function that uses one task's memory. `with_memory` creates it.

    Attributes:
        task: The task that holds the memory.
        result: The result of the last call. Its `ending` and `reason` describe how a run ended.
    """

    def __init__(
        self,
        generate: Callable[P, T],
        task: Task[Any],
        style: Style,
        budget: int,
        extra_output_tokens: int,
    ) -> None:
        self.task = task
        self.result: TurnResult[str] | None = None
        self._generate, self._style = generate, style
        self._extra_output_tokens = extra_output_tokens
        self._driver = TurnDriver(open_agent_run(task), budget=budget)
        self._instructions = f"{build_instructions()}\n\n{style.placement}"
        self._original_replies: LRUCache[str, str] = LRUCache(4096)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        def call_model(request: ModelRequest[str]) -> Any:
            return self._call_model(request, list(args), dict(kwargs))

        async def run_async_turn() -> str:
            return self._release_reply(await self._driver.arun_turn(call_model, self._parse_reply))

        if inspect.iscoroutinefunction(self._generate):
            return cast(T, run_async_turn())
        return cast(T, self._release_reply(self._driver.run_turn(call_model, self._parse_reply)))

    def _call_model(
        self, request: ModelRequest[str], args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        if prompt_key := next((key for key in ("messages", "prompt") if kwargs.get(key)), None):
            kwargs[prompt_key] = self._build_prompt(kwargs[prompt_key], request)
        else:
            args[:1] = [self._build_prompt(args[0] if args else None, request)]
        for key in _TOKEN_LIMIT_KEYS:
            if isinstance(kwargs.get(key), int):
                kwargs[key] += self._extra_output_tokens
        return self._generate(*args, **kwargs)

    def _build_prompt(self, prompt: object, request: ModelRequest[str]) -> object:
        withheld = [(entry.reply or "", entry.feedback) for entry in request.withheld]
        if isinstance(prompt, str):
            return build_text_prompt(
                prompt, self._instructions, request.view, withheld, self._style.screen_pattern
            )
        if isinstance(prompt, list) and prompt and all(isinstance(m, Mapping) for m in prompt):
            messages = restore_memory_blocks(prompt, self._original_replies)
            return build_chat_prompt(messages, self._instructions, request.view, withheld)
        raise AtmemError(
            "The prompt must be text or a list of chat messages as dicts. Pass it as the first "
            "argument, or as messages= or prompt=."
        )

    def _parse_reply(self, reply: object) -> ParsedReply:
        if not isinstance(reply, str | None):
            raise AtmemError(f"The function must return text, not {type(reply).__name__}.")
        scanned = scan(reply or "")
        # A truncated block raises here, since it is the cause of the missing action.
        is_only_update = scanned.body() is not None and not scanned.text()
        if not ((intent := self._style.intent(scanned.text())) or is_only_update):
            raise Refused(
                "The reply has no action in the format that you were given.", "invalid_reply"
            )
        return ParsedReply(scanned.reply, intent=intent)

    def _release_reply(self, result: TurnResult[str]) -> str:
        self.result = result
        if not result.is_released:
            return self._style.format_failure(result.reason or "")
        self._original_replies[result.text.strip()] = result.reply
        return result.text


def with_memory(
    generate: Callable[P, T],
    task: Task[Any],
    style: Style,
    *,
    budget: int = 1500,
    extra_output_tokens: int = EXTRA_OUTPUT_TOKENS,
) -> MemoryWrapper[P, T]:
    """Add a task's memory to the sync or async function that chooses an agent's actions.

    Args:
        generate: A function that returns the model's text. It takes text or chat messages as its
            first argument, or as `messages=` or `prompt=`.
        task: The task that holds the memory.
        style: The agent's action format.
        budget: The view's maximum size in tokens.
        extra_output_tokens: The number added to `max_tokens=`, or a similar limit, in each call.

    Returns:
        A function with the signature of `generate`, whose replies have no memory block. It raises
        `NoUsableReply` after three consecutive refused replies.
    """
    return MemoryWrapper(generate, task, style, budget, extra_output_tokens)
