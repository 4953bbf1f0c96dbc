"""The `Provider` for the Messages API."""

from atmem_adapters.clients.anthropic_messages import replay, streaming
from atmem_adapters.clients.content import (
    CallEditor,
    Json,
    ProviderToolCall,
    ReplyContent,
    encode_json,
    get_text,
    join_contents,
    replace_parts,
    to_parts,
)
from atmem_adapters.clients.provider import Provider, ReplyCaches
from atmem_sdk.protocol.changes import render_view_update
from atmem_sdk.protocol.view import escape_view_tags
from atmem_sdk.runtime.external_calls import ToolResult
from atmem_sdk.runtime.turn_driver import ModelRequest, TurnResult, WithheldReply
from atmem_sdk.state import values

_TOOL_CHOICES = {"any": "required", "tool": "named"}
_COMPLETE_REASONS = ("end_turn", "stop_sequence", "tool_use")


class MessagesProvider(Provider):
    TOKEN_LIMIT_KEYS = ("max_tokens",)
    TOOL_SCHEMA_KEY = "input_schema"
    forwarder: streaming.MessagesForwarder
    assemble_reply = staticmethod(streaming.assemble_reply)
    build_events = staticmethod(streaming.build_events)

    def __init__(self, body: Json, caches: ReplyCaches) -> None:
        super().__init__(body, caches)
        self.messages, self.forwarder = body["messages"], streaming.MessagesForwarder()
        self._added_messages: list[Json] = []
        self.tools = list(body.get("tools") or [])
        output_config = body.get("output_config") or {}
        self.response_format = output_config.get("format") or body.get("output_format")
        choice = (body.get("tool_choice") or {}).get("type", "auto")
        self.tool_choice = _TOOL_CHOICES.get(choice, choice)

    def get_initial_prompts(self) -> tuple[str, str]:
        return get_text(self.body.get("system")), get_text(self.messages[0]["content"])

    def build_passthrough_body(self) -> Json | None:
        if not any(map(replay.has_payload, _list_blocks(self.messages))):
            return None
        return self.body | {"messages": replay.strip_thinking(self.messages)}

    def read_last_turn(self) -> tuple[list[ProviderToolCall], list[ToolResult]]:
        results: list[ToolResult] = []
        for message in reversed(self.body["messages"]):
            blocks = to_parts(message["content"])
            if message["role"] == "assistant" and results:
                return _read_blocks(blocks).calls, results
            results[:0] = [
                ToolResult(b["tool_use_id"], get_text(b.get("content")), bool(b.get("is_error")))
                for b in blocks
                if b["type"] == "tool_result"
            ]
        return [], results

    def add_memory(self, instructions: str, memory_tool: Json | None) -> None:
        body = self.body
        body["system"] = join_contents(body.get("system"), instructions)
        if tool := dict(memory_tool or {}):
            body["tools"].append({"input_schema": tool.pop("parameters"), **tool})
        self.messages = [escape_view_tags(m) if m["role"] == "user" else m for m in self.messages]
        last = self.messages[-1]
        if body.get("cache_control") and last["role"] == "user":
            # An automatic cache breakpoint would fall on the view, which may never be sent again.
            *blocks, last_block = to_parts(last["content"])
            last["content"] = [*blocks, {"cache_control": body.pop("cache_control")} | last_block]
        self._history = replay.ReplayedHistory(self.messages, instructions, self._restore_reply)

    def _restore_reply(self, blocks: list[Json]) -> replay.RestoredReply | None:
        content = _read_blocks(blocks)
        if not (stripped := self.stripped_index.find(content)):
            return None
        blocks = [_edit_block(block, stripped.get_original_arguments) or block for block in blocks]
        if text := stripped.get_original_text(content.text):
            blocks = replace_parts(blocks, "text", {"type": "text", "text": text})
        index = next((i for i, b in enumerate(blocks) if b["type"] == "tool_use"), len(blocks))
        blocks[index:index] = stripped.memory_calls.values()
        return stripped.withheld_messages, blocks

    def build_request(self, request: ModelRequest[Json]) -> Json:
        history, added = self._history, self._added_messages
        user_blocks: list[Json] = []
        if request.withheld:
            reply_messages, user_blocks = _split_withheld_reply(request.withheld[-1])
            added += reply_messages
        if not _has_pending_server_tool(history.messages + added):
            view, history.shown = render_view_update(request.view, history.shown)
            user_blocks += to_parts(view)
        added += [{"role": "user", "content": user_blocks}] if user_blocks else []
        messages = history.messages
        is_text = all(block["type"] == "text" for block in to_parts(messages[-1]["content"]))
        trailing_roles = ("system", "assistant") if is_text else ("system",)  # Keep a prefill last.
        index = replay.find_insertion_index(messages, trailing_roles)
        return self.body | {"messages": [*messages[:index], *added, *messages[index:]]}

    def read_reply(self, reply: Json) -> ReplyContent:
        is_complete = reply.get("stop_reason") in _COMPLETE_REASONS
        return _read_blocks(reply["content"])._replace(is_complete=is_complete)

    def edit_reply(self, result: TurnResult[Json], text: str | None, edit: CallEditor) -> Json:
        reply, original = result.reply, result.reply["content"]
        blocks = [edited for block in original if (edited := _edit_block(block, edit))]
        if text is not None and any(block["type"] == "text" for block in blocks):
            blocks = replace_parts(blocks, "text", {"type": "text", "text": text} if text else None)
        elif text:
            blocks += to_parts(text)
        if not result.is_released:
            original = blocks = [block for block in blocks if block["type"] == "text"]
            reply = reply | {"stop_reason": "end_turn"}
        blocks = self.forwarder.prepend_forwarded(blocks)
        content = self._history.attach_payload(original, blocks, self._added_messages)
        return reply | {"content": content}

    def build_withheld_history(self, withheld: WithheldReply[Json]) -> list[Json]:
        reply_messages, feedback = _split_withheld_reply(withheld)
        return [*replay.strip_thinking(reply_messages), {"role": "user", "content": feedback}]


