"""Nodes, tools and a routing condition for a custom `StateGraph` whose state is a `TaskState`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain.agents.middleware import ModelResponse
from langchain_core.messages import AIMessage, AnyMessage, SystemMessage, ToolCall, ToolMessage
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tools import BaseTool
from langgraph.graph import END
from langgraph.prebuilt import ToolNode
from langgraph.types import Send

from atmem_adapters.langgraph.messages import (
    STRICT_UPDATE_TOOL,
    UPDATE_TOOL,
    ModelReply,
    append_instructions,
)
from atmem_adapters.langgraph.model_step import ModelStepRunner, StepResult
from atmem_adapters.langgraph.task_reference import GraphState
from atmem_adapters.langgraph.tool_idempotency import arun_tool_once, run_tool_once
from atmem_sdk import Memory
from atmem_sdk.protocol.tool_prompt import ToolPrompt


class TaskMemory:
    """Builds the graph components that together behave like `TaskMemoryMiddleware`.

    The constructor has the same parameters as `TaskMemoryMiddleware`.

    Attributes:
        tools: The tool schemas to bind to the model, in addition to your own tools.
        strict_tools: The replacement for `tools` when you bind with `strict=True`.
    """

    def __init__(
        self, memory: Memory, *, task: str | None = None, budget: int = 1500, worker: bool = False
    ) -> None:
        self._memory = memory
        self._step_runner = ModelStepRunner(memory, task, budget, is_worker=worker)
        self.tools, self.strict_tools = [UPDATE_TOOL], [STRICT_UPDATE_TOOL]

    def open(self, state: Any) -> dict[str, Any]:
        """Resolve the request's task. Use this as the first node if others precede the model.

        Args:
            state: The graph state.

        Returns:
            A state update that sets `task_memory`.

        Raises:
            TaskNotFound: The task named by `task=` does not exist.
        """
        return {"task_memory": self._step_runner.resolve_reference(state, is_entry_node=True)}

    def node(
        self, model: Runnable[Any, AIMessage], system_prompt: str | None = None
    ) -> Runnable[Any, dict[str, Any]]:
        """Build the node that calls the model and applies its updates.

        Args:
            model: A runnable that takes a list of messages and returns an `AIMessage`.
            system_prompt: The text that precedes the memory's instructions. The default is the
                `SystemMessage` at the start of the history, if there is one.

        Returns:
            A node for both sync and async graphs.
        """

        def add_system_message(messages: list[AnyMessage], prompt: ToolPrompt) -> list[AnyMessage]:
            if system_prompt is None and isinstance(messages[0], SystemMessage):
                return [append_instructions(messages[0], prompt.instructions), *messages[1:]]
            system_message = SystemMessage(system_prompt) if system_prompt else None
            return [append_instructions(system_message, prompt.instructions), *messages]

        def call_model(messages: list[AnyMessage], prompt: ToolPrompt) -> ModelReply:
            return ModelResponse([model.invoke(add_system_message(messages, prompt))])

        async def acall_model(messages: list[AnyMessage], prompt: ToolPrompt) -> ModelReply:
            return ModelResponse([await model.ainvoke(add_system_message(messages, prompt))])

        def run_step(state: Any) -> dict[str, Any]:
            result = self._step_runner.run_step(state, state["messages"], call_model)
            return _build_node_output(result)

        async def arun_step(state: Any) -> dict[str, Any]:
            result = await self._step_runner.arun_step(state, state["messages"], acall_model)
            return _build_node_output(result)

        return RunnableLambda(run_step, arun_step, name="task_memory")

    def tool_node(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
        """Build the node that runs your tools, each call at most once while an item is started.

        Args:
            tools: Your own tools, without those in `TaskMemory.tools`.
            **options: Further arguments of `ToolNode`.

        Returns:
            The `ToolNode`.
        """
        return ToolNode(
            tools,
            wrap_tool_call=partial(run_tool_once, self._memory),
            awrap_tool_call=partial(arun_tool_once, self._memory),
            **options,
        )

    @staticmethod
    def condition(
        model: str = "model", tools: str = "tools", end: str = END
    ) -> Callable[[Any], str | list[Send]]:
        """Build the routing function for the edges that leave the model node.

        Args:
            model: The name of the model node.
            tools: The name of the tool node.
            end: The name of the node that follows an ending.

        Returns:
            A function for `StateGraph.add_conditional_edges`.
        """

        def select_next_node(state: Any) -> str | list[Send]:
            if state["task_memory"]["ending"]:
                return end
            return [Send(tools, [call]) for call in _list_pending_calls(state)] or model

        return select_next_node


def _build_node_output(result: StepResult) -> dict[str, Any]:
    return {"messages": result.reply.result, **result.state_update}


def _list_pending_calls(state: GraphState) -> list[ToolCall]:
    """Return the tool calls of the last `AIMessage` that have no `ToolMessage` yet."""
    answered_ids = set()
    for message in reversed(state["messages"]):
        if isinstance(message, AIMessage):
            return [call for call in message.tool_calls if call["id"] not in answered_ids]
        if isinstance(message, ToolMessage):
            answered_ids.add(message.tool_call_id)
    return []
