"""Bound tools in both kinds of graph, and one conversation for each item."""

import asyncio
import json
from collections import Counter

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from atmem_adapters.langgraph import LangGraphHandler, next_task
from atmem_sdk import Item, PermanentItemError, RetryableItemError, RetryPolicy, skip_item

REQUEST, THREAD_CONFIG = {"messages": [("user", "Pay.")]}, {"configurable": {"thread_id": "t"}}


@pytest.fixture
def task(memory):
    task = next_task(memory, "t", retry_policy=RetryPolicy(backoff_seconds=0.05))
    task.add_many([{"id": id, "amount": "12.50"} for id in "abc"], id_field="id")
    return task


@pytest.fixture
def pay_invoice(payments):
    def pay(id: str, amount: str) -> str:
        """Pay an invoice."""
        payments.append((id, amount))
        return f"Paid {id}"

    return pay


def build_arguments(ids, amount="12.50"):
    return [{"id": id, "amount": amount} for id in ids]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("passes_bound_function", [True, False])
def test_invalid_and_duplicate_calls_pay_each_item_once(
    task,
    build_agent,
    create_model,
    build_reply,
    pay_invoice,
    payments,
    passes_bound_function,
    is_async,
):
    bound_pay = task.bind_tool(pay_invoice, id_argument="id")
    model = create_model(
        [
            build_reply(update={"finish": ["a", "b", "c"]}),
            build_reply(pay=build_arguments("aaz") + build_arguments("b", "999")),
            "All paid.",
            build_reply(update={"add": [{"id": "z", "values": {}}]}, pay=build_arguments("z")),
            build_reply(pay=build_arguments("abcc")),
            "All paid.",
        ]
    )
    agent = build_agent(model, tools=[tool(bound_pay if passes_bound_function else pay_invoice)])
    result = (
        asyncio.run(agent.ainvoke(REQUEST, THREAD_CONFIG))
        if is_async
        else agent.invoke(REQUEST, THREAD_CONFIG)
    )
    assert sorted(payments) == [(id, "12.50") for id in "abc"]
    assert (result["task_memory"]["ending"], task.state.items["c"].result) == ("done", "Paid c")


def test_bound_tools_get_short_instructions_and_a_reduced_schema(
    task, build_middleware_agent, create_model, build_reply, pay_invoice
):
    bound_pay = task.bind_tool(pay_invoice, id_argument="id")
    model = create_model(
        [build_reply(pay=build_arguments("ab")), build_reply(pay=build_arguments("c")), "Paid."]
    )
    build_middleware_agent(model, tools=[bound_pay]).invoke(REQUEST, THREAD_CONFIG)
    instructions, schema = model.prompts[0][0].text, model.bound_tools[-1]["function"]
    assert "Call pay once for each item" in instructions and len(instructions) < 400
    assert list(schema["parameters"]["properties"]) == ["skip", "ask", "give_up"]
    assert model.views[1] == (
        "<task_state>\nItems: 1 remaining, 2 finished, 0 skipped.\nRemaining:\n"
        '- "c" {"id":"c","amount":"12.50"}\n</task_state>'
    )


def test_a_model_can_add_items_to_an_empty_task(
    memory, build_middleware_agent, create_model, build_reply, pay_invoice, payments
):
    task = next_task(memory, "t")
    bound_pay = task.bind_tool(pay_invoice, id_argument="id")
    add = {"add": [{"id": "a", "values": {"amount": "12.50"}}]}
    model = create_model(
        [
            build_reply(pay=build_arguments("a")),
            build_reply(update=add, pay=build_arguments("aa")),
            "Paid.",
        ]
    )
    build_middleware_agent(model, tools=[bound_pay]).invoke(REQUEST, THREAD_CONFIG)
    assert (payments, task.state.outcome) == ([("a", "12.50")], "all_finished")


@pytest.mark.parametrize("passes_bound_function", [True, False])
def test_a_resumed_call_is_verified_and_not_repeated(
    task, build_agent, checkpointer, create_model, build_reply, payments, passes_bound_function
):
    def pay(id: str) -> str:
        """Pay an invoice."""
        payments.append(id)
        if id == "a":
            raise ConnectionError
        return "Paid"

    bound_pay = task.bind_tool(pay, id_argument="id", verify=lambda item: item.id in payments)
    model = create_model(
        [build_reply(pay={"id": "a"}), build_reply(pay=[{"id": "b"}, {"id": "c"}]), "Paid."]
    )
    agent = build_agent(
        model, checkpointer, tools=[tool(bound_pay if passes_bound_function else pay)]
    )
    with pytest.raises(ConnectionError):
        agent.invoke(REQUEST, THREAD_CONFIG)
    assert [item.id for item in task.in_doubt()] == ["a"]
    assert agent.invoke(None, THREAD_CONFIG)["task_memory"]["ending"] == "done"
    assert sorted(payments) == ["a", "b", "c"]


def test_a_run_with_a_failed_item_does_not_end_as_done(
    task, build_middleware_agent, create_model, build_reply
):
    counts = Counter()

    def pay(item: Item) -> str:
        """Pay an invoice."""
        counts[item.id] += 1
        if item.id == "a":
            raise PermanentItemError("The account is closed")
        if item.id == "b" and counts["b"] == 1:
            raise RetryableItemError("The bank is busy")
        return "Paid"

    first_calls = build_reply(pay=[{"id": id} for id in "abc"])
    model = create_model([first_calls, "All paid.", first_calls, "All paid."])
    agent = build_middleware_agent(model, tools=[task.bind_tool(pay, id_argument="id")])
    reference = agent.invoke(REQUEST, THREAD_CONFIG)["task_memory"]
    assert (reference["ending"], reference["failed"], counts) == (
        "failed",
        1,
        {"a": 1, "b": 2, "c": 1},
    )
    assert "The account is closed" in reference["reason"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_each_batch_gets_a_new_conversation(
    task, create_model, build_reply, pay_invoice, payments, batch_size, is_async
):
    def choose_reply(messages):
        assert len(messages) == 1
        rows = [json.loads(line) for line in messages[0].text.split("\n") if line.startswith("{")]
        skips = [{"item_id": "c", "reason": "Disputed"} for row in rows if row["id"] == "c"]
        return build_reply(pay=[row for row in rows if row["id"] != "c"], skip_item=skips)

    async def is_paid(item):
        return False

    model, tools = (
        create_model(choose_reply),
        [task.bind_tool(pay_invoice, id_argument="id"), skip_item],
    )
    agent = create_agent(model, tools, checkpointer=InMemorySaver())
    handler = LangGraphHandler(agent, batch_size=batch_size)
    report = task.run_items(handler, max_concurrency=2, verify=is_paid if is_async else None)
    assert (report.finished_count, report.skipped_count, report.all_finished) == (2, 1, False)
    assert (sorted(id for id, _ in payments), len(model.prompts)) == (["a", "b"], 4 - batch_size)


@pytest.mark.parametrize("behavior", ["claims_success", "loops"])
def test_an_agent_that_never_pays_finishes_nothing(
    task, create_model, build_reply, pay_invoice, payments, behavior
):
    reply = "Paid." if behavior == "claims_success" else build_reply(pay=build_arguments("z"))
    agent = create_agent(
        create_model(lambda _: reply), [task.bind_tool(pay_invoice, id_argument="id")]
    )
    report = task.run_items(LangGraphHandler(agent, config={"recursion_limit": 4}))
    assert (report.failed_count, payments) == (3, [])
    assert ("Paid." if behavior == "claims_success" else "recursion_limit") in task.state.items[
        "a"
    ].error