def _list_blocks(messages: list[Json]) -> list[Json]:
    return [block for message in messages for block in to_parts(message["content"])]


def _read_blocks(blocks: list[Json]) -> ReplyContent:
    text = get_text([block for block in blocks if block["type"] == "text"])
    return ReplyContent(text, [_read_call(b) for b in blocks if b["type"] == "tool_use"])


def _read_call(block: Json) -> ProviderToolCall:
    return ProviderToolCall(block["id"], block["name"], encode_json(block["input"]), block)


def _edit_block(block: Json, edit: CallEditor) -> Json | None:
    if block["type"] != "tool_use":
        return block
    call = _read_call(block)
    if (arguments := edit(call)) is None:
        return None
    return block if arguments == call.arguments else block | {"input": values.decode(arguments)}


def _split_withheld_reply(withheld: WithheldReply[Json]) -> tuple[list[Json], list[Json]]:
    """Return the reply as one message, or none if it is empty, and the blocks of its feedback."""
    blocks = [b for b in withheld.reply["content"] if b["type"] != "text" or b["text"].strip()]
    is_error = withheld.reason_code != "saved"
    results = replay.build_tool_results(blocks, withheld.feedback, is_error=is_error)
    messages = [{"role": "assistant", "content": blocks}] if blocks else []
    return messages, results or to_parts(withheld.feedback)


def _has_pending_server_tool(messages: list[Json]) -> bool:
    """Return whether the model's turn is paused, when the API accepts only tool results."""
    blocks = _list_blocks(messages)
    call_ids = {b["id"] for b in blocks if b["type"] in ("server_tool_use", "mcp_tool_use")}
    return bool(call_ids - {block.get("tool_use_id") for block in blocks})
