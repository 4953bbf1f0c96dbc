"""A thread pool that runs episodes concurrently and cancels all of them on the first error."""

import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from atmem_sdk import Memory, Task
from atmem_sdk.agent import EndpointError

JobT = TypeVar("JobT")
ResultT = TypeVar("ResultT")
MAX_CONSECUTIVE_FAILURES = 5
"""The number of consecutive endpoint failures that aborts a run."""


class EpisodeThreadPool:
    """Threads for one batch of episodes. The first exception, or Ctrl-C, cancels the batch."""

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count
        self._errors: list[BaseException] = []
        self._consecutive_failures = 0

    def run_jobs(
        self, run_job: Callable[[JobT], ResultT], jobs: Iterable[JobT], *, max_pending: int
    ) -> Generator[ResultT, None, None]:
        """Call `run_job` on each job, and re-raise the first exception that a call raises.

        Args:
            run_job: The function to call in a worker thread.
            jobs: Its arguments, which are consumed lazily.
            max_pending: How many jobs may be submitted beyond the one whose result is awaited.

        Yields:
            The results, in the order of `jobs`.
        """
        if self._worker_count == 1:
            yield from map(run_job, jobs)
            return
        executor, pending = ThreadPoolExecutor(self._worker_count), deque[Future[ResultT]]()
        try:
            for job in jobs:
                pending.append(executor.submit(self._run_and_record_error, run_job, job))
                if len(pending) > max_pending:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except CancelledError:
            raise self._errors[0] from self._errors[0].__cause__
        finally:
            self._errors.append(CancelledError())
            executor.shutdown(cancel_futures=True)

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if the batch is cancelled. Jobs call this between steps."""
        if self._errors:
            raise CancelledError

    def record_outcome(self, failure: str | None) -> None:
        """Count consecutive endpoint failures. Call this after each episode.

        Args:
            failure: The endpoint's error message, or None if the episode finished.

        Raises:
            EndpointError: `MAX_CONSECUTIVE_FAILURES` episodes in a row have failed.
        """
        self._consecutive_failures = self._consecutive_failures + 1 if failure else 0
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            raise EndpointError(
                f"{MAX_CONSECUTIVE_FAILURES} episodes in a row failed. {failure} "
                "Finished episodes are kept: run the same command again to resume."
            )

    def _run_and_record_error(self, run_job: Callable[[JobT], ResultT], job: JobT) -> ResultT:
        try:
            self.raise_if_cancelled()
            return run_job(job)
        except BaseException as error:
            self._errors.append(error)
            raise


@contextmanager
def create_temporary_task(memory: Memory) -> Iterator[Task[Any]]:
    """Yield a new task in `memory`, and delete it on exit."""
    name = uuid.uuid4().hex
    try:
        yield memory.task(name)
    finally:
        memory.delete(name)
