"""Recovery from interrupts, retries, exceptions and kills, with no lost or repeated call."""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelRetryMiddleware,
    ToolRetryMiddleware,
)
from langchain_core.tools import tool
from langgraph.types import Command, RetryPolicy, interrupt

REQUEST = {"messages": [("user", "Pay the invoices.")]}
THREAD_CONFIG = {"configurable": {"thread_id": "t"}}
RETRY_POLICY = RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError)
sqlite_only = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.fixture
def failing_pay_tool(payments):
    @tool
    def pay(id: str) -> str:
        """Pay an invoice, then raise ConnectionError."""
        payments.append(id)
        raise ConnectionError

    return pay


@pytest.fixture
def interrupting_pay_tool(payments):
    @tool
    def pay(id: str) -> str:
        """Pay an invoice that two people approve."""
        if interrupt("First?") and interrupt("Second?"):
            payments.append(id)
        return f"Paid {id}"

    return pay


def test_a_tool_that_interrupts_runs_on_resume(
    build_agent,
    checkpointer,
    create_model,
    build_payment_replies,
    add_items,
    payments,
    interrupting_pay_tool,
):
    task, model = add_items("a"), create_model(build_payment_replies("a"))
    for graph_input in (REQUEST, Command(resume=True), Command(resume=True)):
        assert not payments
        build_agent(model, checkpointer, [interrupting_pay_tool]).invoke(graph_input, THREAD_CONFIG)
    assert payments == ["a"]
    assert task.state.complete


def test_async_runs_stream_resume_and_replay(
    build_agent,
    open_async_checkpointer,
    create_model,
    build_reply,
    build_payment_replies,
    add_items,
    payments,
    interrupting_pay_tool,
):
    task = add_items("a")
    model = create_model(
        [
            "Done.",
            build_reply(update={"start": ["z"]}, pay={"id": "z"}),
            *build_payment_replies("a"),
            "Ok.",
        ]
    )

    async def run_agent():
        async with open_async_checkpointer() as checkpointer:
            agent = build_agent(model, checkpointer, [interrupting_pay_tool])
            await agent.ainvoke(REQUEST, THREAD_CONFIG)
            paused_snapshot = await agent.aget_state(THREAD_CONFIG)
            await agent.ainvoke(Command(resume=True), THREAD_CONFIG)
            stream = agent.astream(Command(resume=True), THREAD_CONFIG, stream_mode="messages")
            assert "".join([m.text async for m, _ in stream]).endswith("All paid.")
            await agent.ainvoke(None, paused_snapshot.config)

    asyncio.run(run_agent())
    assert "was not run again" in model.prompts[-1][-2].text
    assert payments == ["a"]
    assert task.state.complete


@sqlite_only
@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("position", ["before", "after"])
def test_human_review_receives_only_released_calls(
    build_middleware_agent,
    checkpointer,
    create_model,
    build_reply,
    build_payment_replies,
    add_items,
    payments,
    mode,
    position,
):
    task = add_items("a")
    model = create_model(
        [build_reply(update={"start": ["z"]}, pay={"id": "z"}), *build_payment_replies("a")]
    )
    review_middleware = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    agent = build_middleware_agent(model, checkpointer, **{position: [review_middleware]})
    (approval_request,) = agent.invoke(REQUEST, THREAD_CONFIG)["__interrupt__"]
    assert approval_request.value.get("action_requests", [approval_request.value])[0]["args"] == {
        "id": "a"
    }

    approval = {"type": "approve"}
    agent.invoke(
        Command(resume={"decisions": [approval]} if mode == "batched" else approval), THREAD_CONFIG
    )
    assert payments == ["a"]
    assert task.state.complete


@sqlite_only
def test_parallel_calls_each_run_once_when_one_interrupts(
    build_agent, checkpointer, create_model, build_reply, add_items, payments
):
    @tool
    def pay(id: str) -> str:
        """Pay an invoice."""
        payments.append(interrupt("Sure?") if id == "c" else id)
        return "Paid."

    add_items(*"abc")
    parallel_reply = build_reply(update={"start": list("abc")}, pay=[{"id": id} for id in "abc"])
    agent = build_agent(
        create_model([parallel_reply, build_reply(update={"finish": list("abc")}), "Done."]),
        checkpointer,
        [pay],
    )
    agent.invoke(REQUEST, THREAD_CONFIG)
    result = agent.invoke(Command(resume="c"), THREAD_CONFIG)
    assert sorted(payments) == list("abc")
    assert [message.text for message in result["messages"]].count("Paid.") == 3


def test_a_failed_run_resumes_with_its_item_in_doubt(
    build_agent,
    checkpointer,
    create_model,
    build_payment_replies,
    add_items,
    payments,
    failing_pay_tool,
):
    add_items("a")
    model = create_model(build_payment_replies("a"))
    agent = build_agent(model, checkpointer, [failing_pay_tool])
    with pytest.raises(ConnectionError):
        agent.invoke(REQUEST, THREAD_CONFIG)
    agent.invoke(None, THREAD_CONFIG)
    assert payments == ["a"]
    assert "may have taken effect" in model.prompts[1][-2].text
    assert "1 of them in doubt" in model.views[1]


@sqlite_only
def test_a_retried_tool_node_does_not_pay_again(
    build_custom_graph, create_model, build_payment_replies, add_items, payments, failing_pay_tool
):
    add_items("a")
    build_custom_graph(
        create_model(build_payment_replies("a")),
        None,
        [failing_pay_tool],
        retry_policy=RETRY_POLICY,
    ).invoke(REQUEST, THREAD_CONFIG)
    assert payments == ["a"]


