"""Rebuilds the history that the model saw, since the Messages API requires it to be append-only.

A thinking block's signature covers everything sent before it, including the views. What the
adapter adds to a turn is therefore encoded in that signature, which agents send back unchanged, so
a conversation survives a restart or a move to another proxy. A turn without thinking has no
signature: later requests omit its view, and restore its update from the session's cache.
"""

import hashlib
from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct, field

from atmem_adapters.clients.content import Json, to_parts
from atmem_adapters.clients.opaque_payload import decode_payload, encode_payload, is_payload
from atmem_sdk.protocol.changes import ViewHistory
from atmem_sdk.protocol.turn import SAVED

RestoredReply: TypeAlias = tuple[list[Json], list[Json]]
"""The messages that the adapter added before a reply, and the reply's original blocks."""

_SIGNATURE_KEYS = {"thinking": "signature", "redacted_thinking": "data"}


class _SignaturePayload(Struct, frozen=True):
    """The data that restores one reply, and the messages before it, to their original form.

    Attributes:
        history_digest: Identifies the turns that were replayed before this one.
        added_messages: The views and withheld replies that preceded the reply.
        original_blocks: The blocks that were edited or removed, each with its original index.
        replacement_indexes: The indexes, in the agent's copy, of the blocks that replaced them.
        block_count: The number of blocks in the agent's copy.
        signature: The model's own signature.
    """

    history_digest: str = field(name="follows")
    added_messages: list[Json] = field(name="before")
    shown: ViewHistory
    original_blocks: list[tuple[int, Json]] = field(name="originals")
    replacement_indexes: list[int] = field(name="stand_ins")
    block_count: int = field(name="length")
    signature: str = field(name="seal")


class ReplayedHistory:
    """The agent's messages, restored to the form in which the model saw them.

    Args:
        instructions: The text added to the system prompt. It seeds the history's digest.
        restore: Restores a reply that has no usable payload, or returns None.
    """

    def __init__(
        self,
        messages: list[Json],
        instructions: str,
        restore: Callable[[list[Json]], RestoredReply | None],
    ) -> None:
        self.messages, self.shown = list[Json](), ViewHistory()
        self._digest, self._restore = _compute_digest(instructions), restore
        pending_results: list[Json] = []
        for message in messages:
            if message["role"] == "assistant":
                pending_results = self._append_reply(message)
            elif pending_results and message["role"] == "user":
                content, pending_results = pending_results + to_parts(message["content"]), []
                self.messages.append(message | {"content": content})
            else:
                self.messages.append(message)

    def attach_payload(
        self, original: list[Json], edited: list[Json], added_messages: list[Json]
    ) -> list[Json]:
        """Return the `edited` blocks, with a first signature that restores the `original` ones."""
        first = next(filter(_is_thinking, edited), None)
        if first is None:
            return edited
        unchanged_ids = set(map(id, original)) & set(map(id, edited))
        changed = [(i, block) for i, block in enumerate(original) if id(block) not in unchanged_ids]
        indexes = [i for i, block in enumerate(edited) if id(block) not in unchanged_ids]
        signature = next(map(_get_signature, filter(_is_thinking, original)), "")
        payload = _SignaturePayload(
            self._digest, added_messages, self.shown, changed, indexes, len(edited), signature
        )
        return [_set_signature(b, encode_payload(payload)) if b is first else b for b in edited]

    def _append_reply(self, message: Json) -> list[Json]:
        """Append a restored reply, and return the tool results for its stripped calls."""
        blocks, payload = to_parts(message["content"]), None
        if len(signed := list(filter(has_payload, blocks))) == 1:
            payload = decode_payload(_get_signature(signed[0]), _SignaturePayload)
        restored = self._restore([block for block in blocks if not _is_thinking(block)])
        if payload and (payload.history_digest, payload.block_count) == (self._digest, len(blocks)):
            added_messages, content = payload.added_messages, _apply_payload(blocks, payload)
            self._digest = _compute_digest(self._digest + payload.signature)
            is_compacted = any(block["type"] == "compaction" for block in content)
            self.shown = ViewHistory() if is_compacted else payload.shown
        elif restored:
            # Another process lacks the cache entry, and must detect that later thinking is invalid.
            self._digest = _compute_digest(f"{self._digest} {len(self.messages)}")
            added_messages, content = restored
        else:
            # The signature covers a history that cannot be rebuilt, so the API would reject it.
            self.messages += strip_thinking([message])
            return []
        index = find_insertion_index(self.messages, ("system",))
        self.messages[index:index] = added_messages
        self.messages.append(message | {"content": content})
        agent_ids = {block.get("id") for block in blocks}
        return build_tool_results([b for b in content if b.get("id") not in agent_ids], SAVED)


def _apply_payload(blocks: list[Json], payload: _SignaturePayload) -> list[Json]:
    content = [
        _set_signature(block, payload.signature) if has_payload(block) else block
        for index, block in enumerate(blocks)
        if index not in payload.replacement_indexes
    ]
    for index, block in payload.original_blocks:
        content.insert(index, block)
    return content


def build_tool_results(blocks: list[Json], text: str, *, is_error: bool = False) -> list[Json]:
    """Return a result with `text` for every tool call in `blocks`."""
    return [
        {"type": "tool_result", "tool_use_id": block["id"], "content": text, "is_error": is_error}
        | ({"toolset_name": block["toolset_name"]} if block.get("toolset_name") else {})
        for block in blocks
        if block["type"] == "tool_use"
    ]


def find_insertion_index(messages: list[Json], trailing_roles: tuple[str, ...]) -> int:
    """Return the index before the final messages with `trailing_roles`, which must stay last."""
    index = len(messages)
    while index and messages[index - 1]["role"] in trailing_roles:
        index -= 1
    return index


def strip_thinking(messages: list[Json]) -> list[Json]:
    """Return `messages` without thinking blocks, which makes them valid after any history."""
    return [
        message if isinstance(message["content"], str) else message | {"content": content}
        for message in messages
        if (content := [block for block in to_parts(message["content"]) if not _is_thinking(block)])
    ]


def _is_thinking(block: Json) -> bool:
    return block["type"] in _SIGNATURE_KEYS


def has_payload(block: Json) -> bool:
    return _is_thinking(block) and is_payload(_get_signature(block))


def _get_signature(block: Json) -> str:
    signature: str = block.get(_SIGNATURE_KEYS[block["type"]], "")
    return signature


def _set_signature(block: Json, signature: str) -> Json:
    return block | {_SIGNATURE_KEYS[block["type"]]: signature}


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
