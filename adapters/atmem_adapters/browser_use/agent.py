"""Runs a memory turn for each model request of browser-use's agent loop, and for no others."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from browser_use import Agent
from browser_use.agent.loop import DELIVERY_TOOLS, Session
from browser_use.repl import redact
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import (
    InstructionPart,
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from atmem_adapters.browser_use.transcript import (
    Transcript,
    build_feedback_messages,
    build_view_request,
    find_last_view,
    merge_adjacent_requests,
)
from atmem_sdk import AtmemError, Task
from atmem_sdk.protocol import TOOL_NAME, scan
from atmem_sdk.protocol.tool_prompt import ToolPrompt
from atmem_sdk.protocol.turn import Intent, ParsedReply
from atmem_sdk.runtime import turn_driver
from atmem_sdk.runtime.turn_driver import TurnDriver, TurnResult, open_agent_run

_TRUNCATED_FINISH_REASONS = ("length", "content_filter")


class TaskIncompleteError(AtmemError):
    """Ends an unfinished run whose `output_model_schema` cannot represent a failure."""


class TaskMemory(AbstractCapability[Session]):
    """The capability that adds one task's memory to one agent. `with_memory` creates it.

    Attributes:
        task: The task that holds the memory.
        result: The result of the last step. Its `ending` and `reason` describe how a run ended.
    """

    def __init__(self, agent: Agent, task: Task[Any], budget: int) -> None:
        self.task = task
        self.result: TurnResult[ModelResponse] | None = None
        self._agent, self._driver = agent, TurnDriver(open_agent_run(task), budget=budget)
        self._transcript = Transcript()

    def get_ordering(self) -> CapabilityOrdering:
        """Run outermost, since browser-use checks the model's class to decide whether to stream."""
        return CapabilityOrdering(position="outermost")

    async def prepare_model_request(
        self, ctx: RunContext[Session], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._session = ctx.deps
        return request_context

    def get_wrapper_model(self, model: Model) -> Model:
        return _InterceptingModel(model, self)

    async def run_turn(
        self,
        model: Model,
        history: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelResponse:
        """Call `model` until the turn ends, and return one response for the agent."""
        restored_history = self._transcript.restore_turns(history)
        # Claude's thinking is signed over the preceding messages, so earlier views must remain.
        is_append_only = model.system == "anthropic" or "claude" in model.model_name
        new_messages: list[ModelMessage] = []
        prompt = self._driver.get_tool_prompt(await asyncio.to_thread(lambda: self.task.state))

        async def call_model(request: turn_driver.ModelRequest[ModelResponse]) -> ModelResponse:
            for withheld in request.withheld[-1:]:
                new_messages.extend(
                    build_feedback_messages(withheld.reply, self._redact_secrets(withheld.feedback))
                )
                self._session.summaries.append(withheld.reply)  # Counts in usage and cost.
            view = self._redact_secrets(request.view)
            if is_append_only and view != find_last_view([*restored_history, *new_messages]):
                new_messages.append(build_view_request(view))
            messages = merge_adjacent_requests(
                [
                    *restored_history,
                    *new_messages,
                    *([] if is_append_only else [build_view_request(view)]),
                ]
            )
            return await model.request(messages, settings, _add_memory_tool(parameters, prompt))

        self.result = result = await self._driver.arun_turn(call_model, _parse_response)
        response = result.reply
        if not result.is_released:
            new_messages.extend(
                build_feedback_messages(response, "No action was taken, and the run ends here.")
            )
            response = replace(response, parts=self._build_failure_parts(result))
        metadata = self._transcript.record_turn(new_messages, response)
        return replace(response, parts=list(_strip_memory_parts(response)), metadata=metadata)

    def _build_failure_parts(self, result: TurnResult[ModelResponse]) -> list[ModelResponsePart]:
        message = f"The task is not done ({result.ending}). {result.reason}"
        if self._agent.output_model_schema is not str:
            raise TaskIncompleteError(message)
        return [ToolCallPart("finish", {"result": message, "success": False})]

    def _redact_secrets(self, text: str) -> str:
        return str(redact(text, self._agent.sensitive_data))


class _InterceptingModel(WrapperModel):
    def __init__(self, wrapped: Model, memory: TaskMemory) -> None:
        super().__init__(wrapped)
        self._memory = memory

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        return await self._memory.run_turn(
            self.wrapped, messages, model_settings, model_request_parameters
        )


def _add_memory_tool(
    parameters: ModelRequestParameters, prompt: ToolPrompt
) -> ModelRequestParameters:
    schema = prompt.schema
    tool = ToolDefinition(
        name=TOOL_NAME,
        description=schema["description"],
        parameters_json_schema=schema["parameters"],
        strict=False,
    )
    return replace(
        parameters,
        function_tools=[*parameters.function_tools, tool],
        instruction_parts=[
            *(parameters.instruction_parts or ()),
            InstructionPart(prompt.instructions),
        ],
    )


def _parse_response(response: ModelResponse) -> ParsedReply:
    updates = [call.args or {} for call in response.tool_calls if call.tool_name == TOOL_NAME]
    calls = [call for call in response.tool_calls if call.tool_name != TOOL_NAME]
    intent: Intent | None = "act" if calls else None
    if delivery_calls := [call for call in calls if call.tool_name in DELIVERY_TOOLS]:
        is_failure = all(call.args_as_dict().get("success") is False for call in delivery_calls)
        intent = "give_up" if is_failure else "stop"
    elif not (calls or updates or (response.text or "").strip()):
        intent = "act"  # A thinking-only response is not a stop, and the agent's loop continues.
    return ParsedReply(
        response.text or "", updates, intent, response.finish_reason in _TRUNCATED_FINISH_REASONS
    )


def _strip_memory_parts(response: ModelResponse) -> Iterator[ModelResponsePart]:
    for part in response.parts:
        if isinstance(part, TextPart):
            if text := scan(part.content).text():
                yield replace(part, content=text)
        elif not (isinstance(part, ToolCallPart) and part.tool_name == TOOL_NAME):
            yield part


def with_memory(agent: Agent, task: Task[Any], *, budget: int = 1500) -> TaskMemory:
    """Add a task's memory to a browser-use agent.

    Args:
        agent: An agent that has not run yet. It is modified in place.
        task: The task that holds the memory.
        budget: The view's maximum size in tokens.

    Returns:
        The capability, whose `result` describes how the run ended.

    Raises:
        AtmemError: The agent has already run, or already has a memory.
    """
    if agent._agent is not None or "_build" in vars(agent):
        raise AtmemError("Add the memory to an agent once, and before its first run.")
    memory, original_build = TaskMemory(agent, task, budget), agent._build

    # browser-use has no step hook. Wrapping its model instead would change its choice of API,
    # reasoning and compaction, and would intercept the judge's and the summarizer's calls.
    def build_with_memory() -> None:
        original_build()
        agent._agent.run = partial(agent._agent.run, capabilities=[memory])

    agent._build = build_with_memory  # type: ignore[method-assign]
    return memory
