"""Locates the memory blocks and the thinking in a model's reply."""

import re
from collections.abc import Iterator

from msgspec import Struct

from atmem_sdk.errors import Refused
from atmem_sdk.state import limits

Span = tuple[int, int]

_DOUBLE_QUOTED, _SINGLE_QUOTED = r'"(?:[^"\\]|\\.)*+"', r"'(?:[^'\\]|\\.)*+'"
JSON_MEMBER = r'"\w+"\s*+:\s*+"(?:[^"\\\n]|\\.)*+"'
"""A key with a text value. A tag inside one, as in text that an action types, is only text."""

_MAX_BLOCKS = 10  # Two are refused already, and each may be scanned to the reply's end.
_FLAGS = re.IGNORECASE | re.DOTALL
_CLOSE_TAG = r"</task_memory\s*>"
_MARKER = re.compile(
    rf"{JSON_MEMBER}|(?P<block><task_memory\s*>)|(?P<thinking_start><think(?:ing)?>)"
    r"|(?P<thinking_end></think(?:ing)?>)",
    _FLAGS,
)
_BODY = re.compile(rf"((?:{_DOUBLE_QUOTED}|{_SINGLE_QUOTED}|[^\"'<]++)*+){_CLOSE_TAG}", _FLAGS)
_JSON_START = re.compile(r"\s*(?:[{\[]|```|\Z)")
_OPENING_FENCE, _CLOSING_FENCE = re.compile(r"```\w*\s*\Z"), re.compile(r"\s*```(?!\w)")
_NEXT_TAG = re.compile(r"<(/?)task_memory\s*>", _FLAGS)
_THINKING_END = re.compile(r"</think(?:ing)?>", _FLAGS)
_UNCLOSED_STRING = re.compile(r'[:\[]\s*+"(?:[^"\\\n]|\\.)*+\Z')
_DRAFT_BLOCK = re.compile(rf"<task_memory\s*>(?:(?!<task_memory).)*?{_CLOSE_TAG}", _FLAGS)


class Block(Struct, frozen=True):
    """A block's span in a reply, and the text between its tags, which is None if it is unclosed."""

    span: Span
    body: str | None


class ScannedReply(Struct, frozen=True):
    """A reply with the spans of its parts.

    Attributes:
        blocks: The blocks outside the thinking.
        thinking: The spans of the model's thinking. A block there is a draft, and is never applied.
    """

    reply: str
    blocks: list[Block]
    thinking: list[Span]

    def get_block_spans(self) -> list[Span]:
        """Return the spans of all blocks, including drafts."""
        drafts = [
            draft.span()
            for span in self.thinking
            for draft in _DRAFT_BLOCK.finditer(self.reply, *span)
        ]
        return sorted([block.span for block in self.blocks] + drafts)

    def text(self) -> str:
        """Return the reply without its blocks."""
        spans = self.get_block_spans()
        return "".join(_iter_text_outside(self.reply, spans)).strip() if spans else self.reply

    def get_visible_spans(self) -> list[Span]:
        """Return the spans that are neither a block nor thinking."""
        boundaries = [0]
        for span in sorted([block.span for block in self.blocks] + self.thinking):
            boundaries += span
        boundaries.append(len(self.reply))
        return list(zip(boundaries[::2], boundaries[1::2], strict=True))

    def body(self) -> str | None:
        """Return the body of the reply's block, or None if it has none.

        Raises:
            Refused: The reply is too long, or has an unclosed block or more than one.
        """
        if len(self.reply) > limits.MAX_REPLY_CHARS:
            raise Refused(
                f"The reply has {len(self.reply):,} characters and the limit is "
                f"{limits.MAX_REPLY_CHARS:,}. Write less in one step.",
                "invalid_reply",
            )
        if any(block.body is None for block in self.blocks):
            raise Refused(
                "The task_memory block was cut short: it has no closing tag. Write it again in "
                "full, with fewer items if it was too long.",
                "invalid_reply",
            )
        if len(self.blocks) > 1:
            raise Refused(
                "The reply has more than one task_memory block. Write just one.", "invalid_reply"
            )
        return self.blocks[0].body if self.blocks else None


def scan(reply: str) -> ScannedReply:
    """Locate the blocks and the thinking in `reply`, in linear time."""
    if len(reply) > limits.MAX_REPLY_CHARS:
        return ScannedReply(reply, [Block((0, len(reply)), None)], [])
    blocks: list[Block] = []
    thinking: list[Span] = []
    offset = 0
    while marker := _MARKER.search(reply, offset):
        offset = marker.end()
        if len(blocks) > _MAX_BLOCKS:
            blocks.append(Block((marker.start(), len(reply)), ""))
            break
        if marker["thinking_start"]:
            end = _THINKING_END.search(reply, offset)
            offset = end.end() if end else len(reply)
            thinking.append((marker.start(), offset))
        elif marker["thinking_end"] and not thinking:
            # Some chat templates open the thinking themselves, so all so far was thinking.
            blocks, thinking = [], [(0, offset)]
        elif marker["block"] and (block := _scan_block(reply, marker.start(), offset)):
            blocks.append(_include_code_fence(reply, block, blocks[-1].span[1] if blocks else 0))
            offset = blocks[-1].span[1]
    return ScannedReply(reply, blocks, thinking)


def _scan_block(reply: str, start: int, body_start: int) -> Block | None:
    tag = _NEXT_TAG.search(reply, body_start)
    closing = tag if tag and tag[1] else None
    if not _JSON_START.match(reply, body_start):
        # Prose that only mentions the tag is not a block, unless it also closes the tag.
        return (
            Block((start, closing.end()), reply[body_start : closing.start()]) if closing else None
        )
    if body_match := _BODY.match(reply, body_start):
        return Block((start, body_match.end()), body_match[1])
    if closing:
        return Block((start, closing.end()), reply[body_start : closing.start()])
    thinking_end = _THINKING_END.search(reply, body_start)
    if thinking_end and not _UNCLOSED_STRING.search(reply, body_start, thinking_end.start()):
        # The end of the thinking truncated this draft.
        return Block((start, thinking_end.start()), None)
    return Block((start, len(reply)), None)


def _include_code_fence(reply: str, block: Block, min_start: int) -> Block:
    """Extend `block` over a surrounding code fence, which some agents would take for the action."""
    start, end = block.span
    opening = _OPENING_FENCE.search(reply, max(min_start, start - 20), start)
    closing = _CLOSING_FENCE.match(reply, end)
    return Block((opening.start(), closing.end()), block.body) if opening and closing else block


def _iter_text_outside(text: str, spans: list[Span]) -> Iterator[str]:
    offset = 0
    for start, end in spans:
        yield text[offset:start]
        offset = end
    yield text[offset:]
