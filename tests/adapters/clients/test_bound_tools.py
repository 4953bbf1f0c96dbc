"""Bindings through the wrapper and the proxy, where the agent runs its own tools."""

import json

import pytest

from atmem_sdk import Memory, RetryPolicy, Update
from atmem_sdk.runtime import external_calls
from atmem_sdk.state import ToolBinding

MEMORY_TOOL = "update_task_memory"
PAY_A, PAY_B = ("pay", {"id": "a"}), ("pay", {"id": "b"})


def bind_by_name(task, **options):
    task.update(Update(bind=[ToolBinding("pay", "id", **options)]))


def get_statuses(task):
    return [item.status for item in task.state.items.values()]


def get_last_request(model):
    return json.dumps(model.bodies[-1])


def test_only_calls_for_open_items_reach_the_agent(model, factory, task, api, route, stream):
    bind_by_name(task)
    reply_with, agent = model.ScriptedReply, factory.create_agent(api, route, stream=stream)
    model.queue_replies(
        reply_with(calls=[("pay", {"id": "z"})]),
        reply_with(calls=[PAY_A, PAY_A]),
        reply_with(calls=[("pay", {"id": "a", "n": "b"})]),
        reply_with(calls=[(MEMORY_TOOL, {"finish": ["a", "b"]})]),
        reply_with(calls=[PAY_A]),
    )
    assert agent.run_step().calls == [PAY_A]
    feedback = ("No item has the ID", "two calls", "Call again with the item's", "You cannot write")
    assert all(text in get_last_request(model) for text in feedback)
    assert get_statuses(task) == ["remaining"] * 2

    model.queue_replies(
        reply_with("All paid."), reply_with(calls=[PAY_A, PAY_B]), reply_with(calls=[PAY_B])
    )
    assert agent.run_step().calls == [PAY_B]
    assert "already finished" in get_last_request(model)

    model.queue_replies(reply_with("Both are paid."))
    assert agent.run_step().text == "Both are paid."
    assert [item.result for item in task.state.items.values()] == ["ok", "ok"]
    assert task.state.outcome == "all_finished"


def test_a_bound_function_takes_over_the_released_attempt(model, factory, task, api):
    paid = []

    def pay(id: str) -> str:
        paid.append(id)
        return f"No error for {id}"

    bound_pay, agent = task.bind_tool(pay, id_argument="id"), factory.create_agent(api)
    model.queue_replies(model.ScriptedReply(calls=[PAY_A, PAY_B]), model.ScriptedReply("Paid."))
    for _, arguments in agent.run_step().calls * 2:
        agent.tool_result = bound_pay(**arguments)
    agent.run_step()
    assert (paid, task.state.outcome) == (["a", "b"], "all_finished")
    assert task.state.items["a"].result == "No error for a"


@pytest.mark.parametrize("behind_proxy", [False, True])
def test_another_process_takes_over_a_released_call_only_if_told_to(
    model, factory, task, tmp_path_factory, behind_proxy
):
    def pay(id: str) -> str:
        return "Paid"

    [database] = tmp_path_factory.getbasetemp().glob("clients[0-9]*/tasks.db")
    with Memory(database) as other_memory:
        bind = other_memory.task(task.name, create=False).bind_tool
        bound_pay = bind(pay, id_argument="id", behind_proxy=behind_proxy)
        model.queue_replies(model.ScriptedReply(calls=[PAY_A]))
        factory.create_agent("chat", "proxy").run_step()
        assert getattr(bound_pay(id="a"), "code", "ran") == ("ran" if behind_proxy else "item_held")


@pytest.mark.parametrize(
    ("result", "options", "expected"),
    [
        ('{"paid": true, "error": null}', {}, "finished"),
        ("Error: the bank timed out", {}, "in_doubt"),
        ('{"ok": false}', {}, "in_doubt"),
        ("RetryableItemError: busy", {}, "backoff"),
        ("PermanentItemError: the account is closed", {}, "failed"),
        ("Paid Error & Sons", {"success_prefix": "Paid"}, "finished"),
        ("Queued", {"success_prefix": "Paid"}, "in_doubt"),
    ],
)
def test_only_an_unambiguous_result_ends_an_attempt(
    model, factory, task, result, options, expected
):
    bind_by_name(task, **options)
    task.update(Update(retry_policy=RetryPolicy(backoff_seconds=100)))
    agent = factory.create_agent("chat")
    model.queue_replies(model.ScriptedReply(calls=[PAY_A]), model.ScriptedReply(calls=[PAY_B]))
    agent.run_step()
    agent.tool_result = result
    agent.run_step()
    assert task.state.get_record("a").get_stage(task.run, task.now()) == expected


