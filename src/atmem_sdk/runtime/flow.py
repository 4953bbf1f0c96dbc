"""Logic that is written once as a generator, and its sync and async drivers.

A flow yields each call of the user's code and is sent its result, or has its exception thrown
in. Between yields it may block on the database, so the async driver resumes it on a thread.
"""

import asyncio
import inspect
import operator
from collections.abc import Callable, Generator
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeAlias, TypeVar

from atmem_sdk.worker import run_in_executor

R = TypeVar("R")
Call: TypeAlias = Callable[[], Any]
Flow: TypeAlias = Generator[Call, Any, R]

_LAZY_TYPES = (CoroutineType, GeneratorType, AsyncGeneratorType, asyncio.Future)


class CallNotStarted(asyncio.CancelledError):
    """Thrown into a flow that is cancelled before the call that it yielded has started."""


def is_async_callable(function: object) -> bool:
    """Return whether calling `function` returns a coroutine, as far as that is declared."""
    call_method = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call_method)


def run_flow(flow: Flow[R], run_call: Callable[[Call], Any] = operator.call) -> R:
    """Drive a flow on this thread. `run_call` returns the result of each yielded call."""
    resume: Callable[[Any], Call] = flow.send
    argument: Any = None
    while True:
        try:
            call = resume(argument)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, argument = flow.send, _check_completed(run_call(call))
        except BaseException as error:
            resume, argument = flow.throw, error


async def arun_flow(flow: Flow[R], executor: Executor | None = None) -> R:
    """Drive a flow from a coroutine. A call that is not declared async runs on `executor`.

    A thread cannot be cancelled, so a cancellation waits for it and its outcome is recorded.
    """
    cancellations: list[asyncio.CancelledError] = []

    async def call_in_thread(call: Call) -> Any:
        future = run_in_executor(executor, partial(_capture_outcome, call))
        while not future.done():
            try:
                await asyncio.shield(future)
            except asyncio.CancelledError as cancellation:
                cancellations.append(cancellation)
        result, error = future.result()
        if error:
            raise error
        return result

    resume: Callable[[Any], Call] = flow.send
    argument: Any = None
    while True:
        is_done, value = await call_in_thread(partial(_resume_flow, resume, argument))
        if cancellations:
            if not is_done:
                with suppress(CallNotStarted):
                    await call_in_thread(partial(_resume_flow, flow.throw, CallNotStarted()))
            raise cancellations[0]
        if is_done:
            return value  # type: ignore[no-any-return]
        try:
            result = value() if is_async_callable(value) else await call_in_thread(value)
            result = await result if inspect.isawaitable(result) else result
            resume, argument = flow.send, _check_completed(result)
        except GeneratorExit:  # The event loop has closed.
            flow.close()
            raise
        except BaseException as error:
            resume, argument = flow.throw, error


def _capture_outcome(call: Call) -> tuple[Any, BaseException | None]:
    """An asyncio future cannot hold every exception: one with `StopIteration` never completes."""
    try:
        return call(), None
    except BaseException as error:
        return None, error


def _resume_flow(resume: Callable[[Any], Call], argument: Any) -> tuple[bool, Any]:
    """Return whether the flow has ended, and its result or else its next call."""
    try:
        return False, resume(argument)
    except StopIteration as stop:
        return True, stop.value


def _check_completed(result: R) -> R:
    """A coroutine or generator has not done its work yet, so it must not finish an item."""
    if isinstance(result, _LAZY_TYPES):
        getattr(result, "close", lambda: None)()
        raise TypeError(
            f"The function returned a {type(result).__name__} and not a result. Declare an async "
            "function with `async def`, and do not use `yield`."
        )
    return result
