"""The Messages API rejects a changed history, so requests must be append-only."""

import json

import anthropic
import pytest

MEMORY_TOOL = "update_task_memory"
PAY = ("pay", {"id": "a"})


def count_views(body):
    return json.dumps(body["messages"]).count("<task_state>")


def run_two_steps(model, agent):
    model.queue_replies(
        model.ScriptedReply("One.", [(MEMORY_TOOL, {"start": ["a"]}), PAY]),
        model.ScriptedReply("Two.", [PAY]),
    )
    agent.run_step(), agent.run_step()


@pytest.mark.parametrize(
    "change",
    [
        lambda agent: agent.options.update(system="Another."),
        lambda agent: agent.options["tools"].append({"name": "more", "input_schema": {}}),
        lambda agent: agent.history[0].update(content="Pay the invoices. <task_state>"),
        lambda agent: agent.history[1]["content"].pop(1),
        lambda agent: agent.history[3]["content"].pop(0),
    ],
    ids=["system", "tools", "user", "assistant", "thinking in the middle"],
)
def test_the_fake_provider_rejects_a_changed_history(model, factory, change):
    agent = factory.create_agent("messages", "direct")
    model.queue_replies(*[model.ScriptedReply("On.", [PAY])] * 3)
    agent.run_step(), agent.run_step(), agent.run_step()
    change(agent)
    with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        agent.run_step()


def test_each_request_extends_the_previous_one(model, factory, route, stream):
    reply_with, agent = (
        model.ScriptedReply,
        factory.create_agent("messages", route, stream=stream, system="You pay."),
    )
    model.queue_replies(
        reply_with("Done."), reply_with('<task_memory>{"start": ["a"]}</task_memory>Paying.', [PAY])
    )
    model.queue_replies(
        reply_with(calls=[(MEMORY_TOOL, {"finish": ["a"]})]),
        reply_with(calls=[PAY, (MEMORY_TOOL, {"start": ["b"]})]),
    )
    model.queue_replies(reply_with(calls=[PAY]))
    assert [agent.run_step().text for _ in range(3)] == ["Paying.", "", ""]
    for earlier, later in zip(model.bodies, model.bodies[1:], strict=False):
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]
    block_types = [b["type"] for m in model.bodies[-1]["messages"][1:] for b in m["content"]]
    assert block_types.count("thinking") == 4
    assert "<task_memory>" in json.dumps(model.bodies[-1]["messages"])


def test_a_conversation_continues_in_a_new_session(model, factory):
    agent = factory.create_agent("messages")
    run_two_steps(model, agent)
    agent.client = factory.create_client("messages", "proxy")
    model.queue_replies(model.ScriptedReply(calls=[PAY]))
    agent.run_step()
    assert count_views(model.bodies[-1]) == 3


def test_turns_without_thinking_keep_no_view(model, factory):
    reply_with, agent = model.ScriptedReply, factory.create_agent("messages")
    model.queue_replies(
        reply_with(calls=[(MEMORY_TOOL, {"start": ["a"]})]), reply_with(calls=[PAY], think=False)
    )
    model.queue_replies(
        reply_with(calls=[PAY]), reply_with(calls=[PAY], think=False), reply_with(calls=[PAY])
    )
    for _ in range(4):
        agent.run_step()
    assert list(map(count_views, model.bodies)) == [1, 2, 1, 2, 2]


def test_an_agent_may_drop_its_oldest_thinking(model, factory):
    agent = factory.create_agent("messages")
    run_two_steps(model, agent)
    agent.history[1]["content"].pop(0)
    model.queue_replies(model.ScriptedReply(calls=[PAY]), model.ScriptedReply(calls=[PAY]))
    agent.run_step(), agent.run_step()
    assert list(map(count_views, model.bodies[2:])) == [1, 2]


def test_the_memory_can_be_added_to_an_existing_conversation(model, factory):
    agent = factory.create_agent("messages", "direct")
    model.queue_replies(model.ScriptedReply(calls=[PAY]))
    agent.run_step()
    agent.client = factory.create_client("messages")
    run_two_steps(model, agent)


def test_a_summary_or_a_count_of_the_history_is_valid_and_has_no_view(model, factory):
    agent = factory.create_agent("messages")
    model.queue_replies(
        model.ScriptedReply("One.", [(MEMORY_TOOL, {"finish": ["a", "b"]}), PAY]),
        model.ScriptedReply("Paid."),
    )
    agent.run_step(), agent.run_step()
    model.queue_replies(
        model.ScriptedReply("It paid."), model.RawResponse(200, b'{"input_tokens": 5}')
    )
    request = {"model": "m", "messages": [*agent.history, {"role": "user", "content": "Sum up."}]}
    assert agent.client.messages.create(**request, max_tokens=9).content[1].text == "It paid."
    assert agent.client.messages.count_tokens(**request).input_tokens == 5
    assert list(map(count_views, model.bodies[2:])) == [0, 0]


def test_a_long_view_is_sent_once_and_then_its_changes(model, factory, task):
    task.add_many([{"n": f"invoice-{n}"} for n in range(60)], id_field="n")
    for api, key in (("messages", "messages"), ("chained", "input")):
        agent = factory.create_agent(api)
        model.queue_replies(
            model.ScriptedReply(calls=[(MEMORY_TOOL, {"finish": [f"invoice-{len(api)}"]}), PAY])
        )
        model.queue_replies(model.ScriptedReply(calls=[PAY]))
        agent.run_step(), agent.run_step()
        first, second = (json.dumps(body[key][-1]) for body in model.bodies[-2:])
        assert f"invoice-{len(api)}" in second.partition("Finished:")[2]
        assert len(second) < len(first) / 4


def test_a_system_message_stays_last_and_a_cache_breakpoint_stays_off_the_view(model, factory):
    client, marker = factory.create_client("messages"), {"type": "ephemeral"}
    request = {"model": "m", "max_tokens": 9, "cache_control": marker}
    messages = [{"role": "user", "content": "Go."}, {"role": "system", "content": "Be brief."}]
    model.queue_replies(model.ScriptedReply("One."), model.ScriptedReply("Two."))
    reply = client.messages.create(**request, messages=messages)
    client.messages.create(**request, messages=[*messages, reply.to_param(), messages[0]])
    *_, agent_message, view = model.bodies[1]["messages"]
    assert (agent_message["content"][0]["cache_control"], "cache_control" in str(view)) == (
        marker,
        False,
    )
    assert "cache_control" not in model.bodies[1]


def test_a_paused_server_tool_resumes_with_no_added_message(model, factory):
    client = factory.create_client("messages")
    search_call = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": [search_call]}]
    model.queue_replies(model.ScriptedReply(calls=[PAY]))
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    client.messages.create(model="m", max_tokens=9, tools=tools, messages=messages)
    assert model.bodies[0]["messages"] == messages


@pytest.mark.parametrize(
    ("signature", "message"), [("atmem.2.e30=", "newer atmem-sdk"), ("atmem.1.e30", "was changed")]
)
def test_an_unreadable_signature_gets_a_specific_error(model, factory, signature, message):
    agent = factory.create_agent("messages")
    run_two_steps(model, agent)
    agent.history[1]["content"][0].signature = signature
    with pytest.raises(anthropic.BadRequestError, match=message):
        agent.run_step()
