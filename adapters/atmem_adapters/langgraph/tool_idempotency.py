"""At-most-once execution of tool calls while an item is started.

After a crash, a retry or a replay, LangGraph runs a pending tool call again without asking the
model. Each call is therefore recorded before it runs, and a second attempt returns an error.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from atmem_adapters.langgraph.task_reference import read_reference
from atmem_sdk import Memory, Task
from atmem_sdk.protocol.turn import ToolCall
from atmem_sdk.runtime.external_calls import AGENT_LOOP, ToolResult, begin_calls, record_results
from atmem_sdk.runtime.item_tools import is_bound_function
from atmem_sdk.runtime.json_values import format_error

ToolOutput: TypeAlias = ToolMessage | Command[Any]

_IN_DOUBT_TEXT = (
    "This call was begun before and its result was lost, so it was not run again. It may have "
    "taken effect. Check that before you repeat it."
)


class _CallGuard(Protocol):
    def begin_call(self) -> str | None:
        """Record an attempt. Return None if the tool may run, or else an error for the model."""

    def end_call(self, outcome: ToolOutput | BaseException) -> None:
        """Record what the tool returned or raised."""


def run_tool_once(
    memory: Memory, request: ToolCallRequest, run_tool: Callable[[ToolCallRequest], ToolOutput]
) -> ToolOutput:
    """Return `run_tool(request)`, or an error message if the call must not run."""
    if (guard := _create_guard(memory, request)) is None:
        return run_tool(request)
    if error_text := guard.begin_call():
        return _build_error_message(request, error_text)
    try:
        output = run_tool(request)
    except BaseException as error:
        guard.end_call(error)
        raise
    guard.end_call(output)
    return output


async def arun_tool_once(
    memory: Memory,
    request: ToolCallRequest,
    run_tool: Callable[[ToolCallRequest], Awaitable[ToolOutput]],
) -> ToolOutput:
    """Do the same as `run_tool_once`, with the database calls on a worker thread."""
    AGENT_LOOP.set(asyncio.get_running_loop())
    if (guard := _create_guard(memory, request)) is None:
        return await run_tool(request)
    if error_text := await asyncio.to_thread(guard.begin_call):
        return _build_error_message(request, error_text)
    try:
        output = await run_tool(request)
    except BaseException as error:
        await asyncio.to_thread(guard.end_call, error)
        raise
    await asyncio.to_thread(guard.end_call, output)
    return output


def _create_guard(memory: Memory, request: ToolCallRequest) -> _CallGuard | None:
    """Return the guard for a call, or None if it needs none. This does no I/O."""
    reference = read_reference(request.state)
    functions = (getattr(request.tool, name, None) for name in ("func", "coroutine"))
    if reference is None or any(map(is_bound_function, functions)):
        return None  # A function from `bind_tool` records its own attempts.
    tool_call = request.tool_call
    call = ToolCall(tool_call["id"] or "", tool_call["name"], tool_call["args"])
    if reference.get("has_bound_tools"):
        return _ExternalCallGuard(memory, reference["task"], call)
    if reply_id := reference["once"]:
        call_key = f"{reply_id} {tool_call['id']!a:.200}"  # Stored, so this format cannot change.
        return _UnboundCallGuard(memory, reference["task"], call_key)
    return None


def _build_error_message(request: ToolCallRequest, text: str) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")


class _UnboundCallGuard:
    """Guards a call in a task with no bindings, with a tool-call record."""

    _task: Task[Any]

    def __init__(self, memory: Memory, task_name: str, call_key: str) -> None:
        self._memory, self._task_name, self._call_key = memory, task_name, call_key

    def begin_call(self) -> str | None:
        self._task = self._memory.task(self._task_name, create=False)
        self._record = self._task.record_tool_call(self._call_key)
        return None if self._record else _IN_DOUBT_TEXT

    def end_call(self, outcome: ToolOutput | BaseException) -> None:
        # A tool that calls `interrupt` expects to run again from its first line.
        if self._record and isinstance(outcome, GraphInterrupt):
            self._task.pause_tool_call(self._record)


class _ExternalCallGuard:
    """Guards a call in a task with bindings, when the tool is not a function from `bind_tool`."""

    _task: Task[Any]

    def __init__(self, memory: Memory, task_name: str, call: ToolCall) -> None:
        self._memory, self._task_name, self._call = memory, task_name, call

    def begin_call(self) -> str | None:
        self._task = self._memory.task(self._task_name, create=False)
        return begin_calls(self._task, [self._call])

    def end_call(self, outcome: ToolOutput | BaseException) -> None:
        call = self._call
        if isinstance(outcome, ToolMessage):
            result = ToolResult(call.id, outcome.text, outcome.status == "error", call)
        elif isinstance(outcome, BaseException):
            result = ToolResult(call.id, format_error(outcome), True, call)
        else:
            result = ToolResult(call.id, "", False, call)
        record_results(self._task, [result])
