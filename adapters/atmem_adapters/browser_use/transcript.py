"""The model's full conversation, including the memory messages that browser-use does not store."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from atmem_sdk.protocol import TOOL_NAME
from atmem_sdk.protocol.turn import SAVED
from atmem_sdk.protocol.view import escape_view_tags

_TURN_ID_KEY = "atmem_turn"
_VIEW_KEY = "atmem_view"


class Transcript:
    """Restores the model's earlier updates in each request, so that it keeps writing them."""

    def __init__(self) -> None:
        self._turns: dict[str, list[ModelMessage]] = {}

    def restore_turns(self, history: Sequence[ModelMessage]) -> list[ModelMessage]:
        """Return the agent's history, with each response replaced by all messages of its turn."""
        return [
            restored
            for message in map(_escape_request, history)
            for restored in self._turns.get(
                (message.metadata or {}).get(_TURN_ID_KEY, ""), [message]
            )
        ]

    def record_turn(
        self, preceding_messages: Sequence[ModelMessage], response: ModelResponse
    ) -> dict[str, object]:
        """Record a turn, and return the metadata that identifies its response."""
        calls = [call for call in response.tool_calls if call.tool_name == TOOL_NAME]
        tool_results = [ModelRequest(list(_build_tool_results(calls, SAVED)))] if calls else []
        turn_id = uuid.uuid4().hex
        self._turns[turn_id] = [*preceding_messages, response, *tool_results]
        return {**(response.metadata or {}), _TURN_ID_KEY: turn_id}


def _escape_request(message: ModelMessage) -> ModelMessage:
    if not isinstance(message, ModelRequest):
        return message
    parts = [
        replace(part, content=escape_view_tags(part.content))
        if isinstance(part, ToolReturnPart | UserPromptPart)
        else part
        for part in message.parts
    ]
    return replace(message, parts=parts)


def build_view_request(view: str) -> ModelRequest:
    return ModelRequest([UserPromptPart(view)], metadata={_VIEW_KEY: view})


def find_last_view(messages: Sequence[ModelMessage]) -> str | None:
    return next(filter(None, ((m.metadata or {}).get(_VIEW_KEY) for m in reversed(messages))), None)


def build_feedback_messages(response: ModelResponse, feedback: str) -> list[ModelMessage]:
    """Return a withheld response, followed by `feedback` as the result of each of its calls."""
    results = list(_build_tool_results(response.tool_calls, feedback))
    return [response, ModelRequest(results) if results else ModelRequest.user_text_prompt(feedback)]


def _build_tool_results(calls: Sequence[ToolCallPart], text: str) -> Iterator[ToolReturnPart]:
    return (ToolReturnPart(call.tool_name, text, call.tool_call_id) for call in calls)


def merge_adjacent_requests(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    """Merge consecutive requests, since providers require a turn's tool results in one message."""
    merged: list[ModelMessage] = []
    for message in messages:
        if isinstance(message, ModelRequest) and merged and isinstance(merged[-1], ModelRequest):
            previous = merged[-1]
            merged[-1] = replace(
                message,
                parts=[*previous.parts, *message.parts],
                instructions=message.instructions or previous.instructions,
            )
        else:
            merged.append(message)
    return merged
