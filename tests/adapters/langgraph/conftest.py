"""Fixtures for `create_agent` agents and custom graphs, with real checkpointers."""

import runpy
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph

from atmem_adapters.langgraph import TaskMemory, TaskMemoryMiddleware, TaskState

SCRIPTED_MODEL_GLOBALS = runpy.run_path(
    str(Path(__file__).with_name("scripted_model.py")), run_name=__name__
)


@pytest.fixture(autouse=True)
def disable_tracing(monkeypatch):
    for prefix in ("LANGSMITH", "LANGCHAIN"):
        monkeypatch.setenv(f"{prefix}_TRACING", "false")
        monkeypatch.setenv(f"{prefix}_TRACING_V2", "false")


@pytest.fixture
def create_model():
    return lambda script: SCRIPTED_MODEL_GLOBALS["ScriptedModel"](script=script)


@pytest.fixture
def build_reply():
    return SCRIPTED_MODEL_GLOBALS["build_reply"]


@pytest.fixture
def checkpointer(db, tmp_path):
    is_postgres = db.startswith("postgres")
    saver_class, connection_string = (
        (PostgresSaver, db) if is_postgres else (SqliteSaver, str(tmp_path / "graph.db"))
    )
    with saver_class.from_conn_string(connection_string) as checkpointer:
        checkpointer.setup()
        yield checkpointer


@pytest.fixture
def open_async_checkpointer(db, tmp_path):
    @asynccontextmanager
    async def open_checkpointer():
        is_postgres = db.startswith("postgres")
        saver_class = AsyncPostgresSaver if is_postgres else AsyncSqliteSaver
        async with saver_class.from_conn_string(
            db if is_postgres else str(tmp_path / "graph.db")
        ) as checkpointer:
            await checkpointer.setup()
            yield checkpointer

    return open_checkpointer


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay(payments):
    @tool
    def pay(id: str) -> str:
        """Pay an invoice."""
        payments.append(id)
        return f"Paid {id}"

    return pay


@pytest.fixture
def add_items(memory):
    def add_items(*ids, task=None):
        task = task or memory.task("t")
        task.add_many([{"id": id} for id in ids], id_field="id")
        return task

    return add_items


@pytest.fixture
def build_middleware_agent(memory, pay):
    def build_agent(
        model, checkpointer=None, tools=None, before=(), after=(), worker=False, **options
    ):
        task_middleware = TaskMemoryMiddleware(memory, worker=worker)
        return create_agent(
            model,
            tools or [pay],
            middleware=[*before, task_middleware, *after],
            checkpointer=checkpointer,
            **options,
        )

    return build_agent


@pytest.fixture
def build_custom_graph(memory, pay):
    def build_agent(
        model, checkpointer=None, tools=None, worker=False, system_prompt=None, retry_policy=None
    ):
        task_memory, tools = TaskMemory(memory, worker=worker), tools or [pay]
        node = task_memory.node(model.bind_tools([*tools, *task_memory.tools]), system_prompt)
        graph = StateGraph(TaskState)
        graph.add_node("model", node, retry_policy=retry_policy)
        graph.add_node("tools", task_memory.tool_node(tools), retry_policy=retry_policy)
        graph.add_edge(START, "model").add_edge("tools", "model")
        graph.add_conditional_edges("model", task_memory.condition())
        return graph.compile(checkpointer=checkpointer)

    return build_agent


@pytest.fixture(params=["middleware", "custom_graph"])
def build_agent(request, build_middleware_agent, build_custom_graph):
    return build_custom_graph if request.param == "custom_graph" else build_middleware_agent


@pytest.fixture
def build_payment_replies(build_reply):
    """Return a function that builds the replies of a model that pays the given IDs and stops."""

    def build_payment_replies(*ids):
        replies = [
            build_reply(update={"finish": list(ids[:index][-1:]), "start": [id]}, pay={"id": id})
            for index, id in enumerate(ids)
        ]
        return [*replies, build_reply(update={"finish": [ids[-1]]}), "All paid."]

    return build_payment_replies