@sqlite_only
def test_a_call_is_retried_while_no_item_is_started(
    build_custom_graph, create_model, build_reply, payments, failing_pay_tool
):
    agent = build_custom_graph(
        create_model([build_reply(pay={"id": "a"})]),
        None,
        [failing_pay_tool],
        retry_policy=RETRY_POLICY,
    )
    with pytest.raises(ConnectionError):
        agent.invoke(REQUEST, THREAD_CONFIG)
    assert payments == ["a"] * 3


@sqlite_only
@pytest.mark.parametrize(("position", "attempt_count"), [("before", 1), ("after", 3)])
def test_tool_retry_repeats_a_call_only_when_listed_after_the_middleware(
    build_middleware_agent,
    create_model,
    build_payment_replies,
    add_items,
    payments,
    failing_pay_tool,
    position,
    attempt_count,
):
    add_items("a")
    retry_middleware = ToolRetryMiddleware(initial_delay=0)
    build_middleware_agent(
        create_model(build_payment_replies("a")),
        None,
        [failing_pay_tool],
        **{position: [retry_middleware]},
    ).invoke(REQUEST, THREAD_CONFIG)
    assert len(payments) == attempt_count


@sqlite_only
@pytest.mark.parametrize("retry_mechanism", ["node", "middleware"])
def test_a_retried_model_step_applies_its_new_reply(
    build_custom_graph,
    build_middleware_agent,
    create_model,
    build_payment_replies,
    add_items,
    payments,
    retry_mechanism,
):
    task = add_items("a", "b")
    update_only_reply = '<task_memory>{"finish": ["a"]}</task_memory>'
    model = create_model([update_only_reply, ConnectionError(), *build_payment_replies("b")])
    if retry_mechanism == "node":
        agent = build_custom_graph(model, retry_policy=RETRY_POLICY)
    else:
        agent = build_middleware_agent(model, before=[ModelRetryMiddleware(initial_delay=0)])
    agent.invoke(REQUEST, THREAD_CONFIG)
    assert "1 finished" in model.views[2]
    assert payments == ["b"]
    assert task.state.complete


@sqlite_only
@pytest.mark.parametrize("checks_first", [False, True])
def test_reopen_on_a_stale_history_requires_a_tool_call_first(
    build_agent, checkpointer, create_model, build_reply, add_items, pay, checks_first
):
    def list_payments() -> str:
        """List the payments."""
        return "None yet."

    task, check_reply = add_items("a"), build_reply(list_payments={})
    reopen = build_reply(update={"reopen": [{"id": "a", "reason": "not on the statement"}]})
    pause = build_reply(update={"ask": "Go on?"})
    model = create_model(
        [check_reply, build_reply(update={"start": ["a"]}, pay={"id": "a"}), pause]
    )
    agent = build_agent(model, checkpointer, [pay, list_payments])
    agent.invoke(REQUEST, THREAD_CONFIG)
    stale_snapshot = next(
        s for s in agent.get_state_history(THREAD_CONFIG) if len(s.values["messages"]) == 3
    )

    model.script = [
        check_reply if checks_first else build_reply(update={"find": "a"}),
        reopen,
        pause,
    ]
    agent.invoke(None, stale_snapshot.config)  # As after a kill that lost the later checkpoints.
    assert ("out of date" in model.prompts[-1][-2].text) != checks_first
    assert [item.id for item in task.in_doubt()] == ([] if checks_first else ["a"])


@sqlite_only
@pytest.mark.parametrize("has_later_call", [False, True])
def test_a_later_tool_call_without_an_update_makes_the_history_stale(
    build_agent, checkpointer, create_model, build_reply, memory, has_later_call
):
    start = build_reply(
        update={"add": [{"id": "a", "values": {}}], "start": ["a"]}, pay={"id": "a"}
    )
    pause = build_reply(update={"ask": "Continue?"})
    model = create_model([start, pause])
    agent = build_agent(model, checkpointer)
    agent.invoke(REQUEST, THREAD_CONFIG)
    snapshot = agent.get_state(THREAD_CONFIG)
    if has_later_call:  # Its checkpoints are lost, since the next request starts from `snapshot`.
        model.script = [build_reply(pay={"id": "a"}), ConnectionError()]
        with pytest.raises(ConnectionError):
            agent.invoke(REQUEST, THREAD_CONFIG)
    assert memory.task("t").state.version == snapshot.values["task_memory"]["version"]

    model.script = [build_reply(update={"reopen": [{"id": "a", "reason": "unpaid"}]}), pause]
    agent.invoke(REQUEST, snapshot.config)
    assert ("out of date" in model.prompts[-1][-2].text) == has_later_call


def test_200_invoices_survive_20_kills_and_summarisation(db, memory, tmp_path):
    script = Path(__file__).with_name("crash_recovery_program.py")
    process = subprocess.run(
        [sys.executable, script, db], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    events = Counter((tmp_path / "events").read_text().splitlines())
    payment_counts = Counter((tmp_path / "bank").read_text().splitlines())

    assert json.loads(process.stdout) == [-9] * 20 + [0]
    assert payment_counts == {f"inv-{n} {n}.50": 1 for n in range(200)}
    assert memory.task("t").state.counts.finished == 200
    assert memory.task("t").state.complete
    assert events["summary"] > 20
    assert events["found paid"] > 0
    assert events["found unpaid"] > 0
