"""Writes the tasks and checkpoints that test_stored.py resumes, and then kills itself in a tool.

Run it with release 0.1.0: `python write_release_0_1.py URL [EXPORT_DIRECTORY]`. Keep the SQLite
file after a VACUUM, and the output of `pg_dump --inserts --no-owner`, each compressed with xz.
"""

import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import interrupt

from atmem_adapters.langgraph import TaskMemoryMiddleware, fork_task
from atmem_sdk import Memory

url, *export_directory = sys.argv[1:]
scripted = runpy.run_path(str(Path(__file__).parents[1] / "scripted_model.py"), run_name=__name__)
build_reply, model = scripted["build_reply"], scripted["ScriptedModel"](script=[])
memory = Memory(url)


def pay(id: str) -> str:
    """Pay an invoice."""
    if id == "raises":
        raise ConnectionError
    if id == "interrupts":
        interrupt("Approve?")
    if id == "kills":
        for directory in export_directory:
            for index, info in enumerate(memory.tasks()):
                lines = memory.task(info.name).export()
                Path(directory, f"export-{index}.jsonl").write_bytes(b"".join(lines))
        os.kill(os.getpid(), signal.SIGKILL)
    return "Paid."


def build_payment(id, *other_ids):
    items = [{"id": each, "values": {}} for each in (id, *other_ids)]
    return build_reply(update={"add": items, "start": [id]}, pay={"id": id})


def invoke(graph_input, config, *replies):
    if isinstance(graph_input, str):
        graph_input = {"messages": [HumanMessage("Pay.", id=graph_input)]}
    model.script = list(replies)
    agent.invoke(graph_input, config, durability="sync")


saver_class = PostgresSaver if url.startswith("postgres") else SqliteSaver
with saver_class.from_conn_string(url.removeprefix("sqlite:///")) as checkpointer:
    checkpointer.setup()
    middleware = [TaskMemoryMiddleware(memory)]
    agent = create_agent(model, [pay], middleware=middleware, checkpointer=checkpointer)
    invoke("request-1", {"configurable": {"thread_id": "review"}}, build_payment("interrupts"))

    config = {"configurable": {"thread_id": "a#b"}}
    with suppress(ConnectionError):
        invoke("request-1", config, build_payment("raises"))
    invoke(None, config, build_reply(update={"finish": ["raises"]}), "Done.")

    pause = build_reply(update={"finish": ["paid"], "ask": "Continue?"})
    invoke("request-2", config, build_payment("paid", "left-open"), pause)
    snapshot = next(state for state in agent.get_state_history(config) if state.next == ("tools",))
    finish = build_reply(update={"finish": ["paid", "left-open"]})
    invoke(fork_task(memory, snapshot), snapshot.config, finish, "Done.")

    invoke("request-3", config, build_payment("kills"))
