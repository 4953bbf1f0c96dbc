"""OpenTelemetry spans and metrics for every call on a task. They contain no item data."""

import functools
import time
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any

from atmem_sdk.errors import MissingExtra, Refused
from atmem_sdk.memory import Memory
from atmem_sdk.task import ObserveResult, Task

try:
    from opentelemetry import metrics, trace
    from opentelemetry.instrumentation.instrumentor import BaseInstrumentor
except ImportError as error:
    raise MissingExtra("telemetry") from error

_TRACED_METHODS = {
    Memory: "task tasks restore delete prune",
    Task: (
        "at history blockers in_doubt add add_many amend claim renew start finish skip reopen "
        "resolve complete update fork view observe fail retry_failed approve_item reject_item "
        "list_failed list_awaiting_approval unbind_tool transact"
    ),
}
_BUCKET_BOUNDARIES_SECONDS = [
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.1,
    0.25,
    1,
    2.5,
    10,
    30,
]
_IS_IN_TRACED_CALL: ContextVar[bool] = ContextVar("inside", default=False)


class AtmemInstrumentor(BaseInstrumentor):
    """Traces calls once `instrument()` is called, by default with the global providers."""

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def _instrument(self, **providers: Any) -> None:
        tracer = trace.get_tracer("atmem_sdk", tracer_provider=providers.get("tracer_provider"))
        meter = metrics.get_meter("atmem_sdk", meter_provider=providers.get("meter_provider"))
        durations = meter.create_histogram(
            "atmem.call.duration",
            "s",
            "Calls on a memory or task",
            explicit_bucket_boundaries_advisory=_BUCKET_BOUNDARIES_SECONDS,
        )
        for owner_class, names in _TRACED_METHODS.items():
            for name in names.split():
                setattr(
                    owner_class,
                    name,
                    _wrap_with_span(getattr(owner_class, name), tracer, durations),
                )

    def _uninstrument(self, **providers: Any) -> None:
        for owner_class, names in _TRACED_METHODS.items():
            for name in names.split():
                setattr(owner_class, name, getattr(owner_class, name).__wrapped__)


def _wrap_with_span(
    method: Callable[..., Any], tracer: trace.Tracer, durations: metrics.Histogram
) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(owner: Memory | Task[Any], /, *args: Any, **kwargs: Any) -> Any:
        if _IS_IN_TRACED_CALL.get():  # `finish` calls `update`, and counts once.
            return method(owner, *args, **kwargs)
        labels = {"atmem.call": method.__name__, "atmem.outcome": "ok"}
        # An error's message can quote values, so only its type is recorded.
        with tracer.start_as_current_span(
            f"atmem {method.__name__}",
            attributes=_get_span_attributes(owner),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            context_token, start_time = _IS_IN_TRACED_CALL.set(True), time.perf_counter()
            try:
                result = method(owner, *args, **kwargs)
                if isinstance(result, ObserveResult) and result.refusal:
                    labels["atmem.outcome"] = "refused"
                return result
            except Refused:
                labels["atmem.outcome"] = "refused"
                raise
            except BaseException as error:
                labels |= {"atmem.outcome": "error", "error.type": type(error).__name__}
                span.set_status(trace.StatusCode.ERROR)
                raise
            finally:
                durations.record(time.perf_counter() - start_time, labels)
                span.set_attributes(labels)
                _IS_IN_TRACED_CALL.reset(context_token)

    return wrapper


def _get_span_attributes(owner: Memory | Task[Any]) -> dict[str, str]:
    attributes = {"atmem.namespace": owner.namespace}
    if isinstance(owner, Task):
        attributes |= {"atmem.task": owner.name, "atmem.run": owner.run}
    return attributes
