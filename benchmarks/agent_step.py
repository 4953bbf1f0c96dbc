"""Latency of a `create_agent` step that finishes an item, against `TodoListMiddleware`.

A step is the time between two model calls, with a scripted model and the real checkpointer. A step
that acts also calls one of the agent's own tools, which does nothing.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelResponse, TodoListMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from atmem_adapters.langgraph import TaskMemoryMiddleware
from atmem_sdk import Memory
from benchmarks.context import BenchmarkContext, Metrics, run_on_each_backend
from benchmarks.langgraph_baselines import open_saver
from benchmarks.shipments import Row, create_task, generate_shipments
from benchmarks.timing import Timer, measure_medians, run_warmup, time_item_calls

ToolCalls: TypeAlias = dict[str, dict[str, Any]]
"""The tool calls in one reply, as arguments by tool name."""
SHIP_CALL: ToolCalls = {"ship": {}}


class ScriptedModel(BaseChatModel):
    """Replies with the result of `get_tool_calls`, or with text if that is empty."""

    get_tool_calls: Callable[[], ToolCalls]

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **kwargs: Any) -> Any:
        return self

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        calls = [
            {"name": name, "args": arguments, "id": uuid.uuid4().hex}
            for name, arguments in self.get_tool_calls().items()
        ]
        message = AIMessage("" if calls else "Enough.", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


class NoOpMiddleware(AgentMiddleware):
    """Answers the memory tool without a view or a write, to measure LangGraph's own overhead."""

    def wrap_model_call(self, request: Any, handler: Any) -> ModelResponse[Any]:
        [reply] = handler(request).result
        ids = [call["id"] for call in reply.tool_calls if call["name"] not in SHIP_CALL]
        return ModelResponse([reply, *(ToolMessage("Saved.", tool_call_id=id) for id in ids)])


def ship() -> str:
    """Send a shipment."""
    return "Sent."


def measure_mean_step(
    script: Sequence[ToolCalls], middleware: Any, saver: Any, thread_id: str
) -> float:
    """Run an agent whose model replies with `script`, and return the mean seconds per step."""
    call_times: list[float] = []
    replies = iter(script)

    def get_tool_calls() -> ToolCalls:
        call_times.append(time.perf_counter())
        return next(replies, {})

    model = ScriptedModel(get_tool_calls=get_tool_calls)
    graph = create_agent(model, [ship], middleware=[middleware], checkpointer=saver)
    config: Any = {"configurable": {"thread_id": thread_id}}
    # Checkpoints are synced like the memory's writes, so none is pending when the timing ends.
    graph.invoke({"messages": [{"role": "user", "content": "Go."}]}, config, durability="sync")
    return (call_times[len(script)] - call_times[0]) / len(script)


def _build_todo_call(rows: list[Row], step_index: int) -> ToolCalls:
    lines = (" ".join(map(str, row.values())) for row in rows)
    todos = [
        {"content": line, "status": "completed" if index <= step_index else "pending"}
        for index, line in enumerate(lines)
    ]
    return {"write_todos": {"todos": todos}}


def _build_update_call(rows: list[Row], step_index: int, starts_next: bool) -> ToolCalls:
    finished_id, next_id = (row["id"] for row in rows[step_index : step_index + 2])
    return {"update_task_memory": {"finish": [finished_id], "start": [next_id] * starts_next}}


def _time_baseline_steps(script: Sequence[ToolCalls], middleware: Any, saver: Any) -> Timer:
    while True:
        yield measure_mean_step(script, middleware, saver, uuid.uuid4().hex)


def _time_memory_steps(
    script: Sequence[ToolCalls], memory: Memory, saver: Any, rows: list[Row]
) -> Timer:
    while True:
        task = memory.task(uuid.uuid4().hex)
        task.add_many(rows, id_field="id")
        seconds = measure_mean_step(script, TaskMemoryMiddleware(memory), saver, task.name)
        assert task.state.counts.finished == len(script)
        yield seconds


def _measure_case(
    context: BenchmarkContext, backend: str, item_count: int, step_count: int
) -> Metrics:
    round_count = context.scale_count(11 if step_count == 10 else 3, 1)
    rows = list(generate_shipments(context.scale_count(item_count)))
    step_indexes = range(context.scale_count(step_count, 2))
    with (
        context.create_database(backend) as memory_url,
        context.create_database(backend) as checkpoint_url,
        Memory(memory_url) as memory,
        open_saver(checkpoint_url) as saver,
    ):
        task, ids = create_task(memory, 10)
        run_warmup(time_item_calls(task, ids, task.finish), context.scale_count(1200, 1))
        metrics = {}
        for name, action in {"marks": {}, "marks and acts": SHIP_CALL}.items():
            todos = [_build_todo_call(rows, index) | action for index in step_indexes]
            updates = [
                _build_update_call(rows, index, bool(action)) | action for index in step_indexes
            ]
            timers = {
                "floor": _time_baseline_steps(updates, NoOpMiddleware(), saver),
                "todo": _time_baseline_steps(todos, TodoListMiddleware(), saver),
                "ours": _time_memory_steps(updates, memory, saver, rows),
            }
            metrics[name] = measure_medians(timers, round_count)
        return metrics


@run_on_each_backend
def measure_agent_steps(context: BenchmarkContext, backend: str) -> Metrics:
    """Return the step latencies by item count, and then by the number of steps in a run."""
    return {
        f"{item_count:,}": {
            f"{step_count}": _measure_case(context, backend, item_count, step_count)
            for step_count in (10, 30)
        }
        for item_count in (100, 1000)
    }
