"""The MCP server with the MCP SDK's client, in process and through `atmem-sdk mcp`."""

import asyncio
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from mcp import Client, MCPError, StdioServerParameters

from atmem_adapters.mcp.server import build_server
from atmem_sdk import Memory
from atmem_sdk.protocol import estimate_tokens

VIEW_TOOL, FIND_TOOL, UPDATE_TOOL = "view_task_memory", "find_in_task_memory", "update_task_memory"
ITEMS = [{"id": id, "values": {"payee": id.title(), "code": "007"}} for id in ("acme", "bolt")]
sqlite_only = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def call_tools(server, *calls, **options):
    """Return the text of each call's result, with the prefix "Error: " if the call failed."""

    async def run_client():
        async with Client(server, **options) as client:
            return [await client.call_tool(*call) for call in calls]

    return [f"{'Error: ' * r.is_error}{r.content[0].text}" for r in asyncio.run(run_client())]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_client_completes_a_task(memory, mode):
    task_argument = {"task": "march"}
    added, premature, _, result = call_tools(
        build_server(memory),
        (UPDATE_TOOL, task_argument | {"add": ITEMS}),
        ("complete_task", task_argument),
        (
            UPDATE_TOOL,
            task_argument | {"finish": ["acme"], "skip": [{"id": "bolt", "reason": "paid"}]},
        ),
        ("complete_task", task_argument),
        mode=mode,
    )
    assert added.startswith("Saved.\n<task_state>")
    assert premature.startswith(
        'Error: The task is not complete. Still open: item "acme", item "bolt"'
    )
    assert result.startswith("Not everything was finished.")
    assert "1 finished, 1 skipped. Complete." in result
    assert memory.task("march").state.items["acme"].values == {"payee": "Acme", "code": "007"}


@sqlite_only
@pytest.mark.parametrize("task", [None, "march"])
def test_the_tools_describe_their_arguments(memory, task):
    async def list_tools():
        async with Client(build_server(memory, task=task)) as client:
            return client.instructions, {t.name: t for t in (await client.list_tools()).tools}

    instructions, tools = asyncio.run(list_tools())
    task_argument = {} if task else {"task": "march"}
    examples = {
        VIEW_TOOL: {},
        FIND_TOOL: {"text": "a"},
        UPDATE_TOOL: {"add": ITEMS},
        "complete_task": {},
    }
    assert list(tools) == list(examples)
    for name, tool in tools.items():
        jsonschema.validate(task_argument | examples[name], tool.input_schema)
        assert ("task" in tool.input_schema["required"]) == (task is None)
        assert tool.annotations.read_only_hint == (name in (VIEW_TOOL, FIND_TOOL))
    assert all(name in instructions for name in (VIEW_TOOL, UPDATE_TOOL, "complete_task"))


@sqlite_only
def test_find_returns_items_that_the_view_omits(memory):
    memory.task("big").add_many([{"id": f"inv-{n}"} for n in range(5000)], id_field="id")
    server = build_server(memory, task="big", budget=300)
    found, view = call_tools(server, (FIND_TOOL, {"text": "INV-4999"}), (VIEW_TOOL, {}))
    assert '- "inv-4999"' in found
    assert "inv-4999" not in view
    assert max(map(estimate_tokens, (found, view))) <= 300


