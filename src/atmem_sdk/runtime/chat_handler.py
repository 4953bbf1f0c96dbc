"""An agent handler for any OpenAI-compatible model, with no framework."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError, create_model

from atmem_sdk.chat_client import OPENAI_BASE_URL, ChatClient, ChatReply
from atmem_sdk.errors import AtmemError, PromptTooLong, Refused
from atmem_sdk.protocol.parse import read_json
from atmem_sdk.runtime.agent_handler import AgentHandler, Conversation, skip_item
from atmem_sdk.runtime.flow import Flow, is_async_callable
from atmem_sdk.runtime.json_values import convert_result, format_error
from atmem_sdk.state.values import quote

_COMPLETE_REASONS = (None, "stop", "tool_calls", "function_call", "eos", "end_turn", "tool_use")
_MAX_REMINDERS = 1


class ChatHandler(AgentHandler):
    """Gives each item, or each batch, a new conversation with a chat completions endpoint.

    A conversation ends as soon as its items are settled, so one call of the model is usual.

    Args:
        model: The model's name at the endpoint.
        tools: The bound tools, and any other sync or async functions that the model may call.
        base_url: The URL before `/chat/completions`.
        api_key: Sent as a bearer token.
        batch_size: The number of items in one conversation.
        instructions: Text that follows the task's goal in each prompt.
        allow_skip: Whether the model is also given `skip_item`.
        max_model_calls: The limit for a conversation, for each of its items.
        timeout: Seconds to wait for one reply.
        options: More keys for the request, such as `temperature`.
    """

    def __init__(
        self,
        model: str,
        tools: Sequence[Callable[..., Any]],
        *,
        base_url: str = OPENAI_BASE_URL,
        api_key: str | None = None,
        batch_size: int = 1,
        instructions: str | None = None,
        allow_skip: bool = True,
        max_model_calls: int = 8,
        timeout: float = 120,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(self.run_conversation, batch_size=batch_size, instructions=instructions)
        functions = [*tools, skip_item] if allow_skip else tools
        self._tools = {function.__name__: _FunctionTool(function) for function in functions}
        self._max_model_calls = max_model_calls
        self._client = ChatClient(
            model, base_url=base_url, api_key=api_key, timeout=timeout, options=options
        )

    @property
    def needs_event_loop(self) -> bool:
        return any(is_async_callable(tool.function) for tool in self._tools.values())

    def run_conversation(self, conversation: Conversation) -> Flow[str]:
        messages: list[dict[str, Any]] = [{"role": "user", "content": conversation.prompt}]
        schemas, reminder_count = [tool.schema for tool in self._tools.values()], 0
        for _ in range(self._max_model_calls * len(conversation.items)):
            try:
                reply: ChatReply = yield partial(
                    self._client.create_completion, messages, tools=schemas
                )
            except PromptTooLong as error:
                return str(error)
            if reply.finish_reason not in _COMPLETE_REASONS:
                return f"The model's reply ended with {reply.finish_reason!r}, so it was ignored."
            # Providers need their signed reasoning back, and some refuse null fields.
            message = {
                key: value for key, value in reply.message.items() if value not in (None, [])
            }
            messages.append({"role": "assistant", "content": ""} | message)
            for call in message.get("tool_calls", ()):
                result = yield from self._call_tool(call)
                messages.append(
                    {"role": "tool", "tool_call_id": call.get("id") or "", "content": result}
                )
            if not (open_ids := conversation.list_open_ids()):
                return ""
            if "tool_calls" not in message:
                if (reminder_count := reminder_count + 1) > _MAX_REMINDERS:
                    return f"The model said: {message.get('content', '')}"
                reminder = f"No tool has been called for {quote(open_ids)}. Make the tool call now."
                messages.append({"role": "user", "content": reminder})
        return f"The model reached max_model_calls. The last message was: {messages[-1]['content']}"

    def _call_tool(self, call: dict[str, Any]) -> Flow[str]:
        function = call.get("function") or {}
        arguments = function.get("arguments") or "{}"
        try:
            if isinstance(arguments, str):
                # Servers that apply a chat template refuse a history whose arguments are not JSON.
                function["arguments"] = "{}"
                arguments = read_json(arguments, "The arguments")
                function["arguments"] = quote(arguments)
            if (tool := self._tools.get(function.get("name", ""))) is None:
                raise Refused(f"There is no such tool. The tools are {quote(list(self._tools))}.")
            invocation = tool.bind_arguments(arguments)
        except Refused as refusal:
            return f"Refused. {refusal}"
        try:
            result = convert_result((yield invocation))
        except AtmemError:
            raise
        except Exception as error:
            return f"Error: {format_error(error)}"
        return result if isinstance(result, str) else quote(result)

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _FunctionTool:
    """A function with its JSON Schema. Aliases allow parameter names that pydantic reserves."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
        fields: dict[str, Any] = {
            f"field_{index}": (
                Any if each.annotation is each.empty else each.annotation,
                Field(... if each.default is each.empty else each.default, alias=each.name),
            )
            for index, each in enumerate(named)
        }
        self._names = dict(zip(fields, (each.name for each in named), strict=True))
        config = ConfigDict(
            coerce_numbers_to_str=True, extra="forbid" if len(named) == len(parameters) else "allow"
        )
        self._model = create_model(function.__name__, __config__=config, **fields)
        schema = self._model.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        description = inspect.getdoc(function) or ""
        self.schema = {
            "type": "function",
            "function": {
                "name": function.__name__,
                "description": description,
                "parameters": schema,
            },
        }

    def bind_arguments(self, arguments: object) -> Callable[[], Any]:
        """Return the call with a model's arguments. Raises `Refused` if they are not valid."""
        try:
            parsed = self._model.model_validate(arguments)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5]]
            raise Refused(f"The arguments are not valid: {quote(problems)}.") from None
        provided_keys = parsed.model_fields_set
        keywords = {
            name: getattr(parsed, key) for key, name in self._names.items() if key in provided_keys
        }
        return partial(self.function, **keywords, **parsed.model_extra or {})
