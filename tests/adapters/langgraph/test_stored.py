"""Threads that release 0.1.0 wrote resume with the same tasks and with no repeated tool call.

stored/write_release_0_1.py describes the threads. Never rewrite the files that it wrote.
"""

import lzma
from pathlib import Path

import psycopg
import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from atmem_adapters.langgraph import latest_task
from atmem_sdk import Memory

STORED_DIRECTORY = Path(__file__).with_name("stored")
KILLED_THREAD = {"configurable": {"thread_id": "a#b"}}
INTERRUPTED_THREAD = {"configurable": {"thread_id": "review"}}
TASK_NAMES = ["a##b", "a##b#2", "a##b#3", "a##b#4", "review"]


@pytest.fixture
def checkpointer(db):
    """Load the stored tasks and checkpoints, which share one database."""
    is_postgres, path = db.startswith("postgres"), db.removeprefix("sqlite:///")
    stored_path = STORED_DIRECTORY / ("0002.sql.xz" if is_postgres else "0002.sqlite.xz")
    content = lzma.decompress(stored_path.read_bytes())
    if is_postgres:
        with psycopg.connect(db) as connection:
            connection.execute(content)
    else:
        Path(path).write_bytes(content)
    with (PostgresSaver if is_postgres else SqliteSaver).from_conn_string(path) as checkpointer:
        yield checkpointer


@pytest.fixture
def memory(request, db, checkpointer):
    """Return the stored tasks, transferred in the way that `request.param` names."""
    with Memory(db) as upgraded, Memory(":memory:") as target:
        assert [info.name for info in upgraded.tasks()] == TASK_NAMES
        if request.param == "copy":
            upgraded.copy_tasks(target)
        elif request.param == "export":
            for name in reversed(TASK_NAMES):
                target.restore(upgraded.task(name).export())
        elif request.param == "old_export":
            for path in STORED_DIRECTORY.glob("export-*.jsonl"):
                target.restore(path.read_bytes().splitlines())
        yield upgraded if request.param == "upgrade" else target


@pytest.mark.parametrize(
    ("db", "memory"),
    [
        *((db, transfer) for db in ("sqlite", "postgres") for transfer in ("upgrade", "copy")),
        ("postgres", "export"),
        ("sqlite", "old_export"),  # The stored exports belong to the SQLite checkpoints.
    ],
    indirect=True,
)
def test_stored_threads_resume(
    db, memory, checkpointer, build_middleware_agent, create_model, build_reply, payments
):
    def pay(id: str) -> str:
        """Pay an invoice."""
        if id == "interrupts":
            interrupt("Approve?")
        payments.append(id)
        return "Paid."

    def invoke_agent(graph_input, config, *replies):
        model.script = list(replies)
        reference = agent.invoke(graph_input, config)["task_memory"]
        return reference["task"], reference["ending"]

    model = create_model([])
    agent = build_middleware_agent(model, checkpointer, [pay])
    snapshots = list(agent.get_state_history(KILLED_THREAD))[::-1]
    assert latest_task(memory, "a#b").name == "a##b#4"

    finish = build_reply(update={"finish": ["kills"]})
    assert invoke_agent(None, KILLED_THREAD, finish, "Done.") == ("a##b#4", "done")
    assert "was not run again" in model.prompts[0][-2].text
    assert "1 of them in doubt" in model.views[0]

    # The fork superseded the second task, so a new request ignores its open item.
    new_request = {"messages": [HumanMessage("Pay.", id="request-4")]}
    assert invoke_agent(new_request, KILLED_THREAD, "Nothing to do.") == ("a##b#5", "done")

    pause, replayed_names = build_reply(update={"ask": "Continue?"}), {}
    for snapshot in snapshots:
        if snapshot.next in (("model",), ("tools",)):
            requests = [m for m in snapshot.values["messages"] if isinstance(m, HumanMessage)]
            task_name, _ = invoke_agent(None, snapshot.config, pause)
            replayed_names.setdefault(requests[-1].id, set()).add(task_name)
    assert replayed_names == {
        "request-1": {"a##b"},
        "request-2": {"a##b#2", "a##b#3"},
        "request-3": {"a##b#4"},
    }
    assert payments == []

    paused_config = agent.get_state(INTERRUPTED_THREAD).config
    finish, approval = build_reply(update={"finish": ["interrupts"]}), Command(resume=True)
    assert invoke_agent(approval, INTERRUPTED_THREAD, finish, "Done.") == ("review", "done")
    assert invoke_agent(None, paused_config, "Done.") == ("review", "done")
    assert payments == ["interrupts"]
