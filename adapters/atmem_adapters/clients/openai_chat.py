"""OpenAI's Chat Completions API, which most model servers also implement."""

from atmem_adapters.clients.content import (
    CallEditor,
    Json,
    ProviderToolCall,
    ReplyContent,
    encode_json,
    get_text,
    join_contents,
    omit_keys,
)
from atmem_adapters.clients.forwarder import StreamForwarder
from atmem_adapters.clients.provider import SYSTEM_ROLES, Provider, ReplyCaches
from atmem_adapters.clients.sse import merge_delta
from atmem_adapters.clients.stripped_content import StrippedContent
from atmem_sdk.protocol import TOOL_NAME
from atmem_sdk.protocol.turn import SAVED
from atmem_sdk.protocol.view import escape_view_tags
from atmem_sdk.runtime.external_calls import ToolResult
from atmem_sdk.runtime.turn_driver import ModelRequest, TurnResult, WithheldReply
from atmem_sdk.state import values

_INCOMPLETE_REASONS = ("length", "content_filter")


class ChatProvider(Provider):
    TOKEN_LIMIT_KEYS = ("max_tokens", "max_completion_tokens")
    UNSUPPORTED_KEYS = ("functions", "audio")
    STREAM_TERMINATOR = b"data: [DONE]\n\n"

    def __init__(self, body: Json, caches: ReplyCaches) -> None:
        super().__init__(body, caches)
        self.messages, self.forwarder = body["messages"], ChatForwarder()
        self.tools = [tool.get(tool["type"], tool) for tool in body.get("tools") or []]
        spec = body.get("response_format") or {"type": "text"}
        self.response_format = None if spec["type"] == "text" else spec.get("json_schema", {})
        choice = body.get("tool_choice") or "auto"
        self._allowed_tools = allowed = (
            {} if isinstance(choice, str) else choice.get("allowed_tools")
        )
        self.tool_choice = (
            choice if isinstance(choice, str) else (allowed or {}).get("mode", "named")
        )

    def list_unsupported_parameters(self) -> list[str]:
        has_many_choices = self.body.get("n") not in (None, 1)
        return ["n"] if has_many_choices else super().list_unsupported_parameters()

    def read_last_turn(self) -> tuple[list[ProviderToolCall], list[ToolResult]]:
        results: list[ToolResult] = []
        for message in reversed(self.body["messages"]):
            if message["role"] == "tool":
                text = get_text(message.get("content"))
                results.insert(0, ToolResult(message.get("tool_call_id") or "", text))
            elif message["role"] == "assistant" and results:
                return _read_message(message).calls, results
        return [], results

    def add_memory(self, instructions: str, memory_tool: Json | None) -> None:
        self.messages = self._restore_history()
        first = self.messages[0]
        if first["role"] in SYSTEM_ROLES:
            self.messages[0] = first | {"content": join_contents(first["content"], instructions)}
        else:
            self.messages.insert(0, {"role": "system", "content": instructions})
        if memory_tool:
            self.body["tools"].append({"type": "function", "function": memory_tool})
            if allowed := self._allowed_tools:
                allowed["tools"].append({"type": "function", "function": {"name": TOOL_NAME}})

    def _restore_history(self) -> list[Json]:
        """Insert each result at its call's index, since some chat templates omit call IDs."""
        messages = [
            escape_view_tags(m) if m["role"] in ("tool", "user") else m for m in self.messages
        ]
        for index, message in reversed(list(enumerate(messages))):
            is_reply = message["role"] == "assistant"
            if is_reply and (stripped := self.stripped_index.find(_read_message(message))):
                for call_index, call in stripped.memory_calls.items():
                    messages.insert(index + 1 + call_index, _build_tool_result(call, SAVED))
                restored = _restore_message(message, stripped)
                messages[index : index + 1] = [*stripped.withheld_messages, restored]
        return messages

    def build_request(self, request: ModelRequest[Json]) -> Json:
        """Add the view to the last message, since some chat templates require alternating roles."""
        end = max(n for n, m in enumerate(self.messages, 1) if m["role"] != "assistant")
        withheld = [m for reply in request.withheld for m in self.build_withheld_history(reply)]
        *messages, last = self.messages[:end] + withheld
        order = 1 if last["role"] == "user" else -1
        last = last | {"content": join_contents(*[request.view, last["content"]][::order])}
        return self.body | {"messages": [*messages, last, *self.messages[end:]]}

    def read_reply(self, reply: Json) -> ReplyContent:
        choice = reply["choices"][0]
        message, truncated = choice["message"], choice.get("finish_reason") in _INCOMPLETE_REASONS
        return _read_message(message)._replace(
            is_complete=not (truncated or message.get("refusal"))
        )

    def edit_reply(self, result: TurnResult[Json], text: str | None, edit: CallEditor) -> Json:
        choice = dict(result.reply["choices"][0])
        message = choice["message"] = dict(choice["message"])
        if text is not None:
            message["content"], choice["logprobs"] = text or None, None
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                _replace_arguments(call, arguments)
                for call in calls
                if (arguments := edit(_read_call(call))) is not None
            ]
            if not message["tool_calls"]:
                del message["tool_calls"]
                choice["finish_reason"] = "stop"
        return result.reply | {"choices": [choice]}

    def build_withheld_history(self, withheld: WithheldReply[Json]) -> list[Json]:
        original = withheld.reply["choices"][0]["message"]
        fields = {key: value for key, value in original.items() if value and key != "annotations"}
        message: Json = {"role": "assistant", "content": ""} | fields
        if not (calls := message.get("tool_calls")):
            return [message, {"role": "user", "content": withheld.feedback}]
        results = [_build_tool_result(call, withheld.feedback) for call in calls]
        return [message | {"tool_calls": list(map(_ensure_json_arguments, calls))}, *results]

    @staticmethod
    def assemble_reply(events: list[Json]) -> Json:
        reply: Json = {}
        choice: Json = {}
        for event in events:
            reply |= {key: value for key, value in event.items() if value}
            for delta in event.get("choices") or []:
                merge_delta(choice, delta)
        if not choice.get("finish_reason"):
            raise EOFError
        message = choice.pop("delta")
        for call in message.get("tool_calls") or []:
            call.pop("index", None)
        return reply | {"choices": [choice | {"message": message}]}

    @staticmethod
    def build_events(reply: Json) -> list[Json]:
        [choice] = reply["choices"]
        delta = {"role": "assistant"} | choice["message"]
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": i} | call for i, call in enumerate(calls)]
        first = _build_choice(delta) | {"logprobs": choice.get("logprobs")}
        last: Json = omit_keys(choice, "message", "logprobs") | {"delta": {}}
        events = [omit_keys(reply, "usage") | {"choices": [each]} for each in (first, last)]
        return [*events, reply | {"choices": []}] if reply.get("usage") else events


