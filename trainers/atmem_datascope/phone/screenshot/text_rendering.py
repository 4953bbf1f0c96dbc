"""Text layout and rendering. FreeType rasterizes each glyph once, and words reuse the glyphs."""

from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.resources import files
from typing import Literal, NamedTuple, TypeAlias

from PIL import Image, ImageDraw, ImageFont

FontFace: TypeAlias = Literal["regular", "medium", "icons"]
TextAlignment: TypeAlias = Literal["left", "center"]

TEXT_FONT = files("fontpkg_roboto") / "files" / "Roboto[wdth,wght].ttf"
ICON_FONT = files("font_font_awesome") / "files" / "FontAwesome5-Free-Solid.otf"
SUPERSAMPLING_FACTOR = 4
"""Shapes are drawn at this scale and then downsampled, which antialiases their edges."""
_MIN_FONT_SIZE, _LINE_SPACING, _MASK_MARGIN = 6, 1.25, 4


class TextStyle(NamedTuple):
    size: int
    face: FontFace = "regular"
    align: TextAlignment = "left"


class PositionedWord(NamedTuple):
    word: str
    x: int
    y: int


@cache
def _load_font(size: int, face: FontFace) -> ImageFont.FreeTypeFont:
    """Load a font with the basic layout engine, which requires no system library."""
    path = ICON_FONT if face == "icons" else TEXT_FONT
    font = ImageFont.truetype(
        str(path), size * SUPERSAMPLING_FACTOR, layout_engine=ImageFont.Layout.BASIC
    )
    if face == "medium":
        font.set_variation_by_name("Medium")
    return font


@lru_cache(maxsize=8192)
def _measure_advance(character: str, size: int, face: FontFace) -> int:
    return round(_load_font(size, face).getlength(character))


def _measure_width(text: str, size: int, face: FontFace) -> int:
    return -(
        -sum([_measure_advance(character, size, face) for character in text])
        // SUPERSAMPLING_FACTOR
    )


@lru_cache(maxsize=16384)
def _render_glyph(character: str, size: int, face: FontFace, subpixel_offset: int) -> Image.Image:
    width = _measure_width(character, size, face) + 2 * _MASK_MARGIN
    height = round(size * _LINE_SPACING)
    supersampled = Image.new("L", (width * SUPERSAMPLING_FACTOR, height * SUPERSAMPLING_FACTOR))
    start = (
        _MASK_MARGIN * SUPERSAMPLING_FACTOR + subpixel_offset,
        height * SUPERSAMPLING_FACTOR // 2,
    )
    ImageDraw.Draw(supersampled).text(start, character, 255, _load_font(size, face), anchor="lm")
    return supersampled.reduce(SUPERSAMPLING_FACTOR)


@lru_cache(maxsize=8192)
def render_word_mask(word: str, size: int, face: FontFace) -> Image.Image:
    mask = Image.new(
        "L", (_measure_width(word, size, face) + 2 * _MASK_MARGIN, round(size * _LINE_SPACING))
    )
    cursor_x = 0
    for character in word:
        mask.paste(
            255,
            (cursor_x // SUPERSAMPLING_FACTOR, 0),
            _render_glyph(character, size, face, cursor_x % SUPERSAMPLING_FACTOR),
        )
        cursor_x += _measure_advance(character, size, face)
    return mask


@lru_cache(maxsize=4096)
def compute_text_layout(
    text: str, width: int, height: int, style: TextStyle
) -> tuple[int, list[PositionedWord]]:
    """Return the largest font size at which `text` fits the box, and each word mask's position."""
    for size in range(style.size, _MIN_FONT_SIZE - 1, -1):
        lines = list(_wrap_text(text, width, size, style.face))
        line_height = round(size * _LINE_SPACING)
        if len(lines) * line_height <= height:
            break
    positioned_words: list[PositionedWord] = []
    y = (height - len(lines) * line_height) // 2
    for words, line_width in lines:
        indent = (width - line_width) // 2 if style.align == "center" else 0
        positioned_words += [
            PositionedWord(word, indent + x - _MASK_MARGIN, y) for word, x in words if word
        ]
        y += line_height
    return size, positioned_words


@lru_cache(maxsize=4096)
def measure_text_height(text: str, width: int, style: TextStyle) -> int:
    """Return the height of `text` when it is wrapped to `width` at the size of `style`."""
    return len(list(_wrap_text(text, width, style.size, style.face))) * round(
        style.size * _LINE_SPACING
    )


def _wrap_text(
    text: str, width: int, size: int, face: FontFace
) -> Iterator[tuple[list[tuple[str, int]], int]]:
    """Yield each line as its words with their x offsets, and its width."""
    line: list[tuple[str, int]] = []
    space_width, x = _measure_width(" ", size, face), 0
    for word in text.split(" "):
        for fragment, fragment_width in _split_word(word, width, size, face):
            if line and x + fragment_width > width:
                yield line, x - space_width
                line, x = [], 0
            line.append((fragment, x))
            x += fragment_width + space_width
    yield line, x - space_width


@lru_cache(maxsize=8192)
def _split_word(word: str, width: int, size: int, face: FontFace) -> list[tuple[str, int]]:
    """Split `word` into fragments no wider than `width`, and return each with its width."""
    fragments, cursor_x = [""], 0
    for character in word:
        advance = _measure_advance(character, size, face)
        if cursor_x and cursor_x + advance > width * SUPERSAMPLING_FACTOR:
            fragments, cursor_x = [*fragments, ""], 0
        fragments[-1] += character
        cursor_x += advance
    return [(fragment, _measure_width(fragment, size, face)) for fragment in fragments]
