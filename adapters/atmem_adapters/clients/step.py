"""One step of an agent, in any API: selects the update channel and interprets the replies."""

import re
from collections import defaultdict
from functools import reduce
from typing import Any

import msgspec
from msgspec.structs import replace

from atmem_adapters.clients.content import Json, ProviderToolCall
from atmem_adapters.clients.provider import Provider, UnsupportedRequestError
from atmem_adapters.gui.styles import Style
from atmem_sdk import Refused
from atmem_sdk.protocol import TOOL_NAME, scan
from atmem_sdk.protocol.instructions import PROPERTY_NAME, UpdateChannel, build_instructions
from atmem_sdk.protocol.tool_prompt import ToolPrompt
from atmem_sdk.protocol.turn import Intent, ParsedReply, ToolCall
from atmem_sdk.runtime.external_calls import ToolResult
from atmem_sdk.runtime.turn_driver import TurnResult
from atmem_sdk.state import values

MAX_RAISED_TOKEN_LIMIT = 4096
"""An output limit this high fits an update, and may already be the model's maximum."""

_DONE = "done|finish|finished|terminate|final_answer|final_result|task_complete|attempt_completion"
_STOP_PATTERN = re.compile(
    rf'^(?:{_DONE})\(|(?<!\\)"(?:action|action_type)"\s*:\s*"(?:{_DONE}|status)"'
    r'|"action"\s*:\s*\[?\s*\{\s*"done"\s*:\s*\{|\A\{(?:[^"{]|"(?:[^"\\]|\\.)*+")*?"done"\s*:\s*true'
)
_FAILURE_PATTERN = re.compile(
    r'(?<!\\)"success"\s*:\s*false|"(?:goal_)?status"\s*:\s*"(?:fail|failure|infeasible)"'
)
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def get_forced_tool(provider: Provider) -> Json | None:
    """Return the request's only tool if the model must call it. It acts as a response schema."""
    is_forced = provider.tool_choice in ("named", "required") and len(provider.tools) == 1
    tool = provider.tools[0] if is_forced else {}
    return tool if provider.TOOL_SCHEMA_KEY in tool else None


class AgentStep:
    """Adds the task memory to a request, and removes it from the reply."""

    def __init__(
        self,
        provider: Provider,
        style: Style | None,
        prompt: ToolPrompt,
        done_pattern: str | None,
        extra_output_tokens: int,
    ) -> None:
        if parameters := provider.list_unsupported_parameters():
            raise UnsupportedRequestError(
                f"The task memory cannot withhold a reply when {parameters[0]!r} is set. Omit it, "
                "or send the header 'atmem-step: no' to make this request without the memory."
            )
        if any(tool.get("name") == TOOL_NAME for tool in provider.tools):
            message = f"The request already has the tool {TOOL_NAME}. Add the memory only once."
            raise UnsupportedRequestError(message)
        self.provider, self._style, self._done_pattern = provider, style, done_pattern
        self._forced_tool = tool = get_forced_tool(provider)
        self._is_json = provider.response_format is not None
        self._channel: UpdateChannel = "block"
        if provider.tools and not tool:
            self._channel = "tool"
        elif tool or self._is_json:
            self._channel = "property"
            spec = tool or provider.response_format or {}
            if (key := provider.TOOL_SCHEMA_KEY if tool else "schema") in spec:
                spec[key] = _add_update_property(spec[key])
        for key in provider.TOKEN_LIMIT_KEYS:
            if 0 < (limit := provider.body.get(key) or 0) < MAX_RAISED_TOKEN_LIMIT:
                provider.body[key] = min(limit + extra_output_tokens, MAX_RAISED_TOKEN_LIMIT)
        self._has_bindings = prompt.mode.startswith("bound")
        self.tool_results = _pair_results(*provider.read_last_turn()) if self._has_bindings else []
        if self._channel == "tool":
            provider.add_memory(prompt.instructions, prompt.schema)
        else:
            placement = f"\n\n{style.placement}" if style and self._channel == "block" else ""
            provider.add_memory(build_instructions(self._channel) + placement, None)

    @property
    def can_forward_text(self) -> bool:
        """Whether all the agent's actions are tool calls, so that text is never an action."""
        return self._channel == "tool" and not self._is_json and not self._style

    def parse_reply(self, reply: Json) -> ParsedReply:
        text, all_calls, is_complete = self.provider.read_reply(reply)
        updates = [call.arguments for call in all_calls if call.name == TOOL_NAME]
        calls = [call for call in all_calls if call.name != TOOL_NAME]
        if self._forced_tool:
            for index, call in enumerate(calls):
                arguments, call_updates = _split_update_property(call.arguments)
                calls[index] = call._replace(arguments=arguments)
                updates += call_updates
        elif self._channel == "property":
            text, updates = _split_update_property(text)
        intent = self._infer_intent(text, calls) if is_complete else "act"
        external_calls = list(map(_convert_call, calls)) if self._has_bindings else []
        text = "" if self._is_json else text
        return ParsedReply(text, updates, intent, not is_complete, external_calls)

    def _infer_intent(self, text: str, calls: list[ProviderToolCall]) -> Intent | None:
        if not (actions := [f"{call.name}({call.arguments})" for call in calls]):
            action = scan(text).text().strip()
            if self._channel == "tool" or self._forced_tool or (text and not action):
                return None
            if self._style and not self._done_pattern:
                return self._style.intent(action) or "act"
            actions = [action]
        stops = [each for each in actions if re.search(self._done_pattern or _STOP_PATTERN, each)]
        if not stops:
            return "act"
        return "give_up" if _FAILURE_PATTERN.search(stops[0]) else "stop"

    def build_agent_reply(self, result: TurnResult[Json]) -> Json | None:
        """Return the agent's reply, or None if the run ended and its format cannot express that."""
        provider = self.provider
        if result.is_released:
            reply = provider.edit_reply(result, self._get_edited_text(result), self._edit_call)
            history = [m for each in result.withheld for m in provider.build_withheld_history(each)]
            original, edited = provider.read_reply(result.reply), provider.read_reply(reply)
            provider.stripped_index.record(original, edited, history)
        elif self._is_json or (provider.tools and provider.tool_choice != "auto"):
            return None
        else:
            reason = describe_ending(result)
            text = self._style.format_failure(reason) if self._style else reason
            reply = provider.edit_reply(result, text, lambda _: None)
        replies = [*(withheld.reply for withheld in result.withheld), result.reply]
        usage = reduce(_add_usage, (each.get("usage") for each in replies))
        return reply | {"usage": usage} if usage else reply

    def _get_edited_text(self, result: TurnResult[Json]) -> str | None:
        """Return the text for the agent, or None if it is the model's own text."""
        (original, calls, _), text = self.provider.read_reply(result.reply), result.text
        if self._is_json:
            text = _split_update_property(original)[0] if self._channel == "property" else original
        elif not (text or calls) and result.withheld and result.withheld[-1].reason_code == "saved":
            # A model that gave its answer together with its last update often adds nothing.
            text = scan(self.provider.read_reply(result.withheld[-1].reply).text).text()
        return None if text == original else text

    def _edit_call(self, call: ProviderToolCall) -> str | None:
        if call.name == TOOL_NAME:
            return None
        return _split_update_property(call.arguments)[0] if self._forced_tool else call.arguments


