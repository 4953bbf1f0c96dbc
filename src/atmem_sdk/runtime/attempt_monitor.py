"""Tracks the unsettled attempts that a run must wait for or verify."""

import math
import time
from collections import deque
from typing import Any

from atmem_sdk.runtime.attempts import find_verifier, is_running_here
from atmem_sdk.runtime.options import Verify
from atmem_sdk.state import State
from atmem_sdk.state.collection import ATTEMPTED
from atmem_sdk.state.record import Record
from atmem_sdk.task import Task

_RUNNING_RECHECK_SECONDS = 1.0
_MIN_SCAN_INTERVAL_SECONDS = 0.05
_SCAN_INTERVAL_FACTOR = 20  # A scan reads every item in doubt, so scans get 5% of the time.


class AttemptMonitor:
    """Hands out each attempt in doubt once for verification. The caller serializes its calls."""

    def __init__(self, task: Task[Any], verify: Verify | None) -> None:
        self._task, self._verify = task, verify
        self._due_ids: deque[str] = deque()
        self._queued_attempts: set[tuple[str, int]] = set()
        self._next_scan_at: float | None = None

    def pop_due_id(self) -> str | None:
        """Return the next item to verify. The first call finds those that earlier runs left."""
        if self._next_scan_at is None:
            self.scan(self._task.state, self._task.now(), force=True)
        return self._due_ids.popleft() if self._due_ids else None

    def scan(self, state: State[Any], now: float, *, force: bool) -> float:
        """Queue the attempts that are due, and return the task time at which to look again.

        With `force` the scan is never postponed, and infinity means that no attempt is pending.
        """
        started_at = time.monotonic()
        if not force and (delay := (self._next_scan_at or 0.0) - started_at) > 0:
            return now + delay
        next_check_at = math.inf
        for record in state.item_records.iter_by_status(ATTEMPTED):
            next_check_at = min(next_check_at, self._schedule_check(state, record, now))
        interval = (time.monotonic() - started_at) * _SCAN_INTERVAL_FACTOR
        self._next_scan_at = time.monotonic() + max(interval, _MIN_SCAN_INTERVAL_SECONDS)
        return next_check_at

    def _schedule_check(self, state: State[Any], record: Record, now: float) -> float:
        attempt, task = record.attempt, self._task
        assert attempt, "an ATTEMPTED record has an attempt"
        if is_running_here(task, record):  # Its lease may have lapsed, and will be renewed.
            return now + _RUNNING_RECHECK_SECONDS
        if record.get_stage(task.run, now) != "in_doubt":
            return math.inf if attempt.is_manual else attempt.expires_at or now
        key = record.id, attempt.token
        if key in self._queued_attempts or not find_verifier(task, state, record, self._verify):
            return math.inf
        # After an exception or a crash, the request may still be in flight.
        delay = state.retry_policy.get_delay_seconds(record.execution.failure_count + 1)
        if (check_at := (attempt.expires_at or 0.0) + delay) <= now:
            self._queued_attempts.add(key)
            self._due_ids.append(record.id)
        return check_at
