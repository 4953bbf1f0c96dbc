"""A handler for `Task.run_items` that gives each item a new conversation with a LangGraph agent."""

import uuid
from contextlib import aclosing
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel

from atmem_sdk import AgentHandler
from atmem_sdk.runtime.agent_handler import Conversation
from atmem_sdk.runtime.flow import Flow

_MAX_STEPS_PER_ITEM = 25


class LangGraphHandler(AgentHandler):
    """Runs an agent on a new thread for each batch, and stops it once the batch is settled.

    Args:
        agent: A compiled graph whose state has `messages`, and whose tools include the bound
            ones. It needs no `TaskMemoryMiddleware`. With `skip_item` as a tool it can skip.
        batch_size: The number of items in one conversation.
        instructions: Text that follows the task's goal in each prompt.
        config: Passed to each run. By default `recursion_limit` is 25 for each item.
    """

    def __init__(
        self,
        agent: Pregel[Any, Any, Any, Any],
        *,
        batch_size: int = 1,
        instructions: str | None = None,
        config: RunnableConfig | None = None,
    ) -> None:
        super().__init__(self._run_agent, batch_size=batch_size, instructions=instructions)
        self._agent, self._config = agent, config or {}

    def run_conversation(self, conversation: Conversation) -> Flow[str]:
        """Run the agent on one batch, and return a description of how its run ended."""
        run_agent = self._arun_agent if conversation.is_async else self._run_agent
        try:
            state = yield partial(run_agent, conversation)
        except GraphRecursionError:
            return "It reached its recursion_limit."
        return f"Its last message was: {state['messages'][-1].text}"

    def _run_agent(self, conversation: Conversation) -> Any:
        for state in self._agent.stream(**self._build_stream_arguments(conversation)):  # noqa: B007
            if not conversation.list_open_ids():
                break
        return state

    async def _arun_agent(self, conversation: Conversation) -> Any:
        states: Any = self._agent.astream(**self._build_stream_arguments(conversation))
        async with aclosing(states):
            async for state in states:  # noqa: B007
                if not conversation.list_open_ids():
                    break
        return state

    def _build_stream_arguments(self, conversation: Conversation) -> dict[str, Any]:
        configurable = self._config.get("configurable", {}) | {"thread_id": str(uuid.uuid4())}
        defaults = {"recursion_limit": _MAX_STEPS_PER_ITEM * len(conversation.items)}
        return {
            "input": {"messages": [("user", conversation.prompt)]},
            "config": {**defaults, **self._config, "configurable": configurable},
            "stream_mode": "values",
        }
