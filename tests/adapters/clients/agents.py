"""Minimal agents that follow each provider's guide and contain no task memory code."""

import inspect
import json
from dataclasses import dataclass

PAY_SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "string"}},
    "required": ["id"],
    "additionalProperties": False,
}
GOAL = "Pay the invoices."


@dataclass
class AgentOutput:
    text: str
    calls: list
    output_tokens: int
    reply: object


class BaseAgent:
    """`run_step` sends the results of the pending calls, or else `text`, to the model."""

    tool_result = "ok"

    def __init__(
        self, client, run_until_complete, *, stream=False, tools="pay", schema=None, **kwargs
    ):
        self.client, self._run_until_complete, self.stream = client, run_until_complete, stream
        self.history, self.pending_calls, self.on_event = [], [], lambda event: None
        self.options = {"model": "m"} | self.build_options(tools, schema) | kwargs

    def resolve(self, value):
        return self._run_until_complete(value) if inspect.isawaitable(value) else value

    def call_model(self, resource, final_method, **arguments):
        if not self.stream:
            return self.resolve(resource.create(**self.options, **arguments))
        manager = resource.stream(**self.options, **arguments)
        if hasattr(manager, "__enter__"):
            with manager as events:
                self.events = [self.on_event(event) or event for event in events]
                return getattr(events, final_method)()

        async def read_stream():
            async with manager as events:
                self.events = [self.on_event(event) or event async for event in events]
                return await getattr(events, final_method)()

        return self.resolve(read_stream())


class ChatAgent(BaseAgent):
    def build_options(self, tools, schema):
        pay = {
            "type": "function",
            "function": {"name": "pay", "parameters": PAY_SCHEMA, "strict": True},
        }
        format_spec = {"name": "step", "schema": schema, "strict": True}
        return (
            ({"tools": [pay]} if tools else {})
            | (
                {"response_format": {"type": "json_schema", "json_schema": format_spec}}
                if schema
                else {}
            )
            | ({"stream_options": {"include_usage": True}} if self.stream else {})
        )

    def run_step(self, text=GOAL):
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": self.tool_result}
            for c in self.pending_calls
        ]
        messages = self.history + (results or [{"role": "user", "content": text}])
        reply = self.call_model(
            self.client.chat.completions, "get_final_completion", messages=messages
        )
        message = reply.choices[0].message
        self.history, self.pending_calls = [*messages, message.to_dict()], message.tool_calls or []
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in self.pending_calls]
        assert reply.choices[0].finish_reason in ("length", "tool_calls" if calls else "stop")
        return AgentOutput(message.content or "", calls, reply.usage.completion_tokens, reply)


class ResponsesAgent(BaseAgent):
    """Sends its full history in every request."""

    def build_options(self, tools, schema):
        pay = {"type": "function", "name": "pay", "parameters": PAY_SCHEMA, "strict": True}
        format_spec = {"type": "json_schema", "name": "step", "schema": schema, "strict": True}
        tool_options = (
            {"tools": [{"type": "computer"} if tools == "computer" else pay]} if tools else {}
        )
        return tool_options | ({"text": {"format": format_spec}} if schema else {})

    def run_step(self, text=GOAL):
        screenshot = {"type": "computer_screenshot", "image_url": "data:image/png;base64,AAAA"}
        new_items = [
            {"type": f"{call.type}_output", "call_id": call.call_id}
            | {"output": screenshot if call.type == "computer_call" else self.tool_result}
            for call in self.pending_calls
        ] or [{"role": "user", "content": text}]
        reply = self.send_items(new_items)
        self.pending_calls = [item for item in reply.output if item.type.endswith("_call")]
        calls = [
            (c.name, json.loads(c.arguments))
            if c.type == "function_call"
            else ("computer", c.actions[0].to_dict())
            for c in self.pending_calls
        ]
        return AgentOutput(reply.output_text, calls, reply.usage.output_tokens, reply)

    def send_items(self, new_items):
        reply = self.call_model(
            self.client.responses, "get_final_response", input=self.history + new_items
        )
        self.history += new_items + [item.to_dict(warnings=False) for item in reply.output]
        return reply


class ChainedAgent(ResponsesAgent):
    """Keeps its history on the server, with `previous_response_id`."""

    def send_items(self, new_items):
        reply = self.call_model(self.client.responses, "get_final_response", input=new_items)
        self.options["previous_response_id"] = reply.id
        return reply


class MessagesAgent(BaseAgent):
    def build_options(self, tools, schema):
        pay = {"name": "pay", "input_schema": PAY_SCHEMA}
        computer = {"type": "computer_toolset_20260801"}
        tool_options = {"tools": [computer if tools == "computer" else pay]} if tools else {}
        format_spec = {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
        return {"max_tokens": 1000} | tool_options | (format_spec if schema else {})

    def run_step(self, text=GOAL):
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": self.tool_result}
            for call in self.pending_calls
        ]
        messages = [*self.history, {"role": "user", "content": results or text}]
        reply = self.call_model(self.client.messages, "get_final_message", messages=messages)
        self.history = [*messages, {"role": "assistant", "content": list(reply.content)}]
        self.pending_calls = [block for block in reply.content if block.type == "tool_use"]
        calls = [(call.toolset_name or call.name, call.input) for call in self.pending_calls]
        assert reply.stop_reason in ("max_tokens", "tool_use" if calls else "end_turn")
        text = "".join(block.text for block in reply.content if block.type == "text")
        return AgentOutput(text, calls, reply.usage.output_tokens, reply)


AGENTS = {
    "chat": ChatAgent,
    "responses": ResponsesAgent,
    "chained": ChainedAgent,
    "messages": MessagesAgent,
}
