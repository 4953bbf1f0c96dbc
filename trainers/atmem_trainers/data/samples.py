"""The tokenized form of one episode step: token IDs, their roles, and screenshots."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

TokenArray = NDArray[np.int64]


class TokenRole(IntEnum):
    """The part of a sample to which a token belongs."""

    PROMPT = 0
    MEMORY = 1
    REASONING = 2
    ACTION = 3


@dataclass(frozen=True)
class ImageSpan:
    """A screenshot and the span of tokens that represents it.

    Attributes:
        png: The encoded image.
        content_key: A hash of `png`. It is negative, so that it never equals a token ID.
        start: The index of the span's first token.
        end: The index after its last token.
        grid: The row and column counts of the tokens, for models with M-RoPE positions.
    """

    png: bytes
    content_key: int
    start: int
    end: int
    grid: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """A prompt with expanded image placeholders, optionally followed by a reply."""

    tokens: TokenArray
    roles: NDArray[np.uint8]
    images: tuple[ImageSpan, ...]
    prompt_length: int

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def reply_tokens(self) -> TokenArray:
        return self.tokens[self.prompt_length :]

    @property
    def reply_roles(self) -> NDArray[np.uint8]:
        return self.roles[self.prompt_length :]

    @property
    def prefix_keys(self) -> TokenArray:
        """The tokens with each image's replaced by its `content_key`, for comparing prefixes."""
        keys = self.tokens.copy()
        for image in self.images:
            keys[image.start : image.end] = image.content_key
        return keys

    @property
    def positions(self) -> TokenArray:
        """Rotary positions in time, height and width. The three differ only inside a grid."""
        positions = np.tile(np.arange(len(self)), (3, 1))
        for image in self.images:
            if image.grid:
                span = slice(image.start, image.end)
                cells = np.indices((1, *image.grid)).reshape(3, -1)
                positions[:, span] = positions[0, image.start] + cells
                positions[:, image.end :] -= cells.shape[1] - max(image.grid)
        return positions


def get_common_prefix_length(first: TokenArray, second: TokenArray) -> int:
    """Return the number of leading elements that `first` and `second` share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