@sqlite_only
@pytest.mark.parametrize(
    ("tool", "arguments", "expected_error"),
    [
        (VIEW_TOOL, {}, 'Give "task"'),
        (VIEW_TOOL, {"task": 7}, 'Give "task"'),
        (VIEW_TOOL, {"task": "mrach"}, "There is no task 'mrach'"),
        (VIEW_TOOL, {"task": "a\nb"}, "printable characters"),
        (VIEW_TOOL, {"task": "march", "all": True}, "has no argument 'all'"),
        (FIND_TOOL, {"task": "march"}, 'Give "text"'),
        (UPDATE_TOOL, {"task": "march", "finish": ["acme", "cole"]}, "no item has that ID"),
        (UPDATE_TOOL, {"task": "march", "finish": "acme"}, "wrong shape"),
        (UPDATE_TOOL, {"task": "march", "complete": True}, "Only the user"),
        (
            UPDATE_TOOL,
            {"task": "march", "amend": [{"id": "acme", "values": {"code": 1}}]},
            "supplied",
        ),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(memory, tool, arguments, expected_error):
    memory.task("march").update({"add": ITEMS})
    (result_text,) = call_tools(build_server(memory), (tool, arguments))
    assert result_text.startswith("Error: ")
    assert expected_error in result_text
    assert [(task.name, task.version) for task in memory.tasks()] == [("march", 1)]


@sqlite_only
def test_a_single_task_server_cannot_access_other_tasks(memory):
    memory.task("other").update({"add": ITEMS})
    calls = (VIEW_TOOL, {"task": "other"}), (UPDATE_TOOL, {"task": "other", "finish": ["acme"]})
    assert all(
        a.startswith("Error: ") for a in call_tools(build_server(memory, task="mine"), *calls)
    )
    assert memory.task("other").state.counts.remaining == 2


@sqlite_only
def test_an_unknown_tool_is_a_protocol_error(memory):
    async def run_client():
        async with Client(build_server(memory)) as client:
            with pytest.raises(MCPError, match="There is no tool 'delete'"):
                await client.call_tool("delete", {})

    asyncio.run(run_client())


def test_parallel_calls_lose_no_update(memory):
    task = memory.task("march")
    task.add_many([{"id": n} for n in range(40)], id_field="id")

    async def run_client():
        async with Client(build_server(memory, task="march")) as client:
            await asyncio.gather(
                *(client.call_tool(UPDATE_TOOL, {"finish": [str(n)]}) for n in range(40))
            )

    asyncio.run(run_client())
    assert task.state.counts.finished == 40


@sqlite_only
def test_a_server_is_one_worker_whichever_thread_runs_a_call(memory):
    task = memory.task("march")
    task.update({"add": ITEMS})
    server = build_server(memory, task="march")
    calls = [(UPDATE_TOOL, {"start": ["acme"]})] * 2
    # Each event loop has its own threads.
    assert all(call_tools(server, call)[0].startswith("Saved.") for call in calls)
    [refusal] = call_tools(build_server(memory, task="march"), calls[0])
    assert "another worker has started it" in refusal


@sqlite_only
def test_completion_reports_whether_every_item_finished(memory):
    task, server = memory.task("march"), build_server(memory, task="march")
    task.update({"add": ITEMS, "finish": ["acme"], "fail": [{"id": "bolt", "error": "closed"}]})
    [partial] = call_tools(server, ("complete_task", {}))
    assert partial.startswith("Not everything was finished.") and "1 failed" in partial
    task.finish("bolt")
    assert call_tools(server, ("complete_task", {}))[0].startswith("<task_state>")


def test_the_command_serves_stdio_and_a_restart_leaves_a_start_in_doubt(tmp_path):
    db = str(tmp_path / "tasks.db")
    options = ["--db", db, "--task", "march", "--namespace", "acme"]
    command = StdioServerParameters(
        command=sys.executable, args=["-m", "atmem_sdk", "mcp", *options]
    )
    values = {"nul": "a\0b", "script": "請求書", "big": 2**70}
    (first,) = call_tools(
        command, (UPDATE_TOOL, {"add": [{"id": "a", "values": values}], "start": ["a"]})
    )
    (second,) = call_tools(command, (VIEW_TOOL, {}))
    assert "Started" in first
    assert "1 of them in doubt" in second
    with Memory(db, namespace="acme") as memory:
        assert memory.task("march").state.items["a"].values == values


def test_the_error_names_the_missing_extra(tmp_path):
    program = "import sys; sys.modules['mcp'] = None; from atmem_sdk.cli.main import main; main()"
    command = [sys.executable, "-c", program, "mcp"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr == "Error: This needs the mcp extra: pip install 'atmem-sdk[mcp]'\n"
    assert not list(tmp_path.iterdir())


def test_the_example_completes_its_task(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "mcp_client.py"
    result = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert "Still open" in result.stdout
    assert "1 finished, 0 skipped. Complete." in result.stdout, result.stderr
