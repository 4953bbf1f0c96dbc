"""Checks that a task's log can be replayed, and that its snapshot matches the result."""

from typing import Literal

from msgspec import Struct, field

from atmem_sdk.errors import DamagedLog
from atmem_sdk.store import formats
from atmem_sdk.store.log import LogHead, TaskLog


class IntegrityViolation(Struct, frozen=True):
    """A damaged part of a task. A snapshot can be repaired, and a log needs a backup."""

    namespace: str
    task: str
    part: Literal["log", "snapshot"]
    description: str = field(name="problem")
    repaired: bool = False


def check_log(log: TaskLog, *, repair: bool) -> IntegrityViolation | None:
    """Return the task's violation, if it has one. With `repair`, rebuild a bad snapshot."""
    key = log.address.namespace, log.name
    head, _, stored = log.select_snapshot()
    snapshot, description = None, None
    try:
        snapshot = None if stored is None else formats.read_snapshot(stored)
    except (ValueError, TypeError) as error:
        description = f"The snapshot cannot be read: {error}."
    try:
        if snapshot:
            head = log.replay_to(head, snapshot.version)
            if (last_version := head.state.version) < snapshot.version:
                message = (
                    f"Versions {last_version + 1} to {snapshot.version} are missing from the log."
                )
                return IntegrityViolation(*key, "log", message)
            if head.state != snapshot:
                description = f"The snapshot of version {snapshot.version} differs from the log."
        head = log.replay_to(head)
    except DamagedLog as error:
        return IntegrityViolation(*key, "log", str(error))
    if description and repair:
        _replace_snapshot(log, head)
    return IntegrityViolation(*key, "snapshot", description, repair) if description else None


def _replace_snapshot(log: TaskLog, head: LogHead) -> None:
    log.drop_snapshot()
    log.save_snapshot(head)
