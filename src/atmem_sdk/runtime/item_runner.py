"""`Task.run_items`: workers that claim items, call the handler and record each outcome."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Any

from atmem_sdk.errors import Refused
from atmem_sdk.logger import logger
from atmem_sdk.runtime.agent_handler import AgentHandler
from atmem_sdk.runtime.attempt_monitor import AttemptMonitor
from atmem_sdk.runtime.attempts import begin_attempts, verify_item
from atmem_sdk.runtime.batch_runner import BatchRunner
from atmem_sdk.runtime.flow import Flow, arun_flow, is_async_callable, run_flow
from atmem_sdk.runtime.json_values import format_error
from atmem_sdk.runtime.options import (
    RunOptions,
    check_option_names,
    get_lease_seconds,
    get_positive_option,
)
from atmem_sdk.runtime.progress import ShowProgress, open_progress_bar, stop_on_sigint
from atmem_sdk.runtime.report import RunReport, StopReason, build_report
from atmem_sdk.runtime.scope import CURRENT_SCOPE, WorkerScope
from atmem_sdk.state import AttemptStart, State, Update
from atmem_sdk.state.update import AttemptKind
from atmem_sdk.task import Task
from atmem_sdk.worker import run_in_thread

_POLL_SECONDS = 0.2
_BACKOFF_NOTE = "Waiting to retry."
_LEASE_NOTE = "Waiting for another worker to finish, or for its lease to end."


class ItemRunner:
    """One call of `run_items`. Its workers are threads, or coroutines if any function is async."""

    def __init__(
        self, task: Task[Any], handler: Callable[[Any], Any] | AgentHandler, options: RunOptions
    ) -> None:
        check_option_names("run_items", options, RunOptions)
        self._task, self._handler, self._options = task, handler, options
        self._verify, self._stop_event = options.get("verify"), options.get("stop_event")
        self._rate: float = get_positive_option(options, "max_items_per_second", math.inf)
        self._worker_count: int = get_positive_option(options, "max_concurrency", 1)
        self._max_errors: int = get_positive_option(options, "max_consecutive_errors", 10)
        self._lease_seconds: float = get_lease_seconds(options)
        if not (callable(handler) or isinstance(handler, AgentHandler)):
            raise TypeError(f"handler must be a function or an AgentHandler, not {handler!r:.80}.")
        self._monitor, self._condition = AttemptMonitor(task, self._verify), threading.Condition()
        self._is_async = self._is_aborted = self._is_interrupted = False
        self._next_start_at, self._error_count = 0.0, 0
        self._busy_count = self._notify_count = 0
        self._last_error: str | None = None
        self._fatal_errors: list[BaseException] = []
        self._show_progress: ShowProgress | None = None

    def run(self) -> RunReport:
        """Run until nothing is left. One worker runs on the calling thread."""
        handler, functions = self._handler, [self._verify, *self._task.verifiers.values()]
        is_async = handler.needs_event_loop if isinstance(handler, AgentHandler) else False
        if is_async or any(map(is_async_callable, [handler, *functions])):
            return asyncio.run(self.arun())

        def run_worker() -> None:
            scope = WorkerScope(self._task)
            CURRENT_SCOPE.set(scope)
            run_flow(self._run_worker(scope))

        with self._open_run():
            threads = [
                threading.Thread(target=copy_context().run, args=[run_worker], daemon=True)
                for _ in range(self._worker_count - 1)
            ]
            for thread in threads:
                thread.start()
            copy_context().run(run_worker)
            for thread in threads:
                thread.join()
        return self._finish_run()

    async def arun(self) -> RunReport:
        """Like `run`, with coroutines as workers."""
        self._is_async, executor = True, ThreadPoolExecutor(self._worker_count, "atmem")

        async def run_worker() -> None:
            scope = WorkerScope(self._task)
            CURRENT_SCOPE.set(scope)
            await arun_flow(self._run_worker(scope), executor)

        try:
            with self._open_run():
                workers = [run_worker() for _ in range(self._worker_count)]
                # After a cancellation, this waits until every worker has recorded its attempt.
                await asyncio.gather(*workers, return_exceptions=True)
        finally:
            executor.shutdown(wait=False)
        return await run_in_thread(self._finish_run)

    @contextmanager
    def _open_run(self) -> Iterator[None]:
        progress_bar = open_progress_bar(self._options.get("show_progress"))
        on_interrupt = partial(setattr, self, "_is_interrupted", True)
        with stop_on_sigint(on_interrupt), progress_bar as self._show_progress:
            try:
                yield
            finally:
                self._is_aborted = True

    def _finish_run(self) -> RunReport:
        if self._fatal_errors:
            raise self._fatal_errors[0]
        task = self._task
        with suppress(Refused):
            task.complete()
        state, reason = task.state, self._get_stop_reason()
        return build_report(state, task.run, task.now(), reason or "drained", self._last_error)

    def _get_stop_reason(self) -> StopReason | None:
        if self._is_interrupted or (self._stop_event and self._stop_event.is_set()):
            return "interrupted"
        return "errors" if self._error_count >= self._max_errors else None

    def _is_stopping(self) -> bool:
        return self._is_aborted or self._get_stop_reason() is not None

    def _run_worker(self, scope: WorkerScope) -> Flow[None]:
        try:
            while True:
                with self._condition:
                    work, notify_count = self._take_work(scope), self._notify_count
                    if not isinstance(work, float):  # The same may hold for an idle worker.
                        self._busy_count += work is not None
                        self._notify_count += 1
                        self._condition.notify()
                if work is None:
                    return
                if isinstance(work, float):
                    yield partial(self._wait_until_notified, notify_count, work)
                    continue
                yield from work
                with self._condition:
                    self._busy_count -= 1
        except BaseException as error:  # It is raised once the other workers have stopped.
            self._is_aborted = True
            self._fatal_errors.append(error)
            if isinstance(error, GeneratorExit | KeyboardInterrupt | asyncio.CancelledError):
                raise

    def _take_work(self, scope: WorkerScope) -> Flow[Any] | float | None:
        """Return a check or a batch to run, or the seconds to wait, or None if the run is over."""
        if self._is_stopping():
            return None
        if id := self._monitor.pop_due_id():
            return verify_item(self._task, id, self._verify)
        if (delay := self._next_start_at - time.monotonic()) > 0:
            return delay
        state = self._claim_batch(scope)
        if scope.ids:
            if self._show_progress:
                self._show_progress(state, "")
            return self._run_batch(scope, state)
        now, requeued = self._task.now(), state.item_records.find_next_requeued()
        # A running handler may still requeue its item or add others.
        is_final = not (requeued or self._busy_count)
        check_at = self._monitor.scan(state, now, force=is_final)
        retry_at = (requeued.execution.available_at or now) if requeued else math.inf
        if is_final and check_at == math.inf:
            return None
        if self._show_progress and not self._busy_count and check_at > now:
            self._show_progress(state, _BACKOFF_NOTE if requeued else _LEASE_NOTE)
        return min(retry_at, check_at) - now

    def _wait_until_notified(self, notify_count: int, seconds: float) -> None:
        with self._condition:
            if self._notify_count == notify_count and seconds > 0:
                self._condition.wait(min(seconds, _POLL_SECONDS))

    def _claim_batch(self, scope: WorkerScope) -> State[Any]:
        """Fill `scope` with the next available items, and return the state."""
        handler = self._handler
        batch_size = handler.batch_size if isinstance(handler, AgentHandler) else 1
        kind: AttemptKind = "reservation" if isinstance(handler, AgentHandler) else "call"

        def claim_next(state: "State[Any]", now: float) -> Update:
            if kind == "reservation" and not state.tools:
                raise Refused("An agent finishes items through a bound tool. Call bind_tool first.")
            records = islice(state.iter_available(now), batch_size)
            return Update(begin=[AttemptStart(r.id, self._lease_seconds, kind) for r in records])

        attempts, state = begin_attempts(self._task, claim_next)
        scope.reset(attempts)
        self._next_start_at = time.monotonic() + len(attempts) / self._rate
        return state

    def _run_batch(self, scope: WorkerScope, state: State[Any]) -> Flow[None]:
        yield from BatchRunner(scope, self._handler, self._verify, self._is_async).run(state)
        with self._condition:
            if scope.errors:
                error = scope.errors[-1]
                self._error_count, self._last_error = self._error_count + 1, format_error(error)
                name = type(error).__name__
                logger.warning("A handler raised %s in the task %r.", name, self._task.name)
            elif self._error_count < self._max_errors:
                self._error_count = 0
