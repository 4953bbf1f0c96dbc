"""Decoding of a text file, with detection of its encoding."""

import re

from atmem_sdk.errors import Refused
from atmem_sdk.files.option_names import format_option
from atmem_sdk.files.rows import quote_value

_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WINDOWS_ENCODINGS = (
    *(f"cp{page}" for page in (932, 949, *range(1250, 1258))),
    "gb18030",
    "big5hkscs",
)
_WESTERN_ENCODING = "cp1252"
# An encoding is a candidate if the best confidence is at most this multiple of its own.
_MAX_CONFIDENCE_RATIO, _MAX_WESTERN_CONFIDENCE_RATIO = 1.2, 10
_NON_ASCII_WORD = re.compile(rb'(?<![^\s,;"])[^\s,;"\x80-\xff]*+[\x80-\xff][^\s,;"]*+')


def decode_text(data: bytes, requested_encoding: str | None, notes: list[str]) -> str:
    """Decode `data`. If a Windows code page is detected, append a message to `notes`."""
    encoding = requested_encoding or _detect_encoding(data)
    try:
        text = data.decode(encoding).lstrip("\ufeff")
    except LookupError:
        raise Refused(
            f"There is no encoding {quote_value(encoding)}. Try utf-8 or cp1252.", "invalid_file"
        ) from None
    except UnicodeError as error:
        line_number = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise Refused(
            f"Line {line_number} is not {encoding}. Specify another {format_option('encoding')}.",
            "invalid_file",
        ) from None
    if not requested_encoding and encoding in _WINDOWS_ENCODINGS:
        notes.append(f"Read as {encoding}. Use {format_option('encoding')} to override this.")
    return text


def _detect_encoding(data: bytes) -> str:
    """Return the most likely encoding. Refuse the file if likely encodings decode differently."""
    import chardet

    # Only non-ASCII words distinguish code pages, and ASCII text would dominate the statistics.
    # UTF-16 and UTF-32 contain NUL bytes, and are passed unfiltered.
    words = list(dict.fromkeys(_NON_ASCII_WORD.findall(data)))
    guesses = chardet.detect_all(
        data if b"\0" in data else b" ".join([*words, b""]),
        include_encodings=_UNICODE_ENCODINGS + _WINDOWS_ENCODINGS,
        max_bytes=len(data) + 2,
        ignore_threshold=True,
        no_match_encoding=None,
        compat_names=False,
    )
    best_encoding, max_confidence = guesses[0]["encoding"], guesses[0]["confidence"]
    if best_encoding is None:
        raise Refused(
            "The file is not text in a recognized encoding. If it is text, specify "
            f"{format_option('encoding')}.",
            "invalid_file",
        )
    if best_encoding in _UNICODE_ENCODINGS:
        return best_encoding
    scores = {str(guess["encoding"]): guess["confidence"] for guess in guesses}
    candidates = [
        name for name, score in scores.items() if score * _MAX_CONFIDENCE_RATIO >= max_confidence
    ]
    # cp1252 is the most common code page, and one or two words are too few for detection.
    western_score = scores.get(_WESTERN_ENCODING, 0)
    if len(words) < 3 or western_score * _MAX_WESTERN_CONFIDENCE_RATIO >= max_confidence:
        candidates.insert(0, _WESTERN_ENCODING)
    _require_equal_decodings(data, words, candidates)
    return candidates[0]


def _require_equal_decodings(data: bytes, words: list[bytes], encodings: list[str]) -> None:
    for word in words:
        encoding_by_text = {word.decode(name, "replace"): name for name in reversed(encodings)}
        if len(encoding_by_text) > 1:
            line_number = data.count(b"\n", 0, data.index(word)) + 1
            alternatives = [
                f"{quote_value(text)} with {format_option('encoding', name)}"
                for text, name in encoding_by_text.items()
            ]
            raise Refused(
                f"Line {line_number} could have {', or '.join(alternatives)}. Specify the "
                "encoding, or save the file as UTF-8.",
                "invalid_file",
            )
