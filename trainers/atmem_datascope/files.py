"""Atomic writes and version-checked reads for results, datasets and journals."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from pydantic import ValidationError

from atmem_sdk import AtmemError
from atmem_sdk.atomic_write import write_file_atomically

T = TypeVar("T")
MAX_DOCUMENT_BYTES = 2**30
"""The maximum size of a JSON document after decompression."""


class VersionedDocument(Struct):
    """A JSON object whose `format` is its format version."""

    format: int


@contextmanager
def translate_file_errors(operation: str) -> Iterator[None]:
    """Convert I/O and decoding errors into a one-line `AtmemError`.

    Args:
        operation: The text that follows "Cannot" in the message, such as "read a.json".
    """
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "".join(f"{name}: " for name in first_error["loc"])
        raise AtmemError(f"Cannot {operation}: {location}{first_error['msg']}.") from None
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise AtmemError(f"Cannot {operation}: {cause.rstrip('.')}.") from None


def write_atomic(path: Path, content: bytes) -> None:
    """Write `content` to `path` through a temporary file, creating the parent directories.

    Raises:
        AtmemError: The file cannot be written.
    """
    with translate_file_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(path, [content])


def decode_document(content: bytes, document_type: type[T], max_version: int) -> T:
    """Decode a versioned JSON document.

    Args:
        content: UTF-8 JSON, with an optional byte order mark.
        document_type: The type to decode into.
        max_version: The highest supported value of `format`.

    Returns:
        The decoded document.

    Raises:
        ValueError: `content` is too large or invalid, or its version exceeds `max_version`.
    """
    if len(content) > MAX_DOCUMENT_BYTES:
        raise ValueError(f"it holds more than {MAX_DOCUMENT_BYTES:,} bytes")
    text = content.decode("utf-8-sig")
    if (version := msgspec.json.decode(text, type=VersionedDocument).format) > max_version:
        raise ValueError(f"it is in format {version}, from a newer release. Upgrade atmem-sdk")
    return msgspec.json.decode(text, type=document_type)


def read_document(path: Path, document_type: type[T], max_version: int) -> T:
    """Read the file at `path` and return the result of `decode_document`.

    Raises:
        AtmemError: The file cannot be read or decoded.
    """
    with translate_file_errors(f"read {path}"), path.open("rb") as file:
        return decode_document(
            file.read(min(path.stat().st_size, MAX_DOCUMENT_BYTES) + 1), document_type, max_version
        )


def require_empty_directory(directory: Path, content_kind: str) -> None:
    """Check that `directory` is absent or contains only hidden files.

    Args:
        directory: The directory to check.
        content_kind: The expected content, such as "dataset", for the error message.

    Raises:
        AtmemError: `directory` contains other files or cannot be listed.
    """
    with translate_file_errors(f"use {directory}"):
        if directory.exists() and any(
            not path.name.startswith(".") for path in directory.iterdir()
        ):
            raise AtmemError(
                f"{directory} holds other files and no {content_kind}. Use another directory."
            )
