"""The widget tree, from which a screen's text, screenshot and web page are rendered."""

from typing import Literal

from msgspec import Struct

WIDTH, HEIGHT = 720, 1600
NAVIGATION_BAR_TOP = 1544
"""The y coordinate of the system bar, whose left third is Back and middle third is Home."""

WidgetKind = Literal[
    "title", "button", "tab", "search", "row", "text", "field", "choice", "switch",
    "picture", "icon", "label", "toast", "dialog",
]  # fmt: skip
Bounds = tuple[int, int, int, int]
TapCommand = tuple[str, str | int]
"""The effect of a tap: the tag of one of the phone's tap handlers, and its argument."""


class Widget(Struct, frozen=True, gc=False):
    """A screen element. `bounds` is (left, top, right, bottom) in pixels."""

    kind: WidgetKind
    bounds: Bounds
    text: str
    value: str = ""
    tap: TapCommand | None = None
    state: Literal["", "selected", "edited", "primary"] = ""
    hint: str = ""
    color: str = ""


class Tree(Struct, frozen=True):
    """The widgets of one screen.

    Attributes:
        app: The name of the foreground app, or "Home".
        color: The app's color, as "#rrggbb".
        widgets: The widgets. An action's `index` refers to this tuple.
        behind: The dimmed page under an open dialog, which accepts no input.
    """

    app: str
    color: str
    widgets: tuple[Widget, ...]
    behind: tuple[Widget, ...] = ()

    def text(self) -> str:
        """Return the accessibility text, with one indexed line per widget."""
        return "\n".join(
            [
                f"[{index}] {widget.kind} {_format_widget(widget)}"
                for index, widget in enumerate(self.widgets)
            ]
        )

    def find_widget_at(self, x: float, y: float) -> Widget | None:
        """Return the topmost widget that contains the point (`x`, `y`), or None."""
        for widget in reversed(self.widgets):
            left, top, right, bottom = widget.bounds
            if left <= x < right and top <= y < bottom:
                return widget
        return None


def _format_widget(widget: Widget) -> str:
    kind, text, value = widget.kind, widget.text, widget.value
    if kind == "row":
        return f"{text} | {value}" if value else text
    if kind == "title":
        return f"{value}/{text}" if value else text
    if kind == "tab":
        return f"{text} (selected)" if widget.state else text
    if kind == "switch" and widget.state:
        return f"{text}: {value} (edited)"
    if value:
        return f"{text}: {value}"
    return f"{text} ({widget.hint})" if widget.hint else text
