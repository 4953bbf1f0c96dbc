"""A pool that assigns each device to one episode at a time, across threads and processes."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

import httpx
from filelock import BaseFileLock, FileLock, Timeout

from atmem_adapters.devices.client import DeviceClient, DeviceError
from atmem_sdk import AtmemError

logger = logging.getLogger(__name__)
T = TypeVar("T")

IDLE_TIMEOUT_SECONDS = 900.0
"""How long to wait for a free device after the last step on any busy device."""


class DeviceLease:
    """One server's lock file and heartbeat file. The lock is released when its holder dies."""

    def __init__(self, url: httpx.URL, lock_directory: Path) -> None:
        host = "127.0.0.1" if url.host == "localhost" else url.host
        name = hashlib.sha256(f"{host}:{url.port}{url.path.rstrip('/')}".encode()).hexdigest()[:24]
        self.url = url
        self.lock_path = lock_directory / f"{name}.lock"
        self._heartbeat_path = lock_directory / f"{name}.pulse"

    def send_heartbeat(self) -> None:
        """Signal to waiting processes that the holder is making progress."""
        self._heartbeat_path.touch()

    def get_heartbeat_time(self) -> float:
        """Return the Unix time of the last heartbeat, or 0 if there was none."""
        return self._heartbeat_path.stat().st_mtime if self._heartbeat_path.exists() else 0


class Pool:
    """A set of servers that each control one device.

    Args:
        urls: The servers' base URLs. Duplicates are ignored.

    Attributes:
        lock_directory: `ATMEM_DEVICE_LOCKS`, or by default `~/.cache/atmem-sdk`.

    Raises:
        AtmemError: `urls` is empty or has a malformed URL.
    """

    def __init__(self, urls: Sequence[str]) -> None:
        self.lock_directory = Path(
            os.environ.get("ATMEM_DEVICE_LOCKS") or Path.home() / ".cache/atmem-sdk"
        )
        leases = [
            DeviceLease(_parse_url(url, number), self.lock_directory)
            for number, url in enumerate(urls, 1)
        ]
        self._leases = list({lease.lock_path: lease for lease in leases}.values())
        if not self._leases:
            raise AtmemError("A pool needs the URL of at least one server.")

    @classmethod
    def named_by(cls, variable: str) -> Self:
        """Create a pool from the comma-separated URLs in the environment variable `variable`.

        Raises:
            AtmemError: The variable is unset. It has no default, since a task resets its device.
        """
        if not (urls := os.environ.get(variable, "").replace(",", " ").split()):
            raise AtmemError(f"Set {variable} to a comma-separated list of the servers' URLs.")
        return cls(urls)

    def __len__(self) -> int:
        return len(self._leases)

    def query_any_server(self, route: str, response_type: type[T], **query: str | int) -> T:
        """Return the first successful response to a read-only request, without taking a lock.

        Raises:
            DeviceError: The request failed on every server.
        """
        errors = []
        for lease in self._leases:
            try:
                with closing(DeviceClient(lease.url)) as client:
                    return client.fetch_json(route, response_type, **query)
            except DeviceError as error:
                errors.append(str(error))
        raise _combine_errors(errors)

    @contextmanager
    def acquire_device(
        self, set_up: Callable[[DeviceClient], object]
    ) -> Iterator[tuple[DeviceClient, DeviceLease]]:
        """Lock a free device and call `set_up` on it. A device on which that fails is skipped.

        Raises:
            DeviceError: `set_up` failed on every device, or `IDLE_TIMEOUT_SECONDS` elapsed.
        """
        candidates, errors, start_time = list(self._leases), [], time.time()
        while candidates:
            lease, lock = _lock_first_free_device(candidates, start_time)
            with ExitStack() as stack:
                stack.callback(lock.release)
                client = stack.enter_context(closing(DeviceClient(lease.url)))
                lease.send_heartbeat()
                try:
                    set_up(client)
                except DeviceError as error:
                    candidates.remove(lease)
                    errors.append(str(error))
                    continue
                for message in errors:
                    logger.warning("A device was skipped. %s", message)
                yield client, lease
                return
        raise _combine_errors(errors)


def _lock_first_free_device(
    leases: Sequence[DeviceLease], start_time: float
) -> tuple[DeviceLease, BaseFileLock]:
    def get_idle_seconds() -> float:
        return time.time() - max(start_time, *(lease.get_heartbeat_time() for lease in leases))

    while get_idle_seconds() < IDLE_TIMEOUT_SECONDS:
        for lease in leases:
            lock = FileLock(lease.lock_path, thread_local=False, blocking=False)
            try:
                lock.acquire()
            except Timeout:
                continue
            except OSError as error:
                raise AtmemError(
                    f"Cannot lock a device: {error}. Set ATMEM_DEVICE_LOCKS."
                ) from None
            return lease, lock
        time.sleep(0.2)
    raise DeviceError(
        f"Every working device is locked, and all have been idle for {IDLE_TIMEOUT_SECONDS:g} "
        "seconds. Training needs one device for each parallel episode: lower rollouts.parallel."
    )


def _combine_errors(errors: Sequence[str]) -> DeviceError:
    return DeviceError(" ".join(["Every device failed.", *errors]))


def _parse_url(text: str, server_number: int) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and not url.query:
            return url
    raise AtmemError(f"The URL of server {server_number} must have the form http(s)://host:port.")
