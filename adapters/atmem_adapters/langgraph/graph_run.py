"""The adapter's in-memory state for one invocation of a graph."""

from collections.abc import Callable, Collection, Sequence

from langchain_core.messages import AnyMessage
from msgspec.structs import replace

from atmem_adapters.langgraph import messages
from atmem_adapters.langgraph.messages import ModelReply
from atmem_sdk import Refused
from atmem_sdk.protocol import scan
from atmem_sdk.protocol.changes import ViewHistory, render_view_update
from atmem_sdk.protocol.tool_prompt import ToolPrompt
from atmem_sdk.protocol.turn import ParsedReply
from atmem_sdk.runtime.call_tracker import CallTracker, describe_repeat
from atmem_sdk.runtime.turn_driver import ModelRequest, TurnDriver

_STALE_HISTORY_TEXT = (
    "This run was resumed, and its latest steps may be missing from the messages above, so the "
    "results there may be out of date. Look at the item's result again before you reopen it."
)


class GraphRun(str):
    """The value of `state["task_memory_run"]`. It is untracked, so a resumed graph has a new one.

    It subclasses `str` so that streams, traces and caches serialize it as the run ID.

    Attributes:
        step_runner: The `ModelStepRunner` that created this run and configured `driver`.
        is_history_stale: Whether the task has had an update or a tool call since the history was
            saved. LangGraph saves checkpoints in the background, so a kill can lose tool results.
        is_action_pending: Whether the model has started an item, and has called none of the
            agent's tools since.
    """

    driver: TurnDriver
    tool_prompt: ToolPrompt
    call_tracker: CallTracker
    step_runner: object
    is_history_stale: bool
    is_action_pending = False
    # The views stored in the history, starting at the last full one, and their combined content.
    _stored_views: tuple[str, ...] = ()
    _view_history = ViewHistory()

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def prepare_model_call(
        self, history: Sequence[AnyMessage], request: ModelRequest[ModelReply]
    ) -> tuple[list[AnyMessage], Callable[[ModelReply], ModelReply]]:
        """Return the model's input, and a function to apply to the model's reply.

        If the history still has every view stored since the last full one, the new view lists
        only the changes. Summarization can remove those views, and the new view is then full.
        """
        history = [*history, *messages.expand_withheld(request.withheld)]
        stored = self._stored_views
        if stored and tuple(messages.list_stored_views(history)[-len(stored) :]) == stored:
            view, view_history = render_view_update(request.view, self._view_history)
        else:
            view, view_history = request.view, ViewHistory(request.view)

        def store_view(reply: ModelReply) -> ModelReply:
            if messages.store_view_if_signed(reply, view, self.tool_prompt):
                self._stored_views = (*stored, view) if view_history.delta_chars else (view,)
                self._view_history = view_history
            return reply

        return messages.build_model_input(history, view, self.tool_prompt), store_view

    def parse_reply(self, return_direct_names: Collection[str], reply: ModelReply) -> ParsedReply:
        """Convert a reply for the turn driver.

        A reply that calls only tools in `return_direct_names` counts as a stop, unless the call is
        the action for an item that the model has just started.

        Raises:
            Refused: The reply is malformed, only repeats earlier calls, or is the first to reopen
                an item while `is_history_stale` is true.
        """
        parsed = messages.parse_reply(reply)
        if self.is_history_stale and _has_update_key(parsed, "reopen"):
            self.is_history_stale = False
            raise Refused(_STALE_HISTORY_TEXT, "invalid_reply")
        calls = messages.list_agent_calls(reply)
        if calls and not parsed.updates and (ids := self.call_tracker.find_repeated_ids(calls)):
            raise Refused(describe_repeat(ids), "invalid_reply")
        self.is_action_pending = self.is_action_pending or _has_update_key(parsed, "start")
        ends_graph = calls and all(call.name in return_direct_names for call in calls)
        is_stop = ends_graph and not self.is_action_pending
        return replace(parsed, intent="stop") if is_stop else parsed


def _has_update_key(reply: ParsedReply, key: str) -> bool:
    updates = *reply.updates, scan(reply.text).body() or ""
    return any(key in update if isinstance(update, str) else update.get(key) for update in updates)
