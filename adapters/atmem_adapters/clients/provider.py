"""The `Provider` protocol, which each provider API implements for one request of the agent."""

from typing import Any, ClassVar, NamedTuple, Protocol

from atmem_adapters.clients.cache import LockedLruCache
from atmem_adapters.clients.content import (
    CallEditor,
    Json,
    ProviderToolCall,
    ReplyContent,
    get_text,
)
from atmem_adapters.clients.forwarder import StreamForwarder
from atmem_adapters.clients.stripped_content import StrippedContent, StrippedContentIndex
from atmem_sdk import AtmemError
from atmem_sdk.runtime.external_calls import ToolResult
from atmem_sdk.runtime.turn_driver import ModelRequest, TurnResult, WithheldReply

SYSTEM_ROLES = ("system", "developer")


class UnsupportedRequestError(AtmemError):
    """Raised for a request to which the task memory cannot be added."""


class ReplyCaches(NamedTuple):
    """A session's records of earlier replies. An API that stores responses uses the second."""

    stripped_contents: LockedLruCache[StrippedContent]
    response_records: LockedLruCache[Any]


class Provider(Protocol):
    """Translates one request of the agent into one or more model requests, called rounds.

    Attributes:
        body: The request body, which `add_memory` modifies.
        messages: The conversation in the request.
        tools: The agent's tools, each with its name and schema at the top level.
        response_format: The format of a JSON reply, with an optional `schema`. None for text.
        tool_choice: `auto`, `none`, `required`, or `named` if one tool is forced.
    """

    TOKEN_LIMIT_KEYS: ClassVar[tuple[str, ...]]
    TOOL_SCHEMA_KEY: ClassVar[str] = "parameters"
    UNSUPPORTED_KEYS: ClassVar[tuple[str, ...]] = ()
    STREAM_TERMINATOR: ClassVar[bytes] = b""
    body: Json
    messages: list[Json]
    tools: list[Json]
    response_format: Json | None
    tool_choice: str
    forwarder: StreamForwarder
    stripped_index: StrippedContentIndex

    def __init__(self, body: Json, caches: ReplyCaches) -> None:
        self.body, self.stripped_index = body, StrippedContentIndex(caches.stripped_contents)

    def get_initial_prompts(self) -> tuple[str, str]:
        """Return the system prompt and the first user message."""
        system_prompt, user_prompt = (
            next((get_text(m["content"]) for m in self.messages if m.get("role") in roles), "")
            for roles in (SYSTEM_ROLES, ("user",))
        )
        return system_prompt, user_prompt

    def has_history(self) -> bool:
        """Return whether the model has already replied in this conversation."""
        return any(message["role"] == "assistant" for message in self.messages[:-1])

    def list_unsupported_parameters(self) -> list[str]:
        """Return the request's parameters that make it impossible to withhold a reply."""
        return [key for key in self.UNSUPPORTED_KEYS if self.body.get(key)]

    def build_passthrough_body(self) -> Json | None:
        """Return the body of a request that is not a step, or None to send it unchanged."""
        return None

    def read_last_turn(self) -> tuple[list[ProviderToolCall], list[ToolResult]]:
        """Return the tool calls of the request's last reply, and the results that follow it."""

    def add_memory(self, instructions: str, memory_tool: Json | None) -> None:
        """Add `instructions` and `memory_tool`, and restore stripped content to the history."""

    def build_request(self, request: ModelRequest[Json]) -> Json:
        """Return the body for the next round. Call it once per round, in order."""

    def read_reply(self, reply: Json) -> ReplyContent:
        """Return the text and tool calls of `reply`."""

    def edit_reply(self, result: TurnResult[Json], text: str | None, edit: CallEditor) -> Json:
        """Return the agent's reply: `edit` changes its calls, and `text`, if given, its text."""

    def build_withheld_history(self, withheld: WithheldReply[Json]) -> list[Json]:
        """Return a withheld reply and its feedback as messages that are valid in later steps."""

    @staticmethod
    def assemble_reply(events: list[Json]) -> Json:
        """Return the reply that a stream's `events` form. Raise `EOFError` if they end early."""

    @staticmethod
    def build_events(reply: Json) -> list[Json]:
        """Return the stream events that form `reply`."""
