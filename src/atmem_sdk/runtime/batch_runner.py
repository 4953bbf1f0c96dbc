"""Calls the handler of `run_items` for one claimed batch, and settles what it leaves held."""

from collections.abc import Callable
from functools import partial
from typing import Any

from atmem_sdk.errors import EndpointError, StoreError
from atmem_sdk.runtime.agent_handler import AgentHandler, Conversation
from atmem_sdk.runtime.attempts import build_failure, end_attempt, verify_item
from atmem_sdk.runtime.flow import Flow
from atmem_sdk.runtime.json_values import convert_result, format_error, format_text
from atmem_sdk.runtime.leases import LEASES
from atmem_sdk.runtime.options import Verify
from atmem_sdk.runtime.scope import WorkerScope
from atmem_sdk.state import Failure, State

_NO_BOUND_CALL = (
    "The handler returned without calling a bound tool, so its effect is unknown. Use an "
    "AgentHandler for an agent, or unbind_tool if the handler does the work itself."
)


class BatchRunner:
    """One call of the handler. Unexpected exceptions are added to the scope's `errors`."""

    def __init__(
        self,
        scope: WorkerScope,
        handler: Callable[[Any], Any] | AgentHandler,
        verify: Verify | None,
        is_async: bool,
    ) -> None:
        self._scope, self._handler, self._verify, self._is_async = scope, handler, verify, is_async

    def run(self, state: State[Any]) -> Flow[None]:
        """Handle the scope's items, which `state` shows as claimed."""
        scope = self._scope
        try:
            for id in scope.ids:
                if error := state.find_validation_error(id):
                    end_attempt(scope.attempts.pop(id), Failure(id, error))
            if not scope.attempts:
                return
            if isinstance(self._handler, AgentHandler):
                yield from self._run_agent(self._handler, state)
            else:
                yield from self._run_function(self._handler, state)
        finally:
            for attempt in list(scope.attempts.values()):
                LEASES.release(attempt)
            scope.ids = frozenset()  # A call that outlives the handler keeps no reservation.

    def _run_function(self, handler: Callable[[Any], Any], state: State[Any]) -> Flow[None]:
        scope, task = self._scope, self._scope.task
        [(id, attempt)] = scope.attempts.items()
        try:
            result = yield partial(handler, state.items[id])
        except BaseException as error:
            failure = build_failure(id, error)
            if scope.attempts.get(id) is attempt:
                end_attempt(scope.attempts.pop(id), failure)
            self._release_reservations(
                format_error(error) if isinstance(error, Exception) else None
            )
            if not isinstance(error, Exception):
                raise
            if failure and failure.kind == "in_doubt":
                scope.errors.append(error)
            return
        if scope.attempts.get(id) is not attempt:  # A bound tool has replaced the attempt.
            self._release_reservations(None)
        elif not state.tools:
            task.finish(id, result=convert_result(result), attempt_token=attempt.token)
        else:
            end_attempt(scope.attempts.pop(id), Failure(id, _NO_BOUND_CALL, "in_doubt"))
            yield from verify_item(task, id, self._verify)
            if task.state.items[id].attempt_token == attempt.token:
                scope.errors.append(RuntimeError(_NO_BOUND_CALL))

    def _run_agent(self, handler: AgentHandler, state: State[Any]) -> Flow[None]:
        scope = self._scope
        conversation = Conversation(scope, state, handler.instructions, self._is_async)
        try:
            last_words = yield from handler.run_conversation(conversation)
        except BaseException as error:
            if any(error is known for known in scope.errors):  # It was another item's tool.
                self._release_reservations(None)
            elif isinstance(error, Exception) and not isinstance(error, EndpointError | StoreError):
                scope.errors.append(error)
                self._release_reservations(format_error(error))
            else:  # No item caused this error, so the next batch would fail too.
                self._release_reservations(None)
                raise
            if not isinstance(error, Exception):
                raise
            return
        reply = f" {format_text(last_words)[:1000]}" if isinstance(last_words, str) else ""
        self._release_reservations(
            f"The agent ended without a successful tool call.{reply}".strip()
        )

    def _release_reservations(self, error: str | None) -> None:
        """End what the handler still holds. With `error`, an item with no new step is retried."""
        scope = self._scope
        while scope.attempts:
            id, attempt = scope.attempts.popitem()
            is_failure = error and id not in scope.advanced_ids
            end_attempt(attempt, Failure(id, error or "", "retryable") if is_failure else None)
