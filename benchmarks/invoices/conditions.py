"""The conditions under comparison. Each is a function that pays the invoices of a `Job`.

A condition runs in a child process whose working directory belongs to the run. After a SIGKILL it
is called again with the same job and directory, and must resume from the files that it left there.
A condition that runs a command calls `os.execv`, so that the runner sees that command's SIGKILL.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from atmem_sdk import Memory
from benchmarks.invoices import ledger
from benchmarks.invoices.job import Job
from benchmarks.invoices.ledger import is_paid, pay_invoice
from benchmarks.invoices.metering import REPLY_TIMEOUT_SECONDS


def run_agent(job: Job, tools: Sequence[Any], middleware: Sequence[Any], prompt: str) -> None:
    """Send `prompt` to a LangChain agent, or resume the agent from its checkpoint."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite import SqliteSaver

    model = ChatOpenAI(
        model=job.model, base_url=job.base_url, api_key="unused", timeout=REPLY_TIMEOUT_SECONDS
    )
    config = {
        "configurable": {"thread_id": "invoices"},
        "recursion_limit": 100_000,  # The meter limits the model calls.
        # Checkpoint writes share the tool calls' thread pool. In a small pool they would queue
        # behind the calls, and a crash would repeat payments that had already returned.
        "max_concurrency": 4 * len(job.invoices) + 8,
    }
    with SqliteSaver.from_conn_string("checkpoints.db") as saver:
        agent = create_agent(model, tools, middleware=middleware, checkpointer=saver)
        agent_input = None if saver.get(config) else {"messages": [("user", prompt)]}
        agent.invoke(agent_input, config, durability="sync")


def run_without_memory(job: Job) -> None:
    run_agent(job, [pay_invoice], [], job.build_prompt())


def run_with_todo_list(job: Job) -> None:
    from langchain.agents.middleware import TodoListMiddleware

    run_agent(job, [pay_invoice], [TodoListMiddleware()], job.build_prompt())


def run_with_middleware(job: Job, *, is_bound: bool) -> None:
    """Fill a task, and leave the list to the middleware's view."""
    from atmem_adapters.langgraph import TaskMemoryMiddleware

    with Memory("tasks.db") as memory:
        task = memory.task("invoices")
        task.add_many(msgspec.to_builtins(job.invoices), id_field="number")
        tool = pay_invoice
        if is_bound:
            tool = task.bind_tool(pay_invoice, id_argument="number", verify=is_paid)
        run_agent(
            job,
            [tool],
            [TaskMemoryMiddleware(memory, task="invoices")],
            job.build_prompt(with_table=False),
        )


def run_command(job: Job) -> None:
    """Replace this process with `atmem-sdk process`, with its default settings."""
    arguments = [
        *("process", "invoices.csv", "--id-field", "number", "--instructions", "Pay the invoice."),
        *("--tool", f"{ledger.__name__}:pay_invoice", "--verify", f"{ledger.__name__}:is_paid"),
        *("--model", job.model, "--base-url", job.base_url),
    ]
    os.execv(sys.executable, [sys.executable, "-m", "atmem_sdk", *arguments])


CONDITIONS: dict[str, Callable[[Job], None]] = {
    "no-memory": run_without_memory,
    "todo-list": run_with_todo_list,
    "middleware": partial(run_with_middleware, is_bound=False),
    "middleware-bound": partial(run_with_middleware, is_bound=True),
    "process": run_command,
}
