"""Records what was stripped from each reply, so that later requests can restore it.

A model that is shown its earlier replies without their updates learns to omit updates.
"""

from msgspec import Struct

from atmem_adapters.clients.cache import LockedLruCache
from atmem_adapters.clients.content import Json, ProviderToolCall, ReplyContent
from atmem_sdk.protocol import TOOL_NAME


class StrippedContent(Struct, frozen=True):
    """The parts of one step that the agent did not receive, in the provider's JSON.

    Attributes:
        withheld_messages: The step's withheld replies, with their feedback.
        memory_calls: The last reply's calls to the memory tool, by index among all its calls.
        originals: The model's text and arguments, by call ID (None for text) and by the value
            that the agent received. A value that the agent has since edited is thus not restored.
    """

    withheld_messages: list[Json] = []
    memory_calls: dict[int, Json] = {}
    originals: dict[tuple[str | None, str], str] = {}

    def __bool__(self) -> bool:
        return bool(self.withheld_messages or self.memory_calls or self.originals)

    def get_original_text(self, text: str) -> str | None:
        return self.originals.get((None, text.strip()))

    def get_original_arguments(self, call: ProviderToolCall) -> str:
        return self.originals.get((call.id, call.arguments), call.arguments)


class StrippedContentIndex:
    """One request's access to the session's cache. A reply's key is its call IDs, or its text."""

    def __init__(self, cache: LockedLruCache[StrippedContent]) -> None:
        self._cache, self._history_keys = cache, set[str]()

    def find(self, reply: ReplyContent) -> StrippedContent:
        """Return what was stripped from `reply`, which is in the agent's history."""
        self._history_keys.add(key := _build_key(reply))
        return self._cache.get(key) or StrippedContent()

    def record(self, original: ReplyContent, edited: ReplyContent, withheld: list[Json]) -> None:
        """Cache what `edited` lacks. A key that repeats in one history is ambiguous, so drop it."""
        memory_calls = {i: c.json for i, c in enumerate(original.calls) if c.name == TOOL_NAME}
        agent_calls = (call for call in original.calls if call.name != TOOL_NAME)
        originals: dict[tuple[str | None, str], str] = {
            (edited_call.id, edited_call.arguments): call.arguments
            for edited_call, call in zip(edited.calls, agent_calls, strict=True)
            if edited_call.arguments != call.arguments
        }
        if edited.text != original.text:
            originals[None, edited.text.strip()] = original.text
        stripped = StrippedContent(withheld, memory_calls, originals)
        if (key := _build_key(edited)) and stripped and key not in self._history_keys:
            self._cache.set(key, stripped)
        else:
            self._cache.discard(key)


def _build_key(reply: ReplyContent) -> str:
    return " ".join(call.id for call in reply.calls) or reply.text.strip()
