"""The middleware for `create_agent`. It adds no graph node, and therefore no checkpoint."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
)
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import AnyMessage
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from atmem_adapters.langgraph.messages import ModelReply, append_instructions, build_strict_tool
from atmem_adapters.langgraph.model_step import ModelStepRunner
from atmem_adapters.langgraph.task_reference import UNTRACKED_CHANNEL, TaskReference, keep_latest
from atmem_adapters.langgraph.tool_idempotency import ToolOutput, arun_tool_once, run_tool_once
from atmem_sdk import Memory
from atmem_sdk.protocol.tool_prompt import ToolPrompt


class _MiddlewareState(AgentState[Any]):
    task_memory: NotRequired[Annotated[TaskReference, keep_latest]]
    task_memory_run: NotRequired[Annotated[Any, UNTRACKED_CHANNEL, PrivateStateAttr]]


class TaskMemoryMiddleware(AgentMiddleware[_MiddlewareState, Any, Any]):
    """Adds the task's view, the update tool and the completion guard to an agent.

    Args:
        memory: The memory that stores the tasks.
        task: The name of an existing task, which every request then uses, on any thread. By
            default each thread has its own tasks.
        budget: The maximum size of the view, in tokens.
        worker: Whether the agent handles only some of the items. A worker joins the current task,
            may stop while other items remain, and does not mark the task complete.

    Raises:
        TypeError: `memory` is not a `Memory`.
    """

    state_schema = _MiddlewareState

    def __init__(
        self, memory: Memory, *, task: str | None = None, budget: int = 1500, worker: bool = False
    ) -> None:
        self._memory = memory
        self._step_runner = ModelStepRunner(memory, task, budget, is_worker=worker)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelReply]
    ) -> ExtendedModelResponse[Any]:
        reply, state_update = self._step_runner.run_step(
            request.state,
            request.messages,
            lambda messages, prompt: handler(_override_request(request, messages, prompt)),
            _get_return_direct_names(request),
        )
        return ExtendedModelResponse(reply, Command(update=state_update))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelReply]],
    ) -> ExtendedModelResponse[Any]:
        reply, state_update = await self._step_runner.arun_step(
            request.state,
            request.messages,
            lambda messages, prompt: handler(_override_request(request, messages, prompt)),
            _get_return_direct_names(request),
        )
        return ExtendedModelResponse(reply, Command(update=state_update))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolOutput]
    ) -> ToolOutput:
        return run_tool_once(self._memory, request, handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolOutput]]
    ) -> ToolOutput:
        return await arun_tool_once(self._memory, request, handler)


def _get_return_direct_names(request: ModelRequest[Any]) -> set[str]:
    return {
        tool.name for tool in request.tools if not isinstance(tool, dict) and tool.return_direct
    }


def _override_request(
    request: ModelRequest[Any], messages: list[AnyMessage], prompt: ToolPrompt
) -> ModelRequest[Any]:
    """Return `request` with `messages`, the memory's instructions and the update tool."""
    system_message = append_instructions(request.system_message, prompt.instructions)
    if request.response_format:  # LangChain may then bind every tool in strict mode.
        update_tool = build_strict_tool(prompt)
    else:
        update_tool = {"type": "function", "function": prompt.schema}
    return request.override(
        messages=messages, system_message=system_message, tools=[*request.tools, update_tool]
    )
