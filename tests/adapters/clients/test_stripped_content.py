"""Requests restore the model's earlier updates, which the agent's history lacks."""

import json

import openai
import pytest

MEMORY_TOOL = "update_task_memory"
PAY_A, PAY_B = ("pay", {"id": "a"}), ("pay", {"id": "b"})
SCHEMA = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}


@pytest.fixture(params=["chat", "responses", "messages"])
def api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "thinking"])
def reply_with(request, model):
    return lambda *args, **kwargs: model.ScriptedReply(*args, think=request.param, **kwargs)


def get_history(body):
    return body.get("messages") or body["input"]


def list_note_numbers(model):
    """Return the numbers of the notes in the last request's history, excluding its views."""
    text = json.dumps([m for m in get_history(model.bodies[-1]) if m.get("role") != "system"])
    outside = "".join(part.rpartition("</task_state>")[2] for part in text.split("<task_state>"))
    return [int(part[0]) for part in outside.split("note ")[1:]]


def build_note(number):
    return {"constraints": [f"note {number}"]}


def build_block(number):
    return f"<task_memory>{json.dumps(build_note(number))}</task_memory>"


def test_memory_calls_are_restored_with_or_without_an_action(
    model, factory, reply_with, api, stream
):
    agent = factory.create_agent(api, "proxy" if stream else "wrapper", stream=stream)
    model.queue_replies(
        reply_with(calls=[(MEMORY_TOOL, build_note(1))]),
        reply_with(calls=[(MEMORY_TOOL, build_note(2)), PAY_A]),
    )
    model.queue_replies(
        reply_with("Now b.", [PAY_B, (MEMORY_TOOL, build_note(3))]),
        reply_with(build_block(4), [PAY_B]),
        reply_with(calls=[PAY_A]),
    )
    for _ in range(4):
        agent.run_step()
    assert list_note_numbers(model) == [1, 2, 3, 4]
    assert "note" not in repr([m for m in agent.history if "atmem.1." not in repr(m)])


def test_update_blocks_are_restored(model, factory, reply_with, api):
    agent = factory.create_agent(api, tools=None)
    model.queue_replies(
        reply_with(build_block(1)),
        reply_with(f"{build_block(2)}\nclick 1"),
        reply_with("click 2"),
        reply_with("click 3"),
    )
    for _ in range(3):
        agent.run_step()
    assert list_note_numbers(model) == [1, 2]


def test_the_update_property_is_restored(model, factory, reply_with, api):
    agent = factory.create_agent(api, tools=None, schema=SCHEMA)
    model.queue_replies(
        reply_with(json.dumps({"task_memory": json.dumps(build_note(1))})),
        reply_with('{"task_memory":null}'),
    )
    agent.run_step(), agent.run_step()
    assert list_note_numbers(model) == [1]


def test_the_update_property_of_a_forced_tool_is_restored(model, factory, reply_with, api):
    agent = factory.create_agent(
        api, tool_choice={"type": "any"} if api == "messages" else "required"
    )
    model.queue_replies(
        reply_with(calls=[("pay", {"task_memory": json.dumps(build_note(1)), "id": "a"})])
    )
    model.queue_replies(reply_with(calls=[PAY_B]))
    agent.run_step(), agent.run_step()
    assert list_note_numbers(model) == [1]


def test_each_request_keeps_the_cacheable_prefix(model, factory, api):
    agent = factory.create_agent(api)
    for number in range(4):
        model.queue_replies(
            model.ScriptedReply(calls=[(MEMORY_TOOL, build_note(number)), PAY_A], think=False)
        )
        agent.run_step()
    for earlier, later in zip(model.bodies, model.bodies[1:], strict=False):
        *prefix, _ = get_history(earlier)
        assert get_history(later)[: len(prefix)] == prefix


def test_updates_of_dropped_turns_are_not_restored(model, factory, api):
    agent = factory.create_agent(api)
    for number in range(3):
        model.queue_replies(
            model.ScriptedReply(calls=[(MEMORY_TOOL, build_note(number)), PAY_A], think=False)
        )
        agent.run_step()
    del agent.history[1:3]
    model.queue_replies(model.ScriptedReply(calls=[PAY_B]))
    agent.run_step()
    assert list_note_numbers(model) == [1, 2]


def test_updates_of_identical_replies_are_not_restored(model, factory, api):
    agent = factory.create_agent(api, tools=None)
    for text in (
        f"{build_block(1)}next",
        f"{build_block(2)}back",
        f"{build_block(3)}next",
        "click",
    ):
        model.queue_replies(model.ScriptedReply(text, think=False))
        agent.run_step()
    assert list_note_numbers(model) == [2]


def test_a_block_is_not_mistaken_for_empty_arguments(model, factory):
    client, request = factory.create_client("chat"), factory.create_agent("chat").options
    messages = [{"role": "user", "content": "Go."}]
    model.queue_replies(model.ScriptedReply(build_block(1), [("pay", "")]))
    message = client.chat.completions.create(**request, messages=messages).choices[0].message
    messages += [
        message,
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"},
    ]
    with pytest.raises(openai.BadRequestError):  # The fake requires JSON arguments.
        client.chat.completions.create(**request, messages=messages)
    assert list_note_numbers(model) == [1]


def test_arguments_may_be_sent_back_as_an_object(model, factory):
    agent = factory.create_agent("chat")
    model.queue_replies(
        model.ScriptedReply(calls=[(MEMORY_TOOL, build_note(1)), PAY_A]),
        model.ScriptedReply(calls=[PAY_B]),
    )
    agent.run_step()
    agent.history[1]["tool_calls"][0]["function"]["arguments"] = {"id": "a"}
    assert (agent.run_step().calls, list_note_numbers(model)) == ([PAY_B], [1])


def test_results_keep_the_order_of_their_calls(model, factory):
    agent = factory.create_agent("chat")  # Some chat templates show no IDs.
    model.queue_replies(
        model.ScriptedReply(calls=[PAY_A, (MEMORY_TOOL, build_note(1)), PAY_B]),
        model.ScriptedReply(calls=[PAY_A]),
    )
    agent.run_step(), agent.run_step()
    *_, message, first, second, third = get_history(model.bodies[-1])
    assert [call["function"]["name"] for call in message["tool_calls"]] == [
        "pay",
        MEMORY_TOOL,
        "pay",
    ]
    assert (first["content"], second["content"], third["content"][:2]) == ("ok", "Saved.", "ok")


@pytest.mark.parametrize("thinking_pattern", ["--", "-t", "t-", "t-t", "-t-"])
def test_a_history_stays_valid_in_a_new_session(model, factory, api, thinking_pattern):
    agent = factory.create_agent(api)
    for _ in range(2):
        for think in thinking_pattern:
            model.queue_replies(
                model.ScriptedReply(calls=[(MEMORY_TOOL, build_note(1))], think=think != "t")
            )
            model.queue_replies(
                model.ScriptedReply(calls=[(MEMORY_TOOL, build_note(2)), PAY_A], think=think == "t")
            )
            assert agent.run_step().calls == [PAY_A]
        agent.client = factory.create_client(api)
