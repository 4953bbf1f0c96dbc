"""A task's state in this process, synchronized with its log."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from atmem_sdk.errors import Refused
from atmem_sdk.logger import logger
from atmem_sdk.state import Entry, State, apply_entry
from atmem_sdk.state.fencing import check_fencing
from atmem_sdk.state.update import prepare_entry
from atmem_sdk.store import formats
from atmem_sdk.store.forking import RESET_LOCK_IN_CHILD
from atmem_sdk.store.log import LogDivergedError, LogHead, TaskLog, build_head

BuildEntry: TypeAlias = Callable[[State[Any], float], Entry]
"""Builds the next entry from the state and time. It is called again after a version conflict."""

_MAX_OPTIMISTIC_ATTEMPTS = 3
_MIN_SNAPSHOT_INTERVAL_COST = 400_000


class RequestKey(NamedTuple):
    """An idempotency key, and a digest of the call that used it."""

    name: str
    request_digest: str


class _WriteResult(Struct, gc=False):
    """A stored entry. It has a `head` and a size unless the replica has already applied it."""

    entry: Entry
    head: LogHead | None = None
    size_bytes: int = 0


class TaskReplica:
    """The state that all handles on a task share within one `Memory`, from any thread.

    Attributes:
        head: The last state that was read here. `read_state` brings it up to date.
        size_bytes: Its estimated memory use.
        releasing_runs: The runs that have released a bound tool's call to an agent, from here.
        verifiers: The `verify` function of each tool that was bound in this process, by name.
    """

    def __init__(self, log: TaskLog, on_growth: Callable[["TaskReplica"], None]) -> None:
        # On Python 3.14, Ctrl-C can leave a `with` holding its lock. Its handler must not block.
        self.log, self.lock = log, threading.RLock()
        self._on_growth, self._reported_bytes = on_growth, float("inf")
        self._pending_entry: Entry | None = None
        self.releasing_runs: set[str] = set()
        self.verifiers: dict[str, Callable[[Any], Any] | None] = {}
        self._load_state(log)
        self._reported_bytes = self.size_bytes
        RESET_LOCK_IN_CHILD.add(self)

    def read_state(self) -> State[Any]:
        """Apply the entries that others have written, and return the latest state."""
        with self.lock:
            self._catch_up(self.log)
            return self.head.state

    def get_head_at(self, version: int) -> LogHead:
        """Return the head at `version`. Raises `Refused` if the task has no such version."""
        self.read_state()
        head = self.head
        if not 0 <= version <= (last_version := head.state.version):
            raise Refused(
                f"The task {self.log.name!r} has versions 0 to {last_version}, not {version}."
            )
        if version == last_version:
            return head
        snapshot_head, _ = self.log.load_snapshot(version)
        return self.log.replay_to(snapshot_head, version)

    def write_entry(
        self, build_entry: BuildEntry, key: RequestKey | None
    ) -> tuple[Entry, State[Any]]:
        """Store an entry. Returns it, or the earlier one with this key, and the latest state."""
        with self.lock:
            log, self._pending_entry = self.log, None
            for _ in range(_MAX_OPTIMISTIC_ATTEMPTS):
                if result := self._try_write(log, build_entry, key, log.database.now()):
                    break
            else:
                result = self._write_with_lock(build_entry, key)
            self._pending_entry = None
            if result.head:
                self._advance_head(result.head, result.size_bytes)
                self._save_snapshot_if_due(result.size_bytes)
            return result.entry, self.head.state

    def _write_with_lock(self, build_entry: BuildEntry, key: RequestKey | None) -> _WriteResult:
        """Write under an exclusive lock, so that small updates cannot starve a large one."""
        now = self.log.database.now()

        def write_locked(log: TaskLog) -> _WriteResult:
            result = self._find_committed_pending(log)
            result = result or self._try_write(log, build_entry, key, now)
            assert result, "no one else can append within the lock"
            return result

        return self.log.run_locked(write_locked)

    def _try_write(
        self, log: TaskLog, build_entry: BuildEntry, key: RequestKey | None, now: float
    ) -> _WriteResult | None:
        """Write with one INSERT. After a version conflict, catch up and return None."""
        head = self.head
        try:
            entry, encoded = prepare_entry(build_entry(head.state, now))
            check_fencing(head.state, entry)
            state = apply_entry(head.state, entry)
        except Refused:
            self._catch_up(log)
            if (repeated_write := _find_repeated_write(log, key)) or self.head is not head:
                return repeated_write
            raise
        if state is head.state and not key:
            self._catch_up(log)
            return _WriteResult(entry) if self.head is head else None
        self._pending_entry = entry
        new_head = build_head(state, entry, formats.get_timestamp_us(entry))
        if log.append_entry(head, key and key.name, new_head.timestamp_us, encoded):
            return _WriteResult(entry, new_head, len(encoded))
        return self._find_committed_pending(log) or _find_repeated_write(log, key)

    def _find_committed_pending(self, log: TaskLog) -> _WriteResult | None:
        """Catch up, and return the pending entry if it was committed but its response was lost."""
        entry = self._pending_entry
        self._catch_up(log)
        return _WriteResult(entry) if entry and self._pending_entry is None else None

    def _catch_up(self, log: TaskLog) -> None:
        try:
            self._replay_new_entries(log)
        except LogDivergedError:
            version = self.head.state.version
            self._load_state(log)
            logger.warning(
                "The database no longer holds version %d of the task %r as it was written. "
                "Continuing from its version %d.",
                *(version, log.name, self.head.state.version),
            )

    def _load_state(self, log: TaskLog) -> None:
        self.head, snapshot_bytes = log.load_snapshot()
        self._schedule_snapshot(snapshot_bytes, unpacked_ratio=0)
        self._cost_until_snapshot -= self._replay_new_entries(log)

    def _replay_new_entries(self, log: TaskLog) -> int:
        """Apply the entries that follow the head, and return their replay cost."""
        replay_cost = 0
        for head, row in log.replay(self.head):
            self._advance_head(head, len(row.json))
            replay_cost += _estimate_replay_cost(len(row.json))
            if row.entry == self._pending_entry:
                self._pending_entry = None
        return replay_cost

    def _advance_head(self, head: LogHead, size_bytes: int) -> None:
        self.head = head
        self._set_size(self.size_bytes + size_bytes)

    def _set_size(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        if size_bytes > self._reported_bytes * 1.25:
            self._reported_bytes = size_bytes
            self._on_growth(self)

    def _save_snapshot_if_due(self, size_bytes: int) -> None:
        """Save a snapshot once a replay would cost more, for a constant amortized cost."""
        self._cost_until_snapshot -= _estimate_replay_cost(size_bytes)
        if self._cost_until_snapshot <= 0:
            unpacked_ratio = formats.get_unpacked_page_ratio(self.head.state)
            self._schedule_snapshot(self.log.save_snapshot(self.head), unpacked_ratio)

    def _schedule_snapshot(self, snapshot_bytes: int, unpacked_ratio: float) -> None:
        """Set the replay cost until the next snapshot. Packing pages costs more than writing."""
        cost_factor = max(self.log.database.backend.SNAPSHOT_COST_FACTOR, 1 + 3 * unpacked_ratio)
        self._cost_until_snapshot = max(_MIN_SNAPSHOT_INTERVAL_COST, snapshot_bytes * cost_factor)
        self._set_size(formats.estimate_memory_bytes(self.head.state))


def _estimate_replay_cost(size_bytes: int) -> int:
    """Return the cost of replaying an entry, in equivalent bytes of snapshot written."""
    return 1_000 + 8 * size_bytes


def _find_repeated_write(log: TaskLog, key: RequestKey | None) -> _WriteResult | None:
    """Return the earlier write with `key`. Raises `Refused` if that was another call."""
    if key is None or (entry := log.find_entry_by_key(key.name)) is None:
        return None
    if entry.request != key.request_digest:
        raise Refused(
            f"The idempotency key {key.name!r} was used for another update, at version "
            f"{entry.version}. Use a new key.",
            "key_reused",
        )
    return _WriteResult(entry)
