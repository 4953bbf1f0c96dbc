"""One model step of a graph: resolve the task, run a turn, and build the state update."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from langchain_core.messages import AnyMessage
from langgraph.config import get_config

from atmem_adapters.langgraph import messages
from atmem_adapters.langgraph.graph_run import GraphRun
from atmem_adapters.langgraph.messages import ModelReply
from atmem_adapters.langgraph.task_reference import (
    GraphState,
    TaskReference,
    create_reference,
    read_reference,
)
from atmem_adapters.langgraph.thread_tasks import ThreadTasks
from atmem_sdk import Memory, Task, TaskNotFound
from atmem_sdk.protocol.tool_prompt import ToolPrompt
from atmem_sdk.protocol.turn import TurnSettings
from atmem_sdk.runtime.call_tracker import CallTracker
from atmem_sdk.runtime.turn_driver import ModelRequest, TurnDriver, TurnResult
from atmem_sdk.thread_names import format_task_name
from atmem_sdk.worker import create_run_id


class StepResult(NamedTuple):
    """The messages that a step adds to the history, and the other state keys that it changes."""

    reply: ModelReply
    state_update: dict[str, Any]


class ModelStepRunner:
    """Runs model steps for `TaskMemoryMiddleware` and `TaskMemory`. It has no per-run state."""

    def __init__(
        self, memory: Memory, task_name: str | None, view_budget: int, *, is_worker: bool
    ) -> None:
        if not isinstance(memory, Memory):
            raise TypeError(
                f"memory must be a Memory, not {type(memory).__name__}. "
                "A Memory also works in async graphs."
            )
        self._memory, self._task_name = memory, task_name
        self._view_budget, self._is_worker = view_budget, is_worker

    def run_step(
        self,
        state: GraphState,
        history: Sequence[AnyMessage],
        call_model: Callable[[list[AnyMessage], ToolPrompt], ModelReply],
        return_direct_names: Collection[str] = (),
    ) -> StepResult:
        """Call the model until a reply is released or the run ends.

        Args:
            state: The graph state.
            history: The conversation so far, without the current view.
            call_model: Sends messages to the model, with the instructions of the `ToolPrompt`.
            return_direct_names: The names of the tools after which the graph ends.

        Raises:
            NoUsableReply: Too many consecutive replies were refused.
            TaskNotFound: The task does not exist.
        """

        def request_reply(request: ModelRequest[ModelReply]) -> ModelReply:
            model_input, store_view = run.prepare_model_call(history, request)
            return store_view(call_model(model_input, run.tool_prompt))

        reference, run = self._begin_step(state)
        result = run.driver.run_turn(request_reply, partial(run.parse_reply, return_direct_names))
        return _end_step(state, reference, run, result)

    async def arun_step(
        self,
        state: GraphState,
        history: Sequence[AnyMessage],
        call_model: Callable[[list[AnyMessage], ToolPrompt], Awaitable[ModelReply]],
        return_direct_names: Collection[str] = (),
    ) -> StepResult:
        """Do the same as `run_step`, with the database calls on a worker thread."""

        async def request_reply(request: ModelRequest[ModelReply]) -> ModelReply:
            model_input, store_view = run.prepare_model_call(history, request)
            return store_view(await call_model(model_input, run.tool_prompt))

        reference, run = await asyncio.to_thread(self._begin_step, state)
        parse_reply = partial(run.parse_reply, return_direct_names)
        result = await run.driver.arun_turn(request_reply, parse_reply)
        return await asyncio.to_thread(_end_step, state, reference, run, result)

    def resolve_reference(self, state: GraphState, *, is_entry_node: bool = False) -> TaskReference:
        """Return the reference for the current request, and create its task if necessary.

        Args:
            state: The graph state.
            is_entry_node: Whether a state with no user message counts as a new request.

        Raises:
            TaskNotFound: The named task does not exist, or a worker has no task to join.
        """
        config = get_config()["configurable"]
        thread_id = None if config.get("thread_id") is None else str(config["thread_id"])
        reference = _read_thread_reference(state, thread_id)
        request_id = messages.find_request_id(state.get("messages", ()))
        is_fork = reference and reference["number"] > 1 and reference["request"] == request_id
        if self._task_name is not None and not is_fork:
            reference = create_reference(self._task_name, thread_id, 1, request_id)
            return _add_versions(reference, self._memory.task(self._task_name, create=False))
        if reference:
            is_same = request_id == reference["request"] if request_id else not is_entry_node
            # A user message that a tool or a middleware adds during a run is not a new request.
            has_run = isinstance(state.get("task_memory_run"), GraphRun)
            if is_same or (has_run and not reference["ending"]) or self._is_worker:
                return reference
        if thread_id is not None:
            tasks = ThreadTasks(self._memory, thread_id)
            number = self._select_task_number(tasks, request_id, config["checkpoint_map"])
            # Trimming the history can make an old user message the latest one.
            if reference and tasks.is_request_superseded(request_id, reference):
                number = reference["number"]
            task_name = format_task_name(thread_id, number)
            reference = create_reference(task_name, thread_id, number, request_id)
        elif self._is_worker:
            raise TaskNotFound('A worker needs a thread_id, or "task_memory" in its input.')
        else:
            reference = create_reference(f"run-{secrets.token_hex(12)}", None, 1, request_id)
        return _add_versions(reference, self._memory.task(reference["task"]))

    def _select_task_number(
        self, tasks: ThreadTasks, request_id: str | None, checkpoint_ids: Mapping[str, str]
    ) -> int:
        if self._is_worker:
            return tasks.find_latest_number()
        request_ids = [request_id] if request_id else []
        if len(checkpoint_ids) > 1 or not request_id:
            # The root graph's checkpoint ID, so that all subgraphs of one step share a request.
            request_ids.append(checkpoint_ids[""])
        return tasks.assign_request(request_ids)

    def _begin_step(self, state: GraphState) -> tuple[TaskReference, GraphRun]:
        reference, run = self.resolve_reference(state), state.get("task_memory_run")
        if not (
            isinstance(run, GraphRun)
            and run.step_runner is self
            and run.driver.task.name == reference["task"]
        ):
            run = self._create_run(reference["task"], read_reference(state))
        return reference, run

    def _create_run(self, task_name: str, saved_reference: TaskReference | None) -> GraphRun:
        """Create a run with a new ID, so that the items started by earlier runs are in doubt."""
        task = self._memory.task(task_name, run=create_run_id(), create=False)
        settings = TurnSettings(guard=not self._is_worker, completes_task=not self._is_worker)
        run, task_state = GraphRun(task.run), task.state
        run.step_runner = self
        run.driver = TurnDriver(task, budget=self._view_budget, settings=settings)
        run.call_tracker = CallTracker(run.driver.task)
        run.tool_prompt = run.driver.get_tool_prompt(task_state)
        run.is_history_stale = bool(
            saved_reference
            and saved_reference["task"] == task_name
            and (
                saved_reference["version"] < task_state.version
                or saved_reference.get("tool_call_sequence", 0) < task.get_tool_call_sequence()
            )
        )
        return run


def _add_versions(reference: TaskReference, task: Task[Any]) -> TaskReference:
    sequence = task.get_tool_call_sequence()
    return {**reference, "version": task.state.version, "tool_call_sequence": sequence}


def _read_thread_reference(state: GraphState, thread_id: str | None) -> TaskReference | None:
    """Return the state's reference, unless it names a task that is not one of this thread's."""
    reference = read_reference(state)
    if reference is None or reference["thread"] != thread_id:
        return None
    if thread_id is None or reference["task"] == format_task_name(thread_id, reference["number"]):
        return reference
    return None


def _end_step(
    state: GraphState, reference: TaskReference, run: GraphRun, result: TurnResult[ModelReply]
) -> StepResult:
    if agent_calls := messages.list_agent_calls(result.reply):
        run.is_history_stale = run.is_action_pending = False
    task_state = run.driver.task.state
    run.tool_prompt = run.driver.get_tool_prompt(task_state)
    repeat_errors: dict[int, str] = {}
    if run.tool_prompt.mode == "list" and result.ending is None:
        task_state, repeat_errors = run.call_tracker.release_calls(task_state, agent_calls)
    has_started_items = result.ending is None and task_state.count_attempts()
    new_reference: TaskReference = {
        **reference,
        "version": task_state.version,
        "once": secrets.token_hex(8) if has_started_items else None,
        "ending": result.ending,
        "reason": result.reason,
        "skipped": len(result.skipped) + len(result.skipped_sources),
        "failed": len(result.failed),
        "has_bound_tools": bool(task_state.tools),
        "tool_call_sequence": run.driver.task.get_tool_call_sequence(),
    }
    new_values = {"task_memory": new_reference, "task_memory_run": run}
    state_update = {key: value for key, value in new_values.items() if state.get(key) != value}
    return StepResult(messages.build_step_reply(result, repeat_errors), state_update)
