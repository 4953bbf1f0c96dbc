"""Atomic replacement of a file's content."""

import os
import stat
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def write_file_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to a temporary file, sync it to disk, and rename it to `path`.

    Readers see either the previous content or all of the new content. An existing file keeps its
    permission bits.

    Args:
        path: The destination, in an existing directory.
        chunks: The content. If iteration raises, `path` is not changed.

    Raises:
        OSError: The file cannot be written.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            with suppress(FileNotFoundError):
                temporary_path.chmod(stat.S_IMODE(path.stat().st_mode))
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
