"""Handlers of `run_items` that give each item, or each small batch, a new conversation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from atmem_sdk.protocol.item_prompt import render_item_prompt
from atmem_sdk.runtime.attempts import ToolNotice
from atmem_sdk.runtime.flow import Flow, is_async_callable
from atmem_sdk.runtime.leases import LEASES
from atmem_sdk.runtime.scope import CURRENT_SCOPE, WorkerScope
from atmem_sdk.state import Item, State
from atmem_sdk.state.values import quote


class Conversation:
    """One agent conversation's share of a task.

    Attributes:
        items: Its items.
        prompt: The user message: the goal, the constraints, the tools to call and the items.
        is_async: Whether the run is driven by an event loop.
    """

    def __init__(
        self, scope: WorkerScope, state: State[Any], instructions: str | None, is_async: bool
    ) -> None:
        self._attempts, self.is_async = scope.attempts, is_async
        self.items: list[Item[Any]] = [state.items[id] for id in scope.attempts]
        self.prompt = render_item_prompt(state, list(scope.attempts), instructions)

    def list_open_ids(self) -> list[str]:
        """Return the items that still need a call. With none, no more model calls are needed."""
        return list(self._attempts)


class AgentHandler:
    """A handler that runs an agent, whose bound tools are the only way to finish an item.

    The item is not in doubt if the process dies outside a bound tool. If the agent returns with
    an item still open, that is a retryable failure of the item.

    Args:
        run_agent: A sync or async function that takes a `Conversation`. Text that it returns is
            recorded in the error of each item that is still open.
        batch_size: The number of items in one conversation.
        instructions: Text that follows the task's goal in each prompt.
    """

    def __init__(
        self,
        run_agent: Callable[[Conversation], Any],
        *,
        batch_size: int = 1,
        instructions: str | None = None,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        self._run_agent, self.batch_size, self.instructions = run_agent, batch_size, instructions

    @property
    def needs_event_loop(self) -> bool:
        """Whether the agent or one of its tools is async."""
        return is_async_callable(self._run_agent)

    def run_conversation(self, conversation: Conversation) -> Flow[Any]:
        """Run the agent on one conversation, and return its last words."""
        return (yield partial(self._run_agent, conversation))


def skip_item(item_id: str, reason: str) -> str:
    """Skip an item that the instructions rule out, and say why."""
    scope = CURRENT_SCOPE.get()
    if scope is None or item_id not in scope.attempts:
        text = f"Refused. Item {quote(item_id)[:600]} is not one of your open items."
        return ToolNotice(text, "unknown_item")
    outcome = scope.task.observe({"skip": [{"id": item_id, "reason": reason}]})
    if outcome.refusal:
        return ToolNotice(f"Refused. {outcome.refusal}", outcome.refusal_code or "")
    if reservation := scope.attempts.pop(item_id, None):
        LEASES.release(reservation)
    return f"Item {quote(item_id)} is skipped."