def describe_ending(result: TurnResult[Any]) -> str:
    """Return why a run ended without the model's action."""
    return f"I gave up: {result.reason}" if result.ending == "gave_up" else result.reason or ""


def _convert_call(call: ProviderToolCall) -> ToolCall:
    return ToolCall(call.id, call.name, call.arguments)


def _pair_results(calls: list[ProviderToolCall], results: list[ToolResult]) -> list[ToolResult]:
    """Return `results`, each with its call. Calls that share an ID are paired in order."""
    pending: defaultdict[str, list[ToolCall]] = defaultdict(list)
    for call in reversed(calls):
        pending[call.id].append(_convert_call(call))
    return [replace(r, call=pending[r.call_id].pop()) if pending[r.call_id] else r for r in results]


def _add_usage(earlier: Any, later: Any) -> Any:
    match earlier, later:
        case dict(), dict():
            return {key: _add_usage(earlier.get(key), later.get(key)) for key in later | earlier}
        case (None, value) | (value, None) | (str() | bool(), value):
            return value
        case (int(), int()) | (list(), list()):
            return earlier + later
    return float(earlier) + float(later)


def _add_update_property(schema: Json) -> Json:
    """Add the update as the first property, so that a model writes it before its action."""
    if schema.get("type") != "object" or PROPERTY_NAME in schema.get("properties", {}):
        message = f"The reply's schema must be an object with no {PROPERTY_NAME!r} property."
        raise UnsupportedRequestError(message)
    properties = {PROPERTY_NAME: {"type": ["string", "null"]}} | schema.get("properties", {})
    required = [PROPERTY_NAME, *schema.get("required", [])]
    return schema | {"properties": properties, "required": required}


def _split_update_property(text: str) -> tuple[str, list[str]]:
    """Return JSON `text` without the update property, and the update. Values keep their bytes."""
    if f'"{PROPERTY_NAME}"' not in text:
        return text, []
    try:
        members = _decode_members(text)
        if (raw := members.pop(PROPERTY_NAME, None)) is None:
            return text, []
        value = values.decode(b'{"value":%b}' % bytes(raw))["value"]
    except (ValueError, RecursionError):
        feedback = "The reply is not one whole JSON object. Write it again."
        raise Refused(feedback, "invalid_reply") from None
    update = value if isinstance(value, str) else bytes(raw).decode()
    return msgspec.json.encode(members).decode(), [] if update in ("", "null") else [update]
