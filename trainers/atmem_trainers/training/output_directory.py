"""Locking and atomic writes for a run's output directory, across all processes."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from atmem_trainers import distributed
from atmem_trainers.errors import TrainingError


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `output_directory`. It is released if the process is killed.

    Raises:
        TrainingError: Another run has the lock, or the nodes do not share the directory.
    """
    with ExitStack() as stack:
        is_in_use = distributed.get_rank() == 0 and not _try_lock(output_directory / ".lock", stack)
        if any(distributed.gather_values(is_in_use)):
            raise TrainingError(
                f"Another run is training in {output_directory}. Stop it, or choose another "
                "output directory."
            )
        with _create_locked_probe_file(output_directory) as probe_path:
            if not all(distributed.gather_values(probe_path.exists())):
                raise TrainingError(
                    f"output: {output_directory} must be one directory that all nodes share."
                )
        yield


def supports_cross_node_locks(directory: Path) -> bool:
    """Return whether a lock that rank 0 acquires in `directory` excludes all other ranks."""
    with _create_locked_probe_file(directory) as probe_path, ExitStack() as stack:
        return not any(
            distributed.gather_values(distributed.get_rank() > 0 and _try_lock(probe_path, stack))
        )


@contextmanager
def write_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that replaces `directory` when all ranks have finished."""
    temporary_directory, previous_directory = (
        directory.with_name(f".{directory.name}.{suffix}") for suffix in ("draft", "replaced")
    )
    if distributed.get_rank() == 0:
        for stale_directory in (temporary_directory, previous_directory):
            shutil.rmtree(stale_directory, ignore_errors=True)
        temporary_directory.mkdir(parents=True)
    distributed.wait_for_all_ranks()
    yield temporary_directory
    distributed.wait_for_all_ranks()
    if distributed.get_rank() == 0:
        for path in (*temporary_directory.rglob("*"), temporary_directory):
            _fsync_path(path)
        if directory.exists():
            directory.rename(previous_directory)
        temporary_directory.rename(directory)
        _fsync_path(directory.parent)
        shutil.rmtree(previous_directory, ignore_errors=True)
    distributed.wait_for_all_ranks()


@contextmanager
def _create_locked_probe_file(directory: Path) -> Iterator[Path]:
    """Yield the path of a new file that rank 0 has locked."""
    path = directory / f".probe-{distributed.gather_values(uuid.uuid4().hex)[0]}"
    with ExitStack() as stack:
        stack.callback(path.unlink, missing_ok=True)
        if distributed.get_rank() == 0:
            _try_lock(path, stack)
        distributed.wait_for_all_ranks()
        yield path


def _try_lock(path: Path, stack: ExitStack) -> bool:
    try:
        stack.enter_context(FileLock(path, blocking=False))
    except Timeout:
        return False
    except OSError as error:
        raise TrainingError(f"Cannot lock a file in {path.parent}: {error}") from error
    return True


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
