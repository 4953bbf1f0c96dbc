"""Each interface of the SDK as a table of timed operations, for `interface_latency`."""

import json
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters

from atmem_adapters.clients import wrap
from atmem_adapters.langgraph import TaskMemoryMiddleware
from atmem_sdk import AsyncTask, Memory, Task
from benchmarks import servers
from benchmarks.agent_step import SHIP_CALL, measure_mean_step
from benchmarks.langgraph_baselines import open_saver
from benchmarks.proxy_latency import create_openai_client
from benchmarks.servers import format_memory_block
from benchmarks.shipments import Row
from benchmarks.timing import time_call

Operations: TypeAlias = dict[str, Callable[[Task[Any], Row], float]]
"""Functions by operation name. Each runs it on one item, and returns the duration in seconds."""

_REASON = "to be timed"
_LEASE_SECONDS = 0.001  # The lease expires before the item is reopened.

_MODEL_UPDATES: dict[str, Callable[[Row], dict[str, Any]]] = {
    "add": lambda row: {"add": [{"id": row["id"], "values": row}]},
    "start": lambda row: {"start": [row["id"]]},
    "finish": lambda row: {"finish": [row["id"]]},
    "skip": lambda row: {"skip": [{"id": row["id"], "reason": _REASON}]},
    "reopen": lambda row: {"reopen": [{"id": row["id"], "reason": _REASON}]},
    "find": lambda row: {"find": row["consignee"]},
    "view": lambda row: {},
}
_TASK_CALLS: dict[str, Callable[[Any, Row], Any]] = {
    "add": lambda task, row: task.add(row, id=row["id"]),
    "claim": lambda task, row: task.claim(lease=_LEASE_SECONDS),
    "start": lambda task, row: task.start(row["id"]),
    "finish": lambda task, row: task.finish(row["id"]),
    "skip": lambda task, row: task.skip(row["id"], _REASON),
    "reopen": lambda task, row: task.reopen(row["id"], _REASON),
    "amend": lambda task, row: task.amend(row["id"], {"grams": time.time_ns()}),
    "observe": lambda task, row: task.observe(format_memory_block(_MODEL_UPDATES["finish"](row))),
    "view": lambda task, row: task.view(),
    "find": lambda task, row: task.view(find=row["consignee"]),
}


class InterfaceContext(NamedTuple):
    database_url: str
    memory: Memory
    scratch_directory: Path


def _bind_operations(
    names: Iterable[str], time_operation: Callable[[str, Task[Any], Row], float]
) -> Operations:
    return {name: partial(time_operation, name) for name in names}


def _time_async_call(portal: BlockingPortal, function: Callable[[], Awaitable[object]]) -> float:
    async def time_in_event_loop() -> float:
        start_time = time.perf_counter()
        await function()
        return time.perf_counter() - start_time

    return portal.call(time_in_event_loop)


@contextmanager
def open_sync_api(context: InterfaceContext) -> Iterator[Operations]:
    yield {name: partial(time_call, function) for name, function in _TASK_CALLS.items()} | {
        "counts": lambda task, _: time_call(lambda: task.state.counts),
        "history": lambda task, _: time_call(task.history, task.state.version - 3),
        "export": lambda task, _: time_call(list, task.export()),
    }


@contextmanager
def open_async_api(context: InterfaceContext) -> Iterator[Operations]:
    with start_blocking_portal() as portal:

        def time_operation(name: str, task: Task[Any], row: Row) -> float:
            async_task, version = AsyncTask(task), task.state.version
            reads = {"counts": async_task.state, "export": async_task.export}
            reads["history"] = lambda: async_task.history(version - 3)
            function = reads.get(name) or partial(_TASK_CALLS[name], async_task, row)
            return _time_async_call(portal, function)

        yield _bind_operations([*_TASK_CALLS, "counts", "history", "export"], time_operation)


@contextmanager
def open_middleware(context: InterfaceContext) -> Iterator[Operations]:
    with open_saver(context.database_url) as saver:

        def time_operation(name: str, task: Task[Any], row: Row) -> float:
            saver.delete_thread(task.name)
            update = _MODEL_UPDATES[name](row)
            calls = SHIP_CALL if name == "view" else {"update_task_memory": update}
            middleware = TaskMemoryMiddleware(context.memory)
            return measure_mean_step([calls], middleware, saver, task.name)

        yield _bind_operations(_MODEL_UPDATES, time_operation)


def _time_chat_completion(client: Any, name: str, row: Row) -> float:
    """Time one step. A reply with only a `find` gets the matches, and causes a second request."""
    block = format_memory_block(_MODEL_UPDATES[name](row)) if name != "view" else ""
    replies = {"content": block + "click" * (name != "find")}, {"content": "click"}
    messages = [{"role": "user", "content": servers.encode_scripted_replies(*replies)}]
    headers = {"atmem-step": "yes"}
    return time_call(
        client.chat.completions.create, model="m", messages=messages, extra_headers=headers
    )


