"""GUI actions in AndroidWorld's JSON format, and the functions that write and parse replies."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from atmem_sdk.errors import Refused
from atmem_sdk.protocol import ScannedReply, scan
from atmem_sdk.protocol.parse import convert_json, read_json
from atmem_sdk.protocol.reply import JSON_MEMBER, Span
from atmem_sdk.state.values import quote

ActionType: TypeAlias = Literal[
    "click",
    "double_tap",
    "long_press",
    "input_text",
    "keyboard_enter",
    "scroll",
    "swipe",
    "navigate_back",
    "navigate_home",
    "open_app",
    "wait",
    "answer",
    "status",
]
SegmentRole: TypeAlias = Literal["memory", "reasoning", "action"]
Segment: TypeAlias = tuple[SegmentRole, int, int]

_REQUIRED_FIELDS = {
    "input_text": "text",
    "answer": "text",
    "scroll": "direction",
    "swipe": "direction",
    "open_app": "app_name",
    "status": "goal_status",
}
_ACTION_LABEL = re.compile(
    rf"{JSON_MEMBER}|(?P<label>\*?\*?\bAction\*?\*?:\*?\*?)\s*+(?=[{{`])", re.IGNORECASE
)


class Action(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """One GUI action. A tap requires either `index`, or both `x` and `y`.

    Attributes:
        action_type: The kind of action.
        index: The target element's index in the screen's text.
        x: The target's horizontal position. An environment receives it in its own pixels.
        y: The target's vertical position, in the same unit as `x`.
        text: The text of `input_text` or `answer`.
        direction: The direction of `scroll` or `swipe`.
        app_name: The app that `open_app` launches.
        goal_status: The result that `status` reports.
        clear_text: Whether `input_text` replaces the field's content.
    """

    action_type: ActionType
    index: int | None = None
    x: int | None = None
    y: int | None = None
    text: str | None = None
    direction: Literal["up", "down", "left", "right"] | None = None
    app_name: str | None = None
    goal_status: Literal["complete", "infeasible"] | None = None
    clear_text: bool | None = None


def write_reply(update: Mapping[str, Any] | None, reason: str, action: Action) -> str:
    """Format a scripted policy's reply as a model is instructed to write it.

    Args:
        update: The memory update, or None to omit the `<task_memory>` block.
        reason: The text of the `Reason:` line.
        action: The action of the `Action:` line.

    Returns:
        The text of the reply.
    """
    block = f"<task_memory>{quote(update)}</task_memory>\n" if update else ""
    reason = " ".join(reason.split()).replace("<", "\u2039")
    return f"{block}Reason: {reason}\nAction: {quote(msgspec.to_builtins(action))}"


def read_action_json(scanned: ScannedReply) -> dict[str, Any]:
    """Return the JSON object of a reply's action, without validating its keys.

    Raises:
        Refused: The reply does not have exactly one action, or the action is not valid JSON.
    """
    spans = _find_action_spans(scanned)
    if len(spans) != 1:
        found = "more than one action" if spans else "no action"
        raise Refused(
            f'The reply has {found}. End it with one line: Action: {{"action_type": ...',
            "invalid_reply",
        )
    text = scanned.reply[slice(*spans[0])]
    return dict(read_json(text[text.find("{") : text.rfind("}") + 1 or None], "The action"))


def read_action(scanned: ScannedReply) -> Action:
    """Parse and validate a reply's action.

    Raises:
        Refused: The action is missing or invalid, or lacks a field that its type requires.
    """
    action = convert_json(_coerce_field_types(read_action_json(scanned)), Action, "The action")
    required_field = _REQUIRED_FIELDS.get(action.action_type)
    if required_field and getattr(action, required_field) is None:
        raise Refused(f'The action {action.action_type} needs "{required_field}".', "invalid_reply")
    coordinates = [value for value in (action.x, action.y) if value is not None]
    if len(coordinates) == 1 or (coordinates and action.index is not None):
        raise Refused('The action must give either "index", or both "x" and "y".', "invalid_reply")
    is_tap = action.action_type in ("click", "double_tap", "long_press")
    if is_tap and not coordinates and action.index is None:
        raise Refused(
            f'The action {action.action_type} needs "index", or "x" and "y".', "invalid_reply"
        )
    return action


def extract_reason(visible_text: str) -> str:
    """Return the reason from a reply whose memory block and thinking have been removed."""
    return visible_text.partition("\nAction:")[0].removeprefix("Reason: ")


def split_reply_segments(reply: str) -> list[Segment]:
    """Split a reply into its memory, reasoning and action segments.

    Args:
        reply: The text of a policy's reply.

    Returns:
        `(role, start, end)` tuples of character offsets, in order, which cover all of `reply`.
    """
    scanned = scan(reply)
    labeled: list[Segment] = [("memory", *span) for span in scanned.get_block_spans()]
    labeled += [("action", *span) for span in _find_action_spans(scanned)[:1]]
    segments: list[Segment] = []
    offset = 0
    for role, start, end in sorted(labeled, key=lambda segment: segment[1]):
        segments += [("reasoning", offset, start), (role, start, end)]
        offset = end
    segments.append(("reasoning", offset, len(reply)))
    return [(role, start, end) for role, start, end in segments if start < end]


def _coerce_field_types(data: dict[str, Any]) -> dict[str, Any]:
    """Accept what AndroidWorld accepts: a string `index`, a numeric `text`, float coordinates."""
    if isinstance(index := data.get("index"), str) and index.isdecimal() and len(index) < 10:
        data["index"] = int(index)
    if not isinstance(data.get("text"), str | dict | list | None):
        data["text"] = quote(data["text"])
    fractional = {axis: data[axis] for axis in "xy" if isinstance(data.get(axis), float | Decimal)}
    return data | {axis: round(value) for axis, value in fractional.items() if -1e9 < value < 1e9}


def _find_action_spans(scanned: ScannedReply) -> list[Span]:
    """Find the `Action:` labels. Labels that start a line take precedence over inline ones."""
    reply = scanned.reply
    inline_spans: list[Span] = []
    line_start_spans: list[Span] = []
    for start, end in scanned.get_visible_spans():
        previous_end = start
        for match in _ACTION_LABEL.finditer(reply, start, end):
            if match["label"]:
                _, newline, prefix = reply[previous_end : match.start()].rpartition("\n")
                starts_line = (newline or previous_end == start) and not prefix.strip()
                (line_start_spans if starts_line else inline_spans).append((match.start(), end))
            previous_end = match.end()
    return line_start_spans or inline_spans
