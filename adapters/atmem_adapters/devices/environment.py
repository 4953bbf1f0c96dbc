"""The base class of environments that run a benchmark's task on a device from a pool."""

import difflib
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar, Self

from msgspec import Struct

from atmem_adapters.devices.client import DeviceClient, DeviceError, InternalServerError
from atmem_adapters.devices.pool import Pool
from atmem_sdk import AtmemError, EnvironmentGone
from atmem_sdk.agent import Action, Screen

logger = logging.getLogger(__name__)


class ScoreResponse(Struct):
    score: float | bool


class DeviceEnvironment(ABC):
    """One task on one device. The constructor waits for a free device, and `close` releases it.

    Args:
        task: The task's name in the benchmark.
        seed: The seed of the task's data, if the benchmark supports one.
        pool: The device servers. By default they are read from the variable that `URLS` names.

    Attributes:
        BENCHMARK: The benchmark's name.
        URLS: The name of the environment variable that lists the servers' URLs.
        pool_size: The maximum number of environments that can be open at once.
        pool_locks: The directory of the lock files that give each episode an exclusive device.

    Raises:
        AtmemError: The benchmark has no such task, or no server is configured.
        DeviceError: The setup failed on every device, or the wait for a device timed out.
    """

    BENCHMARK: ClassVar[str]
    URLS: ClassVar[str]

    goal: str

    def __init__(self, task: str, *, seed: int = 0, pool: Pool | None = None) -> None:
        pool = pool or Pool.named_by(self.URLS)
        self._task_name, self._seed, self._screen_size = task, seed, (0, 0)
        self.identity = f"{self.BENCHMARK}:{task}:{uuid.uuid4().hex}"
        self.pool_size, self.pool_locks = len(pool), pool.lock_directory
        self._exit_stack = ExitStack()
        self._client, self._lease = self._exit_stack.enter_context(
            pool.acquire_device(self._set_up_task)
        )
        self._exit_stack.callback(self._try_tear_down_task)

    @classmethod
    def open(
        cls, spec: str, *, seed: int, state_directory: Path | None = None, resume: str | None = None
    ) -> Self:
        """Open the task that `spec` names. This is the environment's entry point.

        Raises:
            EnvironmentGone: `resume` is set. A task is never resumed on a device.
        """
        if resume is not None:
            raise EnvironmentGone(
                f"{cls.BENCHMARK}'s server cannot report whether its device was reset."
            )
        return cls(spec, seed=seed)

    def observe(self, *, screenshot: bool = False) -> Screen:
        self._lease.send_heartbeat()
        screen = self._fetch_screen(screenshot)
        self._screen_size = screen.size
        return screen

    def act(self, action: Action) -> str | None:
        if action.x is not None and action.y is not None:
            if not any(self._screen_size):
                self.observe(screenshot=True)
            width, height = self._screen_size
            if not (0 <= action.x < width and 0 <= action.y < height):
                return "That point is outside the screen."
        if action.action_type == "input_text" and not action.text:
            return "This device cannot type an empty text."
        try:
            return self._perform_action(action)
        except InternalServerError:
            self._fetch_screen(True)  # Raises if the device failed, and not only this action.
            return "The device reported an error, so the action may not have been taken."

    def score(self) -> float:
        """Return the benchmark's score for the device's current state."""
        score = float(self._fetch_score().score)
        if not 0 <= score <= 1:
            raise DeviceError(
                f"{self._client.redacted_url} returned a score of {score}; it must be from 0 to 1."
            )
        return score

    def close(self) -> None:
        self._exit_stack.close()

    def _try_tear_down_task(self) -> None:
        try:
            self._tear_down_task()
        except DeviceError as error:  # The result is still valid, and the next setup resets.
            logger.warning("%s was not torn down. %s", self._task_name, error)

    def _check_task_exists(self, task_names: Collection[str]) -> None:
        if self._task_name not in task_names:
            closest = ", ".join(difflib.get_close_matches(self._task_name, task_names, cutoff=0))
            raise AtmemError(
                f"{self.BENCHMARK} has no task {self._task_name!r}. The closest: {closest}."
            )

    @abstractmethod
    def _set_up_task(self, client: DeviceClient) -> None:
        """Reset the device, initialize the task and set `goal`."""

    @abstractmethod
    def _fetch_screen(self, screenshot: bool) -> Screen: ...

    @abstractmethod
    def _perform_action(self, action: Action) -> str | None: ...

    @abstractmethod
    def _fetch_score(self) -> ScoreResponse: ...

    @abstractmethod
    def _tear_down_task(self) -> None: ...