@contextmanager
def open_wrapper(context: InterfaceContext) -> Iterator[Operations]:
    with servers.run_fake_model() as model_url, create_openai_client(model_url) as client:
        yield _bind_operations(
            _MODEL_UPDATES,
            lambda name, task, row: _time_chat_completion(wrap(client, task), name, row),
        )


@contextmanager
def open_proxy(context: InterfaceContext) -> Iterator[Operations]:
    with (
        servers.run_fake_model() as model_url,
        servers.run_proxy(context.database_url, model_url) as proxy_url,
        create_openai_client(proxy_url) as client,
    ):

        def time_operation(name: str, task: Task[Any], row: Row) -> float:
            task_client = client.with_options(base_url=proxy_url.replace("TASK", task.name))
            return _time_chat_completion(task_client, name, row)

        yield _bind_operations(_MODEL_UPDATES, time_operation)


@contextmanager
def open_http_service(context: InterfaceContext) -> Iterator[Operations]:
    post_bodies: dict[str, Callable[[Row], object]] = {
        "add": lambda row: {"id": row["id"], "values": row},
        "claim": lambda row: {"seconds": _LEASE_SECONDS},
        **dict.fromkeys(("start", "finish"), lambda row: {"id": row["id"]}),
        **dict.fromkeys(("skip", "reopen"), lambda row: {"id": row["id"], "reason": _REASON}),
        "amend": lambda row: {"id": row["id"], "values": {"grams": time.time_ns()}},
        "observe": lambda row: {"reply": format_memory_block(_MODEL_UPDATES["finish"](row))},
    }
    get_routes: dict[str, Callable[[Row], tuple[str, dict[str, Any]]]] = {
        "view": lambda row: ("task/view", {}),
        "find": lambda row: ("task/view", {"find": row["consignee"]}),
        "counts": lambda row: ("task", {}),
        "history": lambda row: ("task/history", {"order": "newest", "limit": 3}),
        "export": lambda row: ("task/export.jsonl", {}),
    }
    with servers.run_service(context.database_url) as client:

        def send_request(name: str, task: Task[Any], row: Row) -> None:
            query = {"task": task.name, "run": "worker"}
            if name in post_bodies:
                response = client.post(f"task/{name}", params=query, json=post_bodies[name](row))
            else:
                path, extra_query = get_routes[name](row)
                response = client.get(path, params=query | extra_query)
            response.raise_for_status()

        yield _bind_operations(post_bodies | get_routes, partial(time_call, send_request))


@contextmanager
def open_mcp_server(context: InterfaceContext) -> Iterator[Operations]:
    program, *arguments = [*servers.ATMEM_COMMAND, "mcp", "--db", context.database_url]
    session = Client(StdioServerParameters(command=program, args=arguments))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(session) as client:

        async def call_tool(name: str, task: Task[Any], row: Row) -> None:
            reads: dict[str, tuple[str, dict[str, Any]]] = {
                "view": ("view_task_memory", {}),
                "find": ("find_in_task_memory", {"text": row["consignee"]}),
            }
            tool_name, inputs = reads.get(name) or ("update_task_memory", _MODEL_UPDATES[name](row))
            result = await client.call_tool(tool_name, {"task": task.name} | inputs)
            assert not result.is_error, result

        yield _bind_operations(
            _MODEL_UPDATES, lambda *args: _time_async_call(portal, partial(call_tool, *args))
        )


@contextmanager
def open_cli(context: InterfaceContext) -> Iterator[Operations]:
    import_path = context.scratch_directory / "row.jsonl"

    def time_operation(name: str, task: Task[Any], row: Row) -> float:
        import_path.write_text(json.dumps(row))
        arguments_by_name: dict[str, list[object]] = {
            "add": ["import", import_path, "--task", task.name, "--id-field", "id"],
            "counts": ["show", task.name, "--limit", 0],
            "history": ["log", task.name, "--limit", 3],
            "export": ["export", task.name, "--format", "log"],
        }
        arguments = arguments_by_name.get(name, [name, task.name, row["id"], "--reason", _REASON])
        command = [*servers.ATMEM_COMMAND, "tasks", *arguments, "--db", context.database_url]
        return time_call(
            subprocess.run, list(map(str, command)), check=True, stdout=subprocess.DEVNULL
        )

    yield _bind_operations(["add", "skip", "reopen", "counts", "history", "export"], time_operation)


INTERFACES = {
    "Python": open_sync_api,
    "Async": open_async_api,
    "Middleware": open_middleware,
    "Wrapper": open_wrapper,
    "Proxy": open_proxy,
    "HTTP": open_http_service,
    "MCP": open_mcp_server,
    "Command": open_cli,
}
