"""Forwards the safe parts of a streamed reply to the agent before the turn is decided.

Those are the model's reasoning, and its text when that is neither an action nor subject to the
guard. If the reply is then withheld, the forwarded text becomes a prefix of the agent's reply.
"""

import re
from abc import ABC, abstractmethod

from atmem_adapters.clients.content import Json

_ROUND_SEPARATOR = "\n\n"
_TEXT_FIELDS = ("content", "text")
_BLOCK_START = re.compile(r"(?i)(?:```\w*\s*)?<task_memory")
_PARTIAL_BLOCK_START = re.compile(r"(?:`{1,3}\w{0,16})?\s{0,16}(?:<\w{0,10})?\Z")


class StreamForwarder(ABC):
    """Produces the agent's stream for one step, across all its rounds.

    Attributes:
        forwarded: By field, the fragments from the last round that forwarded any.
    """

    def __init__(self) -> None:
        self.forwarded: dict[str, list[str]] = {}

    def start_round(self, *, forward_text: bool) -> None:
        """Start a round. Its reasoning is always forwarded, and its text if `forward_text`."""
        self._forward_text, self._buffered_text = forward_text, ""
        self._earlier_fields, self._events = set(self.forwarded), list[Json]()

    def handle_event(self, event: Json) -> list[Json]:
        """Return the events to send to the agent for one `event` from the model."""
        self._events.append(event)
        events: list[Json] = []
        for field, token in self._extract_tokens(event):
            if not (fragment := self._filter_text(token) if field in _TEXT_FIELDS else token):
                continue
            events += [] if self.forwarded else self._build_start_events()
            if field in self._earlier_fields:
                self._earlier_fields.remove(field)
                self.forwarded[field] = []
                events.append(self._build_delta(field, _ROUND_SEPARATOR))
            self.forwarded.setdefault(field, []).append(fragment)
            events.append(self._build_delta(field, fragment))
        return events

    def _filter_text(self, token: str) -> str:
        """Return the text that is certainly outside an update block, and buffer the rest."""
        if not self._forward_text:
            return ""
        text = self._buffered_text + token
        block = _BLOCK_START.search(text)
        boundary = block or _PARTIAL_BLOCK_START.search(text)
        assert boundary, "_PARTIAL_BLOCK_START matches the empty suffix"
        self._forward_text, self._buffered_text = not block, text[boundary.start() :]
        return text[: boundary.start()].rstrip() if block else text[: boundary.start()]

    def _get_forwarded_text(self, field: str) -> str:
        return "".join(self.forwarded[field])

    def _strip_forwarded_prefix(self, field: str, text: str) -> str | None:
        """Return `text` without the forwarded text, or None if it does not start with that."""
        prefix, text = self._get_forwarded_text(field).lstrip(), text.lstrip()
        return text[len(prefix) :] if text.startswith(prefix.rstrip()) else None

    def _get_remaining_text(self, field: str, text: str) -> str:
        suffix = self._strip_forwarded_prefix(field, text)
        return (text and _ROUND_SEPARATOR + text) if suffix is None else suffix

    @abstractmethod
    def _extract_tokens(self, event: Json) -> list[tuple[str, str]]:
        """Return the field and value of each token in `event` that may be forwarded."""

    @abstractmethod
    def _build_start_events(self) -> list[Json]:
        """Return the events that precede the first token."""

    @abstractmethod
    def _build_delta(self, field: str, text: str) -> Json: ...

    @abstractmethod
    def build_remaining_events(self, reply: Json) -> list[Json]:
        """Return the events that complete the forwarded ones to form `reply`."""
