"""The screenshot renderer, with one drawing method for each widget kind."""

import zlib
from collections.abc import Callable
from functools import cache, lru_cache

from PIL import Image, ImageColor, ImageOps

from atmem_datascope.phone.pages import APP_BAR_BOTTOM, APP_BAR_TOP
from atmem_datascope.phone.screenshot import icons
from atmem_datascope.phone.screenshot.canvas import (
    Canvas,
    Color,
    blend_colors,
    get_center,
    get_square_bounds,
    inset_bounds,
)
from atmem_datascope.phone.screenshot.text_rendering import TextStyle, measure_text_height
from atmem_datascope.phone.widgets import (
    HEIGHT,
    NAVIGATION_BAR_TOP,
    WIDTH,
    Tree,
    Widget,
    WidgetKind,
)

WHITE, BLACK, TEXT_COLOR, GREY = (255, 255, 255), (0, 0, 0), (31, 31, 35), (92, 96, 104)
OUTLINE, DIVIDER, SURFACE = (176, 180, 188), (230, 232, 236), (241, 243, 246)
_PICTURE_LABEL_COLOR, _EDITED_COLOR = (253, 250, 240), (176, 96, 0)
_WALLPAPER_GRADIENT = (22, 34, 84), (112, 62, 132)
_PICTURE_GRADIENTS = [
    ((176, 134, 92), (110, 74, 46)),
    ((122, 150, 160), (54, 76, 92)),
    ((140, 164, 120), (62, 92, 66)),
    ((186, 150, 150), (104, 70, 86)),
]
_DIMMING_TABLE = [level * 5 // 10 for level in range(256)] * 3
_BUTTON_STYLE = TextStyle(27, "medium", "center")
_ROW_TITLE_STYLE = TextStyle(29)
_ROW_CELLS_STYLE = TextStyle(23)


def render_screenshot(tree: Tree) -> Image.Image:
    """Return a new image of `tree` that shows all the information in `tree.text()`."""
    renderer = _WidgetRenderer(tree)
    if tree.behind:
        renderer.draw_widgets(tree.behind)
        renderer.image = renderer.image.point(_DIMMING_TABLE)
    renderer.draw_widgets(tree.widgets)
    return renderer.image


def _render_gradient(size: tuple[int, int], top: Color, bottom: Color) -> Image.Image:
    return ImageOps.colorize(Image.linear_gradient("L").resize(size), top, bottom)


@cache
def _render_picture_background(size: tuple[int, int], gradient_index: int) -> Image.Image:
    return _render_gradient(size, *_PICTURE_GRADIENTS[gradient_index])


@lru_cache(maxsize=64)
def _compute_accent_color(color: str) -> Color:
    """Darken an app's `color` until white text on it is legible."""
    red, green, blue = ImageColor.getrgb(color)[:3]
    brightness = 0.3 * red + 0.59 * green + 0.11 * blue
    return blend_colors((red, green, blue), BLACK, max(0.0, 1 - 135 / max(brightness, 1)))


@cache
def _render_background(is_home: bool) -> Image.Image:
    """Render the wallpaper or a blank page, with the system navigation buttons."""
    size, y = (WIDTH, HEIGHT), (NAVIGATION_BAR_TOP + HEIGHT) // 2
    canvas = Canvas(
        _render_gradient(size, *_WALLPAPER_GRADIENT) if is_home else Image.new("RGB", size, WHITE)
    )
    color = WHITE if is_home else GREY
    if is_home:
        _draw_status_bar(canvas)
    else:
        canvas.draw_box((0, NAVIGATION_BAR_TOP, WIDTH, HEIGHT), SURFACE)
    canvas.draw_icon(WIDTH // 6, y, icons.SYSTEM_BACK, color, 26)
    canvas.draw_box(get_square_bounds(WIDTH // 2, y, 12), color, 12)
    canvas.draw_box(get_square_bounds(WIDTH * 5 // 6, y, 11), color, 4)
    return canvas.image


@lru_cache(maxsize=64)
def _render_app_bar(accent: Color) -> Image.Image:
    canvas = Canvas(Image.new("RGB", (WIDTH, APP_BAR_BOTTOM), accent))
    _draw_status_bar(canvas)
    return canvas.image


def _draw_status_bar(canvas: Canvas) -> None:
    canvas.draw_text((32, 0, 200, APP_BAR_TOP), "9:30", WHITE, TextStyle(25, "medium"))
    for x, glyph in ((590, icons.WIFI), (630, icons.SIGNAL), (674, icons.BATTERY)):
        canvas.draw_icon(x, APP_BAR_TOP // 2, glyph, WHITE, 22)


class _WidgetRenderer(Canvas):
    def __init__(self, tree: Tree) -> None:
        self.is_home = tree.app == "Home"
        super().__init__(_render_background(self.is_home).copy())
        self.accent, self.app_icon = _compute_accent_color(tree.color), icons.get_app_icon(tree.app)
        self.tint = blend_colors(self.accent, WHITE, 0.87)
        if not self.is_home:
            self.image.paste(_render_app_bar(self.accent))

    def draw_widgets(self, widgets: tuple[Widget, ...]) -> None:
        for widget in widgets:
            _DRAW_METHODS[widget.kind](self, widget)

    def _draw_title(self, widget: Widget) -> None:
        left, top, right, bottom = inset_bounds(widget.bounds, 8, 0, 8)
        if widget.value:
            breadcrumb_color = blend_colors(self.accent, WHITE, 0.88)
            self.draw_text(
                (left, top + 12, right, top + 46), widget.value, breadcrumb_color, TextStyle(22)
            )
            top, bottom = top + 46, bottom - 16
        style = TextStyle(64) if self.is_home else TextStyle(36, "medium")
        self.draw_text((left, top, right, bottom), widget.text, WHITE, style)

    def _draw_button(self, widget: Widget) -> None:
        bounds = widget.bounds
        if bounds[1] < APP_BAR_BOTTOM and widget.text == "Back":
            self.draw_icon(*get_center(bounds), icons.BACK, WHITE, 32)
        elif bounds[1] < APP_BAR_BOTTOM:
            self.draw_text(bounds, widget.text, WHITE, _BUTTON_STYLE)
        else:
            is_primary = widget.state == "primary"
            self.draw_box(bounds, self.accent if is_primary else self.tint, 42)
            if widget.tap == ("new", ""):
                self.draw_icon(bounds[0] + 46, get_center(bounds)[1], icons.PLUS, WHITE, 24)
                bounds = inset_bounds(bounds, 48)
            label_bounds = inset_bounds(bounds, 12, 4, 12, 4)
            self.draw_text(
                label_bounds, widget.text, WHITE if is_primary else self.accent, _BUTTON_STYLE
            )

    def _draw_tab(self, widget: Widget) -> None:
        left, _, right, bottom = widget.bounds
        self.draw_box((left, bottom - 2, right, bottom), DIVIDER)
        if widget.state:
            self.draw_box((left + 32, bottom - 6, right - 32, bottom), self.accent, 3)
        self.draw_text(
            widget.bounds, widget.text, self.accent if widget.state else GREY, _BUTTON_STYLE
        )

    def _draw_search(self, widget: Widget) -> None:
        self.draw_box(widget.bounds, SURFACE, 36)
        self.draw_icon(widget.bounds[0] + 40, get_center(widget.bounds)[1], icons.SEARCH, GREY, 25)
        color = TEXT_COLOR if widget.value else GREY
        self.draw_text(
            inset_bounds(widget.bounds, 80, 2, 24, 2),
            widget.value or widget.text,
            color,
            TextStyle(27),
        )

    def _draw_row(self, widget: Widget) -> None:
        _, top, right, bottom = widget.bounds
        tap_tag, y = widget.tap and widget.tap[0], (top + bottom) // 2
        glyph = (
            icons.FOLDER
            if tap_tag == "enter"
            else icons.OPTION
            if tap_tag == "pick"
            else self.app_icon
        )
        self.draw_box(get_square_bounds(56, y, 32), self.tint, 32)
        self.draw_icon(56, y, glyph, self.accent, 26)
        self.draw_box((108, bottom - 1, right, bottom), DIVIDER)
        if tap_tag == "enter":
            self.draw_icon(right - 40, y, icons.NEXT, OUTLINE, 22)
            right -= 48
        top, bottom, right = top + 14, bottom - 14, right - 20
        if widget.value:
            cells = " \u00b7 ".join(filter(str.strip, widget.value.split(" | ")))
            title_height, cells_height = (
                measure_text_height(text, right - 108, style) + 4
                for text, style in ((widget.text, _ROW_TITLE_STYLE), (cells, _ROW_CELLS_STYLE))
            )
            text_height = min(title_height + cells_height, bottom - top)
            top = y - text_height // 2
            bottom = top + text_height * title_height // (title_height + cells_height)
            self.draw_text((108, bottom, right, top + text_height), cells, GREY, _ROW_CELLS_STYLE)
        self.draw_text((108, top, right, bottom), widget.text, TEXT_COLOR, _ROW_TITLE_STYLE)

    def _draw_label_and_value(
        self, widget: Widget, label_color: Color = GREY, *, right_margin: int = 24
    ) -> None:
        left, top, right, bottom = inset_bounds(widget.bounds, 24, 10, right_margin, 8)
        self.draw_text(
            (left, top, right, top + 34), widget.text, label_color, TextStyle(23, "medium")
        )
        color = TEXT_COLOR if widget.value else blend_colors(GREY, WHITE, 0.3)
        self.draw_text(
            (left, top + 34, right, bottom), widget.value or widget.hint, color, TextStyle(30)
        )

    def _draw_static_text(self, widget: Widget) -> None:
        self.draw_box(widget.bounds, SURFACE, 20)
        self._draw_label_and_value(widget, self.accent)

    def _draw_field(self, widget: Widget) -> None:
        _, top, right, bottom = bounds = widget.bounds
        if bottom - top < 100:
            self.draw_outlined_box(bounds, WHITE, OUTLINE, 42, 2)
            self.draw_text(
                inset_bounds(bounds, 32, 4, 88, 4), widget.value or widget.text, GREY, TextStyle(28)
            )
            self.draw_icon(right - 48, get_center(bounds)[1], icons.SEND, self.accent, 28)
        elif widget.state:
            self.draw_outlined_box(bounds, WHITE, self.accent, 14, 4)
            self._draw_label_and_value(widget, self.accent)
        else:
            self.draw_outlined_box(bounds, WHITE, OUTLINE, 14, 2)
            self._draw_label_and_value(widget)

    def _draw_choice(self, widget: Widget) -> None:
        self.draw_outlined_box(widget.bounds, WHITE, OUTLINE, 14, 2)
        self.draw_icon(
            widget.bounds[2] - 44, get_center(widget.bounds)[1], icons.DROP_DOWN, GREY, 32
        )
        self._draw_label_and_value(widget, right_margin=80)

    def _draw_switch(self, widget: Widget) -> None:
        right, y = widget.bounds[2] - 24, get_center(widget.bounds)[1]
        track = (right - 104, y - 30, right, y + 30)
        self.draw_text(
            inset_bounds(widget.bounds, 24, 8, 240, 8), widget.text, TEXT_COLOR, TextStyle(30)
        )
        if widget.state:
            self.draw_text(
                (right - 200, y - 20, right - 112, y + 20), "Edited", _EDITED_COLOR, TextStyle(23)
            )
        if widget.value == "on":
            self.draw_box(track, self.accent, 30)
            self.draw_box(get_square_bounds(right - 30, y, 23), WHITE, 23)
            self.draw_icon(right - 30, y, icons.CHECK, self.accent, 20)
        else:
            self.draw_outlined_box(track, SURFACE, GREY, 30, 3)
            self.draw_box(get_square_bounds(right - 74, y, 16), GREY, 16)

    def _draw_picture(self, widget: Widget) -> None:
        """Draw the widget's value as a paper label on a gradient background."""
        left, top, right, bottom = widget.bounds
        gradient_index = zlib.crc32(widget.value.encode()) % len(_PICTURE_GRADIENTS)
        self.image.paste(
            _render_picture_background((right - left, bottom - top), gradient_index), (left, top)
        )
        label_bounds, x = inset_bounds(widget.bounds, 64, 72, 64, 72), (left + right) // 2
        self.draw_box(
            inset_bounds(label_bounds, 8, 10, -8, -10),
            blend_colors(_PICTURE_GRADIENTS[gradient_index][1], BLACK, 0.3),
            8,
        )
        self.draw_box(label_bounds, _PICTURE_LABEL_COLOR, 4)
        self.draw_box((x - 70, label_bounds[1] - 18, x + 70, label_bounds[1] + 22), (228, 214, 168))
        self.draw_text(
            inset_bounds(label_bounds, 32, 40, 32, 32),
            widget.value,
            TEXT_COLOR,
            TextStyle(40, "medium", "center"),
        )

    def _draw_launcher_icon(self, widget: Widget) -> None:
        left, top, right, bottom = widget.bounds
        x, y = (left + right) // 2, top + 68
        self.draw_box(get_square_bounds(x, y, 54), WHITE, 54)
        self.draw_icon(
            x, y, icons.get_app_icon(widget.text), _compute_accent_color(widget.color), 48
        )
        caption = (left + 4, top + 128, right - 4, bottom - 12)
        self.draw_text(caption, widget.text, WHITE, TextStyle(24, align="center"))

    def _draw_label(self, widget: Widget) -> None:
        if self.is_home:
            self.draw_text(inset_bounds(widget.bounds, 10), widget.text, WHITE, TextStyle(29))
        else:
            self.draw_text(widget.bounds, widget.text, GREY, TextStyle(22, align="center"))

    def _draw_toast(self, widget: Widget) -> None:
        self.draw_box(widget.bounds, (48, 49, 54), 16)
        self.draw_text(inset_bounds(widget.bounds, 24, 6, 24, 6), widget.text, WHITE, TextStyle(25))

    def _draw_dialog(self, widget: Widget) -> None:
        left, top, right, bottom = inset_bounds(widget.bounds, 44, 36, 44, 120)
        self.draw_box(widget.bounds, WHITE, 48)
        self.draw_text((left, top, right, top + 64), widget.text, TEXT_COLOR, TextStyle(42))
        self.draw_text((left, top + 72, right, bottom), widget.value, GREY, TextStyle(28))


_DRAW_METHODS: dict[WidgetKind, Callable[[_WidgetRenderer, Widget], None]] = {
    "title": _WidgetRenderer._draw_title,
    "button": _WidgetRenderer._draw_button,
    "tab": _WidgetRenderer._draw_tab,
    "search": _WidgetRenderer._draw_search,
    "row": _WidgetRenderer._draw_row,
    "text": _WidgetRenderer._draw_static_text,
    "field": _WidgetRenderer._draw_field,
    "choice": _WidgetRenderer._draw_choice,
    "switch": _WidgetRenderer._draw_switch,
    "picture": _WidgetRenderer._draw_picture,
    "icon": _WidgetRenderer._draw_launcher_icon,
    "label": _WidgetRenderer._draw_label,
    "toast": _WidgetRenderer._draw_toast,
    "dialog": _WidgetRenderer._draw_dialog,
}
