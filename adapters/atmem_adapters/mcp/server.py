"""The MCP server, with tools to view, search, update and complete a task."""

import asyncio
from collections.abc import Mapping
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from atmem_sdk import AtmemError, Memory, MissingExtra, Refused, Task, tool_schema
from atmem_sdk.protocol import TOOL_NAME
from atmem_sdk.worker import WORKER, create_worker_id

try:
    from mcp import MCPError, types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server
except ImportError as error:
    raise MissingExtra("mcp") from error

VIEW_TOOL_NAME = "view_task_memory"
FIND_TOOL_NAME = "find_in_task_memory"
COMPLETE_TOOL_NAME = "complete_task"

_TOOL_DESCRIPTIONS = {
    VIEW_TOOL_NAME: "Show the task's counts, rules, unread sources, items in doubt and next items.",
    FIND_TOOL_NAME: (
        "Show the items, sources and constraints that hold this text, in any letter case."
    ),
    TOOL_NAME: tool_schema()["description"],
    COMPLETE_TOOL_NAME: (
        "Mark the task complete. Refused, with what is still open, while anything remains."
    ),
}
# These keys end an agent loop, which an MCP server does not control.
_EXCLUDED_UPDATE_KEYS = ("ask", "give_up")
_PARTLY_FINISHED_TEXT = (
    "Not everything was finished. Tell the user what failed or was skipped, and why."
)
_STRING_SCHEMA = {"type": "string", "minLength": 1}


def build_server(memory: Memory, *, task: str | None = None, budget: int = 1500) -> Server[Any]:
    """Build a server that runs on any of the MCP SDK's transports.

    Args:
        memory: The memory that stores the tasks.
        task: The name of the only task that clients can access, which is created if it is
            missing. By default each tool call has a `task` argument.
        budget: The maximum size of the view, in tokens.

    Returns:
        The MCP SDK's `Server`.
    """
    if task is not None:
        memory.task(task)
    tools = [_build_tool(name, has_task_argument=task is None) for name in _TOOL_DESCRIPTIONS]
    worker_id = create_worker_id()

    def handle_call(tool_name: str, arguments: dict[str, Any]) -> str:
        WORKER.set(worker_id)  # One server is one worker, whichever thread runs the call.
        task_name = task or _pop_string_argument(arguments, "task")
        opened_task = memory.task(task_name, create=tool_name == TOOL_NAME)
        return _run_tool(opened_task, tool_name, arguments, budget)

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in _TOOL_DESCRIPTIONS:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name!r:.80}.")
        try:
            text = await asyncio.to_thread(handle_call, params.name, dict(params.arguments or {}))
        except AtmemError as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        return types.CallToolResult(content=[types.TextContent(text=text)])

    return Server(
        "atmem-sdk",
        version=version("atmem-sdk"),
        instructions=(files(__package__) / "instructions.md").read_text("utf-8"),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def serve_stdio(server: Server[Any]) -> None:
    """Run `server` on standard input and output until the client closes standard input."""
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def _run_tool(task: Task[Any], tool_name: str, arguments: dict[str, Any], budget: int) -> str:
    if tool_name == TOOL_NAME:
        return _apply_update(task, arguments, budget)
    search_text = _pop_string_argument(arguments, "text") if tool_name == FIND_TOOL_NAME else None
    if arguments:
        raise Refused(f"{tool_name} has no argument {next(iter(arguments))!r:.60}. Leave it out.")
    if tool_name == COMPLETE_TOOL_NAME:
        task.complete()
        if task.state.outcome != "all_finished":
            return f"{_PARTLY_FINISHED_TEXT}\n{task.view(budget)}"
    return task.view(budget, find=search_text)


def _apply_update(task: Task[Any], arguments: Mapping[str, Any], budget: int) -> str:
    result = task.observe(arguments)
    if result.refusal:
        raise Refused(f"Refused, so nothing was saved. {result.refusal}")
    return f"Saved.\n{task.view(budget)}"


def _pop_string_argument(arguments: dict[str, Any], name: str) -> str:
    value = arguments.pop(name, None)
    if not (isinstance(value, str) and value):
        raise Refused(f'Give "{name}", as text.')
    return value


def _build_tool(name: str, *, has_task_argument: bool) -> types.Tool:
    required = (
        {"task": _STRING_SCHEMA | {"description": "The task's name."}} if has_task_argument else {}
    )
    required |= {"text": _STRING_SCHEMA} if name == FIND_TOOL_NAME else {}
    update_keys = tool_schema()["parameters"]["properties"] if name == TOOL_NAME else {}
    optional = {key: update_keys[key] for key in update_keys if key not in _EXCLUDED_UPDATE_KEYS}
    schema = {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }
    annotations = types.ToolAnnotations(
        read_only_hint=name in (VIEW_TOOL_NAME, FIND_TOOL_NAME),
        destructive_hint=False,
        open_world_hint=False,
    )
    return types.Tool(
        name=name,
        description=_TOOL_DESCRIPTIONS[name],
        input_schema=schema,
        annotations=annotations,
    )
