"""Drawing of antialiased boxes, icons and text. For speed, only the edges are blended."""

from functools import cache
from typing import TypeAlias

from PIL import Image, ImageDraw

from atmem_datascope.phone.screenshot.text_rendering import (
    SUPERSAMPLING_FACTOR,
    TextStyle,
    compute_text_layout,
    render_word_mask,
)
from atmem_datascope.phone.widgets import Bounds

Color: TypeAlias = tuple[int, int, int]


def blend_colors(color: Color, other_color: Color, ratio: float) -> Color:
    """Interpolate linearly from `color` at `ratio` 0 to `other_color` at `ratio` 1."""
    red, green, blue = (round(a + (b - a) * ratio) for a, b in zip(color, other_color, strict=True))
    return red, green, blue


def inset_bounds(
    bounds: Bounds, left: int = 0, top: int = 0, right: int = 0, bottom: int = 0
) -> Bounds:
    return bounds[0] + left, bounds[1] + top, bounds[2] - right, bounds[3] - bottom


def get_square_bounds(x: int, y: int, radius: int) -> Bounds:
    return x - radius, y - radius, x + radius, y + radius


def get_center(bounds: Bounds) -> tuple[int, int]:
    return (bounds[0] + bounds[2]) // 2, (bounds[1] + bounds[3]) // 2


@cache
def _render_corner_masks(radius: int) -> list[Image.Image]:
    supersampled = Image.new("L", (2 * radius * SUPERSAMPLING_FACTOR,) * 2)
    ImageDraw.Draw(supersampled).ellipse(
        (0, 0, supersampled.width - 1, supersampled.height - 1), 255
    )
    circle = supersampled.reduce(SUPERSAMPLING_FACTOR)
    return [circle.crop((x, y, x + radius, y + radius)) for y in (0, radius) for x in (0, radius)]


class Canvas:
    def __init__(self, image: Image.Image) -> None:
        self.image = image

    def draw_box(self, bounds: Bounds, color: Color, radius: int = 0) -> None:
        left, top, right, bottom = bounds
        radius, paste = min(radius, (right - left) // 2, (bottom - top) // 2), self.image.paste
        paste(color, (left, top + radius, right, bottom - radius))
        if radius:
            paste(color, (left + radius, top, right - radius, top + radius))
            paste(color, (left + radius, bottom - radius, right - radius, bottom))
            positions = [(x, y) for y in (top, bottom - radius) for x in (left, right - radius)]
            for position, corner in zip(positions, _render_corner_masks(radius), strict=True):
                paste(color, position, corner)

    def draw_outlined_box(
        self, bounds: Bounds, fill: Color, outline: Color, radius: int, width: int
    ) -> None:
        self.draw_box(bounds, outline, radius)
        self.draw_box(inset_bounds(bounds, width, width, width, width), fill, radius - width)

    def draw_text(self, bounds: Bounds, text: str, color: Color, style: TextStyle) -> None:
        """Draw `text` inside `bounds`, wrapping and shrinking it to fit. It is never truncated."""
        left, top, right, bottom = bounds
        size, words = compute_text_layout(text, right - left, bottom - top, style)
        for word, x, y in words:
            self.image.paste(color, (left + x, top + y), render_word_mask(word, size, style.face))

    def draw_icon(self, x: int, y: int, glyph: str, color: Color, size: int) -> None:
        self.draw_text(
            get_square_bounds(x, y, size), glyph, color, TextStyle(size, "icons", "center")
        )