def test_a_result_is_recorded_after_a_restart_of_the_wrapper(model, factory, task, api):
    bind_by_name(task)
    agent = factory.create_agent(api)
    model.queue_replies(model.ScriptedReply(calls=[PAY_A, PAY_B]), model.ScriptedReply("Paid."))
    agent.run_step()
    agent.client = factory.create_client(api)
    agent.run_step()
    assert task.state.outcome == "all_finished"


@pytest.mark.parametrize("route", ["wrapper", "async"])
def test_a_call_with_no_result_is_verified_and_not_repeated(
    model, factory, task, route, monkeypatch
):
    monkeypatch.setattr(external_calls, "LEASE_SECONDS", 1e-6)

    async def pay(id: str) -> str:
        raise AssertionError("The agent calls its own function.")

    async def is_paid(item):
        return item.id == "a"

    task.bind_tool(pay, id_argument="id", verify=is_paid)
    model.queue_replies(model.ScriptedReply(calls=[PAY_A, PAY_B]))
    factory.create_agent("chat", route).run_step()
    model.queue_replies(
        model.ScriptedReply(calls=[PAY_A, PAY_B]), model.ScriptedReply(calls=[PAY_B])
    )
    assert factory.create_agent("chat", route).run_step().calls == [PAY_B]
    assert get_statuses(task) == ["finished", "remaining"]


def test_a_model_that_repeats_a_refused_call_ends_as_incomplete(model, factory, task):
    bind_by_name(task)
    task.finish("a")
    model.queue_replies(*[model.ScriptedReply(calls=[PAY_A])] * 5)
    output = factory.create_agent("chat").run_step()
    assert (output.calls, 'Still open: item "b"' in output.text) == ([], True)


def test_a_call_beside_a_stop_is_checked_too(model, factory, task):
    bind_by_name(task)
    task.update({"finish": ["a", "b"]})
    model.queue_replies(
        model.ScriptedReply(calls=[PAY_A, ("done", {})]), model.ScriptedReply(calls=[("done", {})])
    )
    assert factory.create_agent("chat").run_step().calls == [("done", {})]


def test_a_call_that_offers_a_bound_tool_is_always_a_step(model, factory, task):
    bind_by_name(task)
    model.queue_replies(
        model.ScriptedReply(calls=[("pay", {"id": "z"})]), model.ScriptedReply(calls=[PAY_A])
    )
    assert factory.create_agent("chat", settings={"steps": "no such prompt"}).run_step().calls == [
        PAY_A
    ]


def test_a_call_waits_for_approval_and_the_run_pauses(model, factory, task, api, route):
    bind_by_name(task, requires_approval=True)
    agent = factory.create_agent(api, route)
    model.queue_replies(model.ScriptedReply(calls=[PAY_A, PAY_B]), model.ScriptedReply("Waiting."))
    output = agent.run_step()
    assert (output.calls, "wait for approval: 2" in output.text) == ([], True)
    task.approve_item("a")
    task.reject_item("b", reason="Too high")
    model.queue_replies(model.ScriptedReply(calls=[PAY_A]), model.ScriptedReply("Paid one."))
    assert agent.run_step("Go on.").calls == [PAY_A]
    agent.run_step()
    assert (get_statuses(task), task.state.outcome) == (["finished", "skipped"], "some_skipped")


def test_a_stop_waits_for_a_retry_and_reports_a_failure(model, factory, task, route):
    bind_by_name(task)
    task.update(Update(finish=["b"], retry_policy=RetryPolicy(4, 0.05, 0.05)))
    agent = factory.create_agent("chat", route)
    agent.tool_result = "RetryableItemError: busy"
    model.queue_replies(model.ScriptedReply(calls=[PAY_A]))
    agent.run_step()
    for _ in range(3):
        model.queue_replies(model.ScriptedReply("Done."), model.ScriptedReply(calls=[PAY_A]))
        assert agent.run_step().calls == [PAY_A]
    model.queue_replies(model.ScriptedReply("Done."))
    tool_message = {
        "role": "tool",
        "tool_call_id": agent.pending_calls[0].id,
        "content": agent.tool_result,
    }
    create = agent.client.chat.completions.with_raw_response.create
    headers = agent.resolve(
        create(**agent.options, messages=[*agent.history, tool_message])
    ).headers
    assert (headers["atmem-ending"], headers["atmem-outcome"]) == ("failed", "some_failed")
