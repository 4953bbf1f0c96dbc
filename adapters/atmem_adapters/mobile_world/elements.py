"""Parses a uiautomator dump into the elements that a policy can read and target."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

_BOUNDS_PATTERN = re.compile(r"\[(-?\d+),(-?\d+)\]\[(-?\d+),(-?\d+)\]")
_STATE_ATTRIBUTES = ("clickable", "scrollable", "checked", "selected", "focused")


class ScreenElement(NamedTuple):
    text: str
    center: tuple[int, int]


def parse_elements(dump: str) -> Iterator[ScreenElement]:
    """Yield each visible element that has a label or is interactive, with a one-line description.

    Raises:
        xml.etree.ElementTree.ParseError: `dump` is not well-formed XML.
    """
    for node in ElementTree.fromstring(dump).iter("node"):
        if not (bounds := _BOUNDS_PATTERN.fullmatch(node.get("bounds", ""))):
            continue
        left, top, right, bottom = map(int, bounds.groups())
        labels = dict.fromkeys(filter(None, map(node.get, ("text", "content-desc", "hint"))))
        states = [state for state in _STATE_ATTRIBUTES if node.get(state) == "true"]
        if left < right and top < bottom and (labels or states or node.get("checkable") == "true"):
            class_name = node.get("class", "").rpartition(".")[2]
            label_text = " | ".join(labels) or node.get("resource-id", "").rpartition("/")[2]
            states += ["disabled"] * (node.get("enabled") == "false")
            parts = class_name, label_text, states and f"({', '.join(states)})"
            line = "\\n".join(" ".join(str(part) for part in parts if part).splitlines())
            yield ScreenElement(line, ((left + right) // 2, (top + bottom) // 2))
