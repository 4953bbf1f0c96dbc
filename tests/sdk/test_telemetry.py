import logging

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from atmem_sdk import Memory, Refused, Task, TaskNotFound
from atmem_sdk.telemetry import AtmemInstrumentor


@pytest.fixture
def telemetry():
    spans, metrics, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    original_finish, instrumentor = Task.finish, AtmemInstrumentor()
    instrumentor.instrument(tracer_provider=tracing, meter_provider=MeterProvider([metrics]))
    yield spans, metrics
    instrumentor.uninstrument()
    assert Task.finish is original_finish


def test_each_call_is_recorded_once_and_without_its_values(telemetry, block, caplog):
    caplog.set_level(logging.DEBUG, "atmem_sdk")
    with Memory(":memory:", namespace="acme") as memory:
        task = memory.task("march", goal="hunter2")
        task.add({"secret": "hunter2"}, id="hunter2")
        with pytest.raises(Refused, match="hunter2"):
            task.add({}, id="hunter2")
        task.observe(block(amend=[{"id": "hunter2", "values": {"secret": 1}}]))
        memory.delete("march")
        with pytest.raises(TaskNotFound):
            task.finish("hunter2")
    spans, metrics = telemetry[0].get_finished_spans(), telemetry[1].get_metrics_data()
    assert [(s.name, s.attributes["atmem.outcome"], s.status.is_ok) for s in spans] == [
        ("atmem task", "ok", True),
        ("atmem add", "ok", True),
        ("atmem add", "refused", True),
        ("atmem observe", "refused", True),
        ("atmem delete", "ok", True),
        ("atmem finish", "error", False),
    ]
    assert {"atmem.namespace": "acme", "atmem.task": "march"}.items() < spans[1].attributes.items()
    [durations] = metrics.resource_metrics[0].scope_metrics[0].metrics
    assert [point.count for point in durations.data.data_points] == [1] * 6
    assert "Deleted the task 'march'" in caplog.text
    assert "hunter2" not in "".join([caplog.text, *(each.to_json() for each in (*spans, metrics))])
