"""Pays 200 invoices in processes that are killed 20 times, and prints their exit codes.

The model is stateless: it reads only the view and the last tool result, and its summaries contain
no information. The `pay` tool is not idempotent.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import threading
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware, after_model
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from scripted_model import ScriptedModel, build_reply

from atmem_adapters.langgraph import TaskMemoryMiddleware
from atmem_sdk import Memory
from atmem_sdk.protocol import read_view

PAGE_COUNT, PAGE_SIZE = 8, 25
KILL_POINTS = ["before paying", "after paying", "after the update", "summary", "any moment"]
kill_plan = {"point": None, "countdown": 0, "delay": 0.0}


def append_line(file_name, line):
    with Path(file_name).open("a") as file:
        file.write(f"{line}\n")


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def maybe_kill(point):
    if point != kill_plan["point"]:
        return
    kill_plan["countdown"] -= 1
    if kill_plan["countdown"] == 0 and point == "any moment":
        threading.Timer(kill_plan["delay"], kill_process).start()
    elif kill_plan["countdown"] == 0:
        kill_process()


def read_invoices(page: int) -> str:
    """Read a page of invoices."""
    numbers = range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
    rows = [{"id": f"inv-{n}", "values": {"amount": f"{n}.50"}} for n in numbers]
    return json.dumps({"page": page, "rows": rows})


def pay(id: str, amount: str) -> str:
    """Pay an invoice."""
    maybe_kill("before paying")
    append_line("bank", f"{id} {amount}")
    maybe_kill("after paying")
    return json.dumps({"id": id, "paid": True})


def check_payment(id: str) -> str:
    """Look for a payment."""
    is_paid = f"{id} " in Path("bank").read_text()
    append_line("events", "found paid" if is_paid else "found unpaid")
    return json.dumps({"id": id, "paid": is_paid})


def choose_reply(messages):
    maybe_kill("any moment")
    view, last_message = read_view(messages[-1].text), messages[-2]
    tool_result = (
        json.loads(last_message.text)
        if isinstance(last_message, ToolMessage) and last_message.text[0] == "{"
        else {}
    )
    if "Empty." in messages[-1].text:
        return build_reply(update={"sources": [str(page) for page in range(PAGE_COUNT)]})
    if "rows" in tool_result:
        return build_reply(update={"add": tool_result["rows"], "read": [str(tool_result["page"])]})
    if unread_ids := [source.id for source in view.sources if source.status == "unread"]:
        return build_reply(read_invoices={"page": int(unread_ids[0])})
    update = {}
    for item in (item for item in view.items if item.status in ("started", "in_doubt")):
        if tool_result.get("id") != item.id:
            return build_reply(check_payment={"id": item.id})
        if not tool_result["paid"]:
            return build_reply(
                update={"reopen": [{"id": item.id, "reason": "not on the statement"}]}
            )
        update = {"finish": [item.id]}
    for item in (item for item in view.items if item.status == "remaining"):
        return build_reply(update=update | {"start": [item.id]}, pay={"id": item.id, **item.values})
    return build_reply(update=update) if update else "All paid."


def summarize_history(messages):
    append_line("events", "summary")
    maybe_kill("summary")
    return "Some invoices were handled."


@after_model
def maybe_kill_after_update(state, runtime):
    maybe_kill("after the update")


def run_agent(db, plan):
    kill_plan.update(plan)
    saver_class, connection_string = (
        (PostgresSaver, db) if db.startswith("postgres") else (SqliteSaver, "graph.db")
    )
    with Memory(db) as memory, saver_class.from_conn_string(connection_string) as checkpointer:
        checkpointer.setup()
        summarization = SummarizationMiddleware(
            ScriptedModel(script=summarize_history), trigger=("messages", 12), keep=("messages", 3)
        )
        middleware = [
            summarization,
            TaskMemoryMiddleware(memory, budget=400),
            maybe_kill_after_update,
        ]
        agent = create_agent(
            ScriptedModel(script=choose_reply),
            [read_invoices, pay, check_payment],
            middleware=middleware,
            checkpointer=checkpointer,
        )
        config = {"configurable": {"thread_id": "t"}}
        is_new_thread = checkpointer.get(config) is None
        result = agent.invoke({"messages": [("user", "Pay.")]} if is_new_thread else None, config)
        assert result["task_memory"]["ending"] == "done"


if __name__ == "__main__":
    rng, exit_codes = random.Random(int(os.environ.get("KILL_SEED", 0))), []
    Path("bank").touch()
    for point in [*KILL_POINTS * 4, None]:
        countdown = rng.randint(1, 3) if point == "summary" else rng.randint(2, 12)
        plan = {"point": point, "countdown": countdown, "delay": rng.uniform(0, 0.03)}
        # Forked, so that 21 processes do not each import LangChain.
        process = multiprocessing.get_context("fork").Process(
            target=run_agent, args=(sys.argv[1], plan)
        )
        process.start()
        process.join()
        exit_codes.append(process.exitcode)
    print(json.dumps(exit_codes))