class ChatForwarder(StreamForwarder):
    """Forwards each field of the message independently."""

    def _extract_tokens(self, event: Json) -> list[tuple[str, str]]:
        return [
            (field, token)
            for choice in event.get("choices") or []
            for field in ("reasoning_content", "reasoning", "content")
            if isinstance(token := (choice.get("delta") or {}).get(field), str)
        ]

    def _build_start_events(self) -> list[Json]:
        self._envelope = omit_keys(self._events[-1], "usage")
        return [self._build_delta("role", "assistant")]

    def _build_delta(self, field: str, text: str) -> Json:
        return self._envelope | {"choices": [_build_choice({field: text})]}

    def build_remaining_events(self, reply: Json) -> list[Json]:
        events = ChatProvider.build_events(reply | {"id": self._envelope.get("id")})
        delta = events[0]["choices"][0]["delta"]
        del delta["role"]
        for field in self.forwarded:
            delta[field] = self._get_remaining_text(field, delta.get(field) or "")
        return events


def _build_choice(delta: Json) -> Json:
    return {"index": 0, "delta": delta, "finish_reason": None}


def _read_message(message: Json) -> ReplyContent:
    calls = [_read_call(call) for call in message.get("tool_calls") or []]
    return ReplyContent(get_text(message.get("content")), calls)


def _read_call(call: Json) -> ProviderToolCall:
    function = call.get("function") or call["custom"]
    arguments = function.get("arguments") or ""
    encoded = arguments if isinstance(arguments, str) else encode_json(arguments)
    return ProviderToolCall(call.get("id") or "", function["name"], encoded, call)


def _restore_message(message: Json, stripped: StrippedContent) -> Json:
    content = _read_message(message)
    calls = [_replace_arguments(c.json, stripped.get_original_arguments(c)) for c in content.calls]
    for index, call in stripped.memory_calls.items():
        calls.insert(index, _ensure_json_arguments(call))
    text = stripped.get_original_text(content.text)
    return message | ({"content": text} if text else {}) | ({"tool_calls": calls} if calls else {})


def _build_tool_result(call: Json, text: str) -> Json:
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def _replace_arguments(call: Json, arguments: str) -> Json:
    if arguments == _read_call(call).arguments:
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}


def _ensure_json_arguments(call: Json) -> Json:
    """Replace invalid JSON with `{}`, since servers that apply a chat template reject it."""
    try:
        values.decode(_read_call(call).arguments)
    except (ValueError, RecursionError):
        return _replace_arguments(call, "{}") if call.get("function") else call
    return call
