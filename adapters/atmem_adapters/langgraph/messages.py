"""Conversion between LangChain messages and the turn driver's requests, replies and results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from langchain.agents.middleware import ModelResponse
from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from atmem_sdk import Refused, tool_schema
from atmem_sdk.protocol import TOOL_NAME
from atmem_sdk.protocol.tool_prompt import ToolPrompt
from atmem_sdk.protocol.turn import SAVED, ParsedReply, RawUpdate, ToolCall
from atmem_sdk.protocol.view import escape_view_tags
from atmem_sdk.runtime.turn_driver import TurnResult, WithheldReply
from atmem_sdk.state.values import quote

ModelReply: TypeAlias = ModelResponse[Any]

UPDATE_TOOL = {"type": "function", "function": tool_schema()}
"""A schema with no function. The model step applies the update, before any other tool runs."""

STRICT_UPDATE_TOOL = tool_schema() | {
    "parameters": {
        "type": "object",
        "properties": {"update": {"type": "string", "description": "The update's JSON, as text."}},
        "required": ["update"],
    }
}
"""The variant for strict mode, whose schemas cannot describe an item's arbitrary values."""

# These three keys are stored in checkpoints. LangChain sets the first on each message that no user
# wrote, such as a summary.
_SOURCE_KEY = "lc_source"
_VIEW_KEY = "task_memory_view"
_PROMPT_ID_KEY = "task_memory_prompt"

_MISSING_RESULT_TEXT = (
    "This call has no result. It may have taken effect. Check that before you repeat it."
)
_RUN_ENDED_TEXT = "The run stops here, and no action of this reply was taken."
_THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking", "reasoning_content")
_STOP_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_TRUNCATION_REASONS = ("length", "max_tokens", "model_context_window_exceeded", "incomplete")


def build_strict_tool(prompt: ToolPrompt) -> dict[str, Any]:
    """Return `STRICT_UPDATE_TOOL`, with the update's keys if the instructions do not list them."""
    if prompt.mode == "general":
        return STRICT_UPDATE_TOOL
    keys = quote(prompt.schema["parameters"]["properties"])
    return STRICT_UPDATE_TOOL | {"description": f"{prompt.schema['description']} Its keys: {keys}"}


def find_request_id(history: Sequence[BaseMessage]) -> str | None:
    """Return the ID of the latest message that the user wrote, or None if there is none."""
    for message in reversed(history):
        if isinstance(message, HumanMessage) and _SOURCE_KEY not in message.additional_kwargs:
            return message.id
    return None


def append_instructions(system_message: SystemMessage | None, instructions: str) -> SystemMessage:
    """Return a copy of `system_message` that ends with `instructions`."""
    if system_message is None:
        return SystemMessage(instructions)
    content = system_message.content
    if isinstance(content, str):
        content = f"{content}\n\n{instructions}"
    else:
        content = [*content, {"type": "text", "text": instructions}]
    return system_message.model_copy(update={"content": content})


def build_model_input(
    history: Sequence[AnyMessage], view: str, prompt: ToolPrompt
) -> list[AnyMessage]:
    """Return `history` with each stored view restored before its reply, followed by `view`."""
    messages: list[AnyMessage] = []
    for message in _insert_missing_results(history):
        if _VIEW_KEY in message.response_metadata:
            messages.append(_build_adapter_message(message.response_metadata[_VIEW_KEY]))
            if message.response_metadata.get(_PROMPT_ID_KEY, "") != prompt.id:
                message = _remove_thinking(message)
        is_untrusted = isinstance(message, ToolMessage | HumanMessage)
        if is_untrusted and (escaped := escape_view_tags(message.content)) != message.content:
            message = message.model_copy(update={"content": escaped})
        messages.append(message)
    return [*messages, _build_adapter_message(view)]


def _remove_thinking(message: AnyMessage) -> AnyMessage:
    """Remove thinking blocks, which a provider rejects if the instructions have changed."""
    blocks = [
        block
        for block in message.content
        if isinstance(block, str) or block.get("type") not in _THINKING_BLOCK_TYPES
    ]
    return message.model_copy(update={"content": blocks or "(No reply.)"})


def _insert_missing_results(history: Sequence[AnyMessage]) -> Iterator[AnyMessage]:
    """Yield `history` with an error result for each tool call that a crash left without one.

    Providers reject a history in which a new message follows an unanswered call.
    """
    pending_names_by_id: dict[str, str] = {}
    for message in history:
        if isinstance(message, ToolMessage):
            pending_names_by_id.pop(message.tool_call_id, None)
        else:
            for id, name in pending_names_by_id.items():
                yield ToolMessage(_MISSING_RESULT_TEXT, tool_call_id=id, name=name, status="error")
            calls = _list_all_calls(message) if isinstance(message, AIMessage) else []
            pending_names_by_id = {call["id"]: call["name"] for call in calls if call["id"]}
        yield message


def store_view_if_signed(reply: ModelReply, view: str, prompt: ToolPrompt) -> bool:
    """Store `view` in the metadata of a reply with signed thinking, and return whether it has any.

    A provider rejects signed thinking if any earlier message changes, including that view.
    """
    message = _get_ai_message(reply)
    is_signed = any(
        block.get("type") in _THINKING_BLOCK_TYPES or "signature" in block.get("extras", ())
        for block in message.content
        if isinstance(block, dict)
    )
    if is_signed:
        message.response_metadata |= {_VIEW_KEY: view, _PROMPT_ID_KEY: prompt.id}
    return is_signed


