"""A chat model with scripted replies. Like a provider, it rejects unanswered tool calls."""

import json
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult


def build_reply(text="", **arguments_by_tool):
    """Return a reply that calls each tool. As with some providers, replies reuse call IDs."""
    aliases = {"update": "update_task_memory"}
    tool_calls = [
        {"name": aliases.get(name, name), "args": args, "id": f"call_{name}_{index}"}
        for name, arguments in arguments_by_tool.items()
        for index, args in enumerate(arguments if isinstance(arguments, list) else [arguments])
    ]
    return AIMessage(text, tool_calls=tool_calls)


def assert_calls_answered(messages):
    pending_ids = set()
    for message in messages:
        if isinstance(message, ToolMessage):
            pending_ids.remove(message.tool_call_id)
            continue
        assert not pending_ids, f"no result for {pending_ids}"
        if isinstance(message, AIMessage):
            pending_ids = {
                call["id"] for call in [*message.tool_calls, *message.invalid_tool_calls]
            }
    assert not pending_ids, f"no result for {pending_ids}"


class ScriptedModel(BaseChatModel):
    """`script` is a list of replies, or a function from the prompt to a reply."""

    script: Any
    prompts: list = []
    bound_tools: list = []

    @property
    def _llm_type(self):
        return "scripted"

    @property
    def views(self):
        return [prompt[-1].text for prompt in self.prompts]

    def bind_tools(self, tools, **options):
        self.bound_tools = list(tools)
        return self

    def _get_next_reply(self, messages):
        assert_calls_answered(messages)
        self.prompts.append(messages)
        reply = self.script(messages) if callable(self.script) else self.script.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return AIMessage(reply) if isinstance(reply, str) else reply.model_copy(deep=True)

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self._get_next_reply(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        reply = self._get_next_reply(messages)
        for character in reply.text:
            yield ChatGenerationChunk(message=AIMessageChunk(character))
        call_chunks = [
            {"name": call["name"], "id": call["id"], "index": index, "args": call["args"]}
            for index, call in enumerate([*reply.tool_calls, *reply.invalid_tool_calls])
        ]
        for call_chunk in call_chunks:
            if not isinstance(call_chunk["args"], str):
                call_chunk["args"] = json.dumps(call_chunk["args"])
        chunk = AIMessageChunk(
            "", tool_call_chunks=call_chunks, response_metadata=reply.response_metadata
        )
        yield ChatGenerationChunk(message=chunk)
