"""The `Provider` for the Responses API, whose history is in the request or on the server."""

from msgspec import Struct

from atmem_adapters.clients import content
from atmem_adapters.clients.cache import LockedLruCache
from atmem_adapters.clients.content import CallEditor, Json, ProviderToolCall, ReplyContent
from atmem_adapters.clients.openai_responses import items, streaming
from atmem_adapters.clients.provider import SYSTEM_ROLES, Provider, ReplyCaches
from atmem_adapters.clients.stripped_content import StrippedContentIndex
from atmem_sdk.protocol import TOOL_NAME
from atmem_sdk.protocol.changes import ViewHistory, render_view_update
from atmem_sdk.runtime.external_calls import ToolResult
from atmem_sdk.runtime.turn_driver import ModelRequest, TurnResult, WithheldReply
from atmem_sdk.state import values

_ECHOED_KEYS = ("instructions", "text", "max_output_tokens", "tool_choice")


class _ResponseRecord(Struct, frozen=True):
    """The calls of a response that the agent may not have received, and the model's last view."""

    pending_calls: list[Json] = []
    shown: ViewHistory = ViewHistory()


class ResponsesProvider(Provider):
    TOKEN_LIMIT_KEYS = ("max_output_tokens",)
    UNSUPPORTED_KEYS = ("background", "conversation", "prompt")
    forwarder: streaming.ResponsesForwarder
    assemble_reply = staticmethod(streaming.assemble_reply)
    build_events = staticmethod(streaming.build_events)

    def __init__(self, body: Json, caches: ReplyCaches) -> None:
        super().__init__(body, caches)
        # A stream starts with its response's ID, and an agent must not continue a withheld one.
        self._is_stored = body.get("store") is not False
        self.forwarder = streaming.ResponsesForwarder(
            None if self._is_stored else self._restore_echo
        )
        self._records: LockedLruCache[_ResponseRecord] = caches.response_records
        self._previous_id = body.get("previous_response_id") or ""
        given = body.get("input") or []
        self.messages = [items.build_user_message(given)] if isinstance(given, str) else given
        self._echo = values.decode(values.encode({k: body[k] for k in _ECHOED_KEYS if k in body}))
        self.tools = list(body.get("tools") or [])
        spec = (body.get("text") or {}).get("format") or {"type": "text"}
        self.response_format = None if spec["type"] == "text" else spec
        choice = body.get("tool_choice") or "auto"
        self.tool_choice = choice if isinstance(choice, str) else choice.get("mode", "named")

    def get_uncached_response_id(self) -> str | None:
        """Return `previous_response_id` if this session has no record of that response."""
        return None if self._records.get(self._previous_id) else self._previous_id or None

    def cache_previous_response(self, response: Json) -> None:
        calls = items.list_client_calls(response["output"])
        self._records.set(self._previous_id, _ResponseRecord(calls))

    def _get_previous_record(self) -> _ResponseRecord:
        return self._records.get(self._previous_id) or _ResponseRecord()

    def get_initial_prompts(self) -> tuple[str, str]:
        system_prompt, user_prompt = super().get_initial_prompts()
        return self.body.get("instructions") or system_prompt, user_prompt

    def has_history(self) -> bool:
        roles = {item.get("role") for item in self.messages}
        return bool(self._previous_id or roles - {"user", *SYSTEM_ROLES})

    def build_passthrough_body(self) -> Json | None:
        restored = self._restore_input(None)
        return None if len(restored) == len(self.messages) else self.body | {"input": restored}

    def read_last_turn(self) -> tuple[list[ProviderToolCall], list[ToolResult]]:
        """Return every call and result in the input, since call IDs are unique in this API."""
        calls = [items.read_call(i) for i in self.messages if i.get("type") == "function_call"]
        outputs = [item for item in self.messages if item.get("type") == "function_call_output"]
        return calls, [ToolResult(i["call_id"], content.get_text(i["output"])) for i in outputs]

    def add_memory(self, instructions: str, memory_tool: Json | None) -> None:
        body, self.messages = self.body, self._restore_input(self.stripped_index)
        body["instructions"] = content.join_contents(body.get("instructions"), instructions)
        if memory_tool:
            body["tools"].append({"type": "function", "strict": False, **memory_tool})
            if isinstance(choice := body.get("tool_choice"), dict) and "tools" in choice:
                choice["tools"].append({"type": "function", "name": TOOL_NAME})

    def _restore_input(self, index: StrippedContentIndex | None) -> list[Json]:
        """Return the agent's input, with an output for every call that was stripped."""
        answered_ids = {item.get("call_id") for item in self.messages}
        calls = self._get_previous_record().pending_calls
        calls = [c for c in calls if c.get("call_id") not in answered_ids and not c.get("async")]
        return [*items.build_call_outputs(calls), *items.restore_items(self.messages, index)]

    def build_request(self, request: ModelRequest[Json]) -> Json:
        """Continue the agent's response in every round, so a withheld one needs no outputs."""
        view, self._shown = render_view_update(request.view, self._get_previous_record().shown)
        inputs = list(self.messages)
        for withheld in request.withheld:
            # The server can read reasoning again only if it is stored or encrypted.
            reasoning = [item for item in withheld.reply["output"] if item["type"] == "reasoning"]
            verbatim = self._is_stored or all(item.get("encrypted_content") for item in reasoning)
            inputs += items.build_withheld_items(withheld, verbatim=verbatim)
        return self.body | {"input": [*inputs, items.build_user_message(view)]}

    def read_reply(self, reply: Json) -> ReplyContent:
        parts = [part for item in items.list_messages(reply["output"]) for part in item["content"]]
        is_refusal = any(part["type"] == "refusal" for part in parts)
        is_complete = reply.get("status", "completed") == "completed" and not is_refusal
        return items.read_items(reply["output"])._replace(is_complete=is_complete)

    def edit_reply(self, result: TurnResult[Json], text: str | None, edit: CallEditor) -> Json:
        reply, calls = result.reply, items.list_client_calls(result.reply["output"])
        output, stripped_calls = [], []
        for item in reply["output"]:
            if item not in calls:
                output.append(item)
            elif (arguments := edit(items.read_call(item))) is None:
                stripped_calls.append(item)
                if output and output[-1]["type"] == "reasoning":
                    output[-1] = items.attach_call(output[-1], item)
            else:
                output.append(item | {"arguments": arguments} if "arguments" in item else item)
        if text is not None:
            output = items.replace_message_text(output, text, reply["id"])
        self._records.set(reply["id"], _ResponseRecord(stripped_calls, self._shown))
        return self._restore_echo(reply) | {"output": self.forwarder.prepend_forwarded(output)}

    def build_withheld_history(self, withheld: WithheldReply[Json]) -> list[Json]:
        return items.build_withheld_items(withheld, verbatim=False)

    def _restore_echo(self, reply: Json) -> Json:
        """Return `reply` with the request parameters that it echoes as the agent sent them."""
        tools = [tool for tool in reply.get("tools") or [] if tool.get("name") != TOOL_NAME]
        echo = {"instructions": None} | self._echo | {"tools": tools}
        return reply | {key: echo[key] for key in echo if key in reply}