def list_stored_views(history: Sequence[AnyMessage]) -> list[str]:
    """Return the views that `store_view_if_signed` stored in `history`, oldest first."""
    return [
        message.response_metadata[_VIEW_KEY]
        for message in history
        if _VIEW_KEY in message.response_metadata
    ]


def parse_reply(reply: ModelReply) -> ParsedReply:
    """Convert a reply for the turn driver.

    Raises:
        Refused: A call of one of the agent's tools has arguments that are not valid JSON.
    """
    message = _get_ai_message(reply)
    for invalid_call in message.invalid_tool_calls:
        # LangChain would end the run on such a call, which bypasses the completion guard.
        if invalid_call["name"] != TOOL_NAME:
            raise Refused(
                f"The arguments of {invalid_call['name']} are not valid JSON. Call it again.",
                "invalid_reply",
            )
    updates = [_unwrap_update(call["args"]) for call in _list_update_calls(message)]
    stop_reasons = [str(message.response_metadata.get(key)).lower() for key in _STOP_REASON_KEYS]
    is_truncated = any(reason in _TRUNCATION_REASONS for reason in stop_reasons)
    if reply.structured_response is not None:
        return ParsedReply(message.text, updates, "stop", is_truncated)
    return ParsedReply(message.text, updates, "act" if message.tool_calls else None, is_truncated)


def list_agent_calls(reply: ModelReply) -> list[ToolCall]:
    """Return the reply's calls of the agent's own tools, which excludes the update tool."""
    calls = (call for call in _get_ai_message(reply).tool_calls if call["name"] != TOOL_NAME)
    return [ToolCall(call["id"] or "", call["name"], call["args"]) for call in calls]


def build_step_reply(
    result: TurnResult[ModelReply], repeat_errors: Mapping[int, str]
) -> ModelReply:
    """Return the messages that a turn adds to the history.

    Every tool call gets a result here, except those that the tool node should run.

    Args:
        result: The result of the turn.
        repeat_errors: The error text for each repeated call, by its index in `list_agent_calls`.
    """
    message, withheld_messages = _get_ai_message(result.reply), expand_withheld(result.withheld)
    if not result.is_released:
        feedback = _build_feedback_messages(message, _RUN_ENDED_TEXT)
        final = AIMessage(result.reason or "", additional_kwargs={_SOURCE_KEY: "task_memory"})
        return ModelResponse([*withheld_messages, message, *feedback, final])
    if result.text != message.text and _VIEW_KEY not in message.response_metadata:
        message.content = _replace_text(message.content, result.text)
    tool_results = [
        ToolMessage(SAVED, tool_call_id=call["id"], name=TOOL_NAME)
        for call in _list_update_calls(message)
    ]
    tool_results += [
        ToolMessage(repeat_errors[index], tool_call_id=call.id, name=call.name, status="error")
        for index, call in enumerate(list_agent_calls(result.reply))
        if index in repeat_errors
    ]
    return ModelResponse(
        [*withheld_messages, *result.reply.result, *tool_results], result.reply.structured_response
    )


def expand_withheld(withheld_replies: Sequence[WithheldReply[ModelReply]]) -> Iterator[AnyMessage]:
    """Yield the message of each withheld reply, followed by its feedback messages."""
    for withheld in withheld_replies:
        yield (message := _get_ai_message(withheld.reply))
        is_error = withheld.reason_code != "saved"
        yield from _build_feedback_messages(message, withheld.feedback, is_error=is_error)


def _get_ai_message(reply: ModelReply) -> AIMessage:
    return next(message for message in reversed(reply.result) if isinstance(message, AIMessage))


def _list_all_calls(message: AIMessage) -> list[Any]:
    return [*message.tool_calls, *message.invalid_tool_calls]


def _list_update_calls(message: AIMessage) -> list[Any]:
    return [call for call in _list_all_calls(message) if call["name"] == TOOL_NAME]


def _unwrap_update(arguments: RawUpdate | None) -> RawUpdate:
    """Return the update in the arguments of either `UPDATE_TOOL` or `STRICT_UPDATE_TOOL`."""
    match arguments:
        case {"update": str(update_json), **other_arguments} if not other_arguments:
            return update_json
    return arguments or {}


def _build_feedback_messages(
    message: AIMessage, text: str, *, is_error: bool = False
) -> list[AnyMessage]:
    """Return `text` as the result of each call in `message`, or as one message if it has none."""
    tool_results: list[AnyMessage] = [
        ToolMessage(
            text,
            tool_call_id=call["id"],
            name=call["name"],
            status="error" if is_error else "success",
        )
        for call in _list_all_calls(message)
        if call["id"]
    ]
    return tool_results or [_build_adapter_message(text)]


def _build_adapter_message(text: str) -> HumanMessage:
    """Return a message with the user's role that `find_request_id` ignores."""
    return HumanMessage(text, additional_kwargs={_SOURCE_KEY: "task_memory"})


def _replace_text(content: str | list[Any], text: str) -> str | list[Any]:
    if isinstance(content, str):
        return text
    other_blocks = [
        block for block in content if isinstance(block, dict) and block.get("type") != "text"
    ]
    return [{"type": "text", "text": text}, *other_blocks] if text else other_blocks
