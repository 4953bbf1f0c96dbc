"""Renews the leases of the attempts that are running in this process."""

import os
import threading
import time
from typing import Any

from atmem_sdk.errors import AtmemError, StoreError
from atmem_sdk.logger import logger
from atmem_sdk.task import Task

_RENEWALS_PER_LEASE = 3
_IDLE_SECONDS = 5.0


class HeldAttempt:
    """An attempt of this process. Its lease is renewed from `acquire` until `release`.

    Attributes:
        key: Identifies the attempt across tasks and databases.
        renew_at: The `time.monotonic()` of the next renewal.
    """

    __slots__ = ("id", "key", "lease_seconds", "lock", "renew_at", "task", "token")

    def __init__(self, task: Task[Any], id: str, token: int, lease_seconds: float) -> None:
        self.task, self.id, self.token, self.lease_seconds = task, id, token, lease_seconds
        self.key, self.lock = (task.run, task.uid, id, token), threading.Lock()
        self.renew_at = time.monotonic() + lease_seconds / _RENEWALS_PER_LEASE

    def renew(self) -> None:
        self.renew_at = time.monotonic() + self.lease_seconds / _RENEWALS_PER_LEASE
        try:
            self.task.renew(self.id, lease=self.lease_seconds, attempt_token=self.token)
        except StoreError as error:
            logger.warning("A lease in the task %r was not renewed. %s", self.task.name, error)
        except AtmemError:  # The attempt has ended or was superseded.
            self.renew_at = float("inf")
        except Exception:  # The thread must go on renewing the other leases.
            logger.exception("A lease in the task %r was not renewed.", self.task.name)


class LeaseRenewer:
    """One thread for all attempts, which exits when idle. A short attempt never wakes it."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # Entering it directly is faster than through a Condition.
        self._condition = threading.Condition(self._lock)
        self._attempts: dict[tuple[str, int, str, int], HeldAttempt] = {}
        self._wake_at: float | None = None

    def acquire(self, attempt: HeldAttempt) -> HeldAttempt:
        """Start renewing the attempt's lease."""
        with self._lock:
            self._attempts[attempt.key] = attempt
            if self._wake_at is None:
                self._wake_at = attempt.renew_at
                threading.Thread(
                    target=self._renew_leases, name="atmem-leases", daemon=True
                ).start()
            elif attempt.renew_at < self._wake_at:
                self._condition.notify()
        return attempt

    def release(self, attempt: HeldAttempt) -> None:
        """Stop renewing the attempt's lease, once a renewal in progress has been written."""
        with attempt.lock:
            self._attempts.pop(attempt.key, None)

    def is_running(self, run: str, task_uid: int, id: str, token: int) -> bool:
        """Return whether this process still runs an attempt, even if its lease has lapsed."""
        return (run, task_uid, id, token) in self._attempts

    def _renew_leases(self) -> None:
        while due := self._wait_for_due_attempts():
            for attempt in due:
                with attempt.lock:
                    if attempt.key in self._attempts:
                        attempt.renew()

    def _wait_for_due_attempts(self) -> list[HeldAttempt]:
        with self._condition:
            is_idle = False
            while (attempts := list(self._attempts.values())) or not is_idle:
                now, is_idle = time.monotonic(), not attempts
                if due := [attempt for attempt in attempts if attempt.renew_at <= now]:
                    return due
                self._wake_at = min([now + _IDLE_SECONDS, *(each.renew_at for each in attempts)])
                self._condition.wait(self._wake_at - now)
            self._wake_at = None
            return []


LEASES = LeaseRenewer()
