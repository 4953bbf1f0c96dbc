"""Reads, builds and restores the input and output items of the Responses API."""

from collections.abc import Callable, Iterator
from itertools import groupby

from msgspec import Struct, field

from atmem_adapters.clients import content
from atmem_adapters.clients.content import Json, ProviderToolCall, ReplyContent, get_text
from atmem_adapters.clients.opaque_payload import decode_payload, encode_payload, is_payload
from atmem_adapters.clients.provider import SYSTEM_ROLES
from atmem_adapters.clients.stripped_content import StrippedContent, StrippedContentIndex
from atmem_sdk.protocol import TOOL_NAME
from atmem_sdk.protocol.turn import SAVED
from atmem_sdk.protocol.view import escape_view_tags
from atmem_sdk.runtime.turn_driver import WithheldReply

_BLANK_PNG = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
_OUTPUT_BUILDERS: dict[str, Callable[[str], Json]] = {
    "function_call": lambda text: {"output": text},
    "custom_tool_call": lambda text: {"output": text},
    "apply_patch_call": lambda text: {"output": text, "status": "failed"},
    "computer_call": lambda _: {"output": {"type": "computer_screenshot", "image_url": _BLANK_PNG}},
    "shell_call": lambda text: {
        "output": [{"stdout": "", "stderr": text, "outcome": {"type": "exit", "exit_code": 1}}]
    },
}
_CLIENT_CALL_TYPES = (*_OUTPUT_BUILDERS, "local_shell_call", "mcp_approval_request")
_NO_ACTION = "No action was taken."


class _ReasoningPayload(Struct, frozen=True):
    """The stripped call that followed a reasoning item, and that item's own encrypted content."""

    call: Json
    encrypted_content: str | None = field(name="content")


def attach_call(reasoning: Json, call: Json) -> Json:
    """Return the `reasoning` item with the stripped `call` encoded in its `encrypted_content`."""
    if is_payload(encrypted := reasoning.get("encrypted_content")):
        return reasoning
    return reasoning | {"encrypted_content": encode_payload(_ReasoningPayload(call, encrypted))}


def restore_items(items: list[Json], index: StrippedContentIndex | None) -> Iterator[Json]:
    """Yield the agent's input with what its payloads, and `index` if given, say was stripped."""
    for is_reply, group in groupby(items, _is_from_model):
        if is_reply:
            reply = list(group)
            stripped = index.find(read_items(reply)) if index else StrippedContent()
            yield from _restore_reply(reply, stripped)
        else:
            yield from (i if i.get("role") in SYSTEM_ROLES else escape_view_tags(i) for i in group)


def _is_from_model(item: Json) -> bool:
    is_result = item.get("type", "").endswith(("_output", "_response"))
    return item.get("role", "assistant") == "assistant" and not is_result


def _restore_reply(reply: list[Json], stripped: StrippedContent) -> Iterator[Json]:
    """Yield the original items. The API requires a reasoning item's call to follow it directly."""
    yield from stripped.withheld_messages
    attached_calls = []
    for item in reply:
        if is_payload(item.get("encrypted_content")):
            payload = decode_payload(item["encrypted_content"], _ReasoningPayload)
            yield from (item | {"encrypted_content": payload.encrypted_content}, payload.call)
            attached_calls.append(payload.call)
        elif _is_message(item) and (text := stripped.get_original_text(get_text(item["content"]))):
            yield item | {"content": _build_text_parts(text) if "id" in item else text}
        elif item.get("type") == "function_call":
            yield item | {"arguments": stripped.get_original_arguments(read_call(item))}
        else:
            yield item
    other_calls = [_omit_id(c) for c in stripped.memory_calls.values() if c not in attached_calls]
    yield from [*other_calls, *build_call_outputs([*attached_calls, *other_calls])]


def read_items(items: list[Json]) -> ReplyContent:
    text = "".join(get_text(item["content"]) for item in list_messages(items))
    return ReplyContent(text, [read_call(item) for item in list_client_calls(items)])


def read_call(item: Json) -> ProviderToolCall:
    name = item["name"] if item["type"] == "function_call" else item["type"]
    call_id = item.get("call_id") or item.get("id", "")
    return ProviderToolCall(call_id, name, item.get("arguments", ""), item)


def list_messages(items: list[Json]) -> list[Json]:
    return list(filter(_is_message, items))


def _is_message(item: Json) -> bool:
    return item.get("type", "message") == "message" and "content" in item


def list_client_calls(items: list[Json]) -> list[Json]:
    """Return the calls that the server did not execute itself."""
    executed_ids = {i.get("call_id") for i in items if i.get("type", "").endswith("_output")}
    return [
        item
        for item in items
        if (item.get("type") in _CLIENT_CALL_TYPES or item.get("execution") == "client")
        and item.get("call_id", "") not in executed_ids
    ]


def build_call_outputs(calls: list[Json], text: str | None = None) -> list[Json]:
    return [
        {"type": f"{call['type']}_output", "call_id": call["call_id"]}
        | build_output(text or (SAVED if call.get("name") == TOOL_NAME else _NO_ACTION))
        for call in calls
        if (build_output := _OUTPUT_BUILDERS.get(call["type"]))
    ]


def build_withheld_items(withheld: WithheldReply[Json], *, verbatim: bool) -> list[Json]:
    """Return a reply and its feedback. A computer call is omitted, since its output is an image."""
    output, feedback = withheld.reply["output"], withheld.feedback
    function_calls = [call for call in list_client_calls(output) if call["type"] == "function_call"]
    if function_calls != list_client_calls(output) or not verbatim:
        texts = [get_text(item["content"]) for item in list_messages(output)]
        output = [{"role": "assistant", "content": text} for text in texts if text]
        output += map(_omit_id, function_calls)
    outputs = build_call_outputs(function_calls, feedback)
    return [*output, *(outputs or [build_user_message(feedback)])]


def build_user_message(text: str) -> Json:
    return {"role": "user", "content": text}


def _omit_id(item: Json) -> Json:
    """Remove `id`, since the API accepts an item with one only together with its reasoning."""
    return content.omit_keys(item, "id")


def replace_message_text(output: list[Json], text: str, response_id: str) -> list[Json]:
    """Set the message's text. An empty message stays, as the reasoning before it requires it."""
    parts = {"content": _build_text_parts(text)}
    if messages := list_messages(output):
        return content.replace_parts(output, "message", messages[0] | parts)
    message = {"type": "message", "id": f"msg_{response_id}", "role": "assistant"}
    return [*output, message | {"status": "completed"} | parts]


def _build_text_parts(text: str) -> list[Json]:
    return [{"type": "output_text", "text": text, "annotations": []}]
