"""Which parts of a stream are forwarded early, and what happens if the reply is withheld."""

import json
import threading
import time

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atmem_adapters.clients.anthropic_messages.streaming import MessagesForwarder
from atmem_adapters.clients.openai_chat import ChatForwarder
from atmem_sdk.protocol import scan

MEMORY_TOOL = "update_task_memory"
PAY_A, PAY_B = ("pay", {"id": "a"}), ("pay", {"id": "b"})
API_ERRORS = openai.APIError, anthropic.APIError
FINAL_TEXT = "Both invoices are paid, and they came to 20."


@pytest.fixture(params=["chat", "responses", "messages"])
def api(request):
    return request.param


@pytest.fixture
def agent(factory, api, route):
    return factory.create_agent(
        api, route, stream=True, **({"store": False} if api == "responses" else {})
    )


@pytest.fixture
def reply_with(model, api):
    """Build replies. The Messages API forwards text only if no thinking precedes it."""
    return lambda *args, **kwargs: model.ScriptedReply(
        *args, **{"think": api != "messages"} | kwargs
    )


@pytest.fixture
def finished_task(task):
    task.observe({"finish": ["a", "b"]})


def set_on_text(agent, text):
    """Return an event that is set when the agent receives `text`. Until then the stream pauses."""
    resume_event = threading.Event()
    agent.on_event = lambda event: resume_event.set() if text in repr(event) else None
    return resume_event


def get_streamed_text(agent):
    field_by_type = {
        "content.delta": "delta",
        "response.output_text.delta": "delta",
        "text": "text",
    }
    return "".join(
        getattr(e, field_by_type[e.type]) for e in agent.events if e.type in field_by_type
    )


def test_the_final_answer_is_forwarded_during_generation(model, task, agent, reply_with):
    model.queue_replies(reply_with(calls=[(MEMORY_TOOL, {"finish": ["a", "b"]})]))
    model.queue_replies(reply_with(FINAL_TEXT, resume_event=set_on_text(agent, "Both")))
    output = agent.run_step()
    assert (output.text, get_streamed_text(agent), output.output_tokens) == (
        FINAL_TEXT,
        FINAL_TEXT,
        20,
    )
    assert task.state.complete
    assert MEMORY_TOOL not in repr(agent.events)


def test_text_that_the_guard_rejects_is_not_forwarded(model, agent, reply_with):
    model.queue_replies(reply_with("Everything is paid."), reply_with("Paying a.", [PAY_A]))
    assert agent.run_step().text == get_streamed_text(agent) == "Paying a."


def test_text_is_forwarded_with_open_items_if_the_guard_is_off(model, factory):
    agent = factory.create_agent("chat", stream=True, settings={"guard": False})
    model.queue_replies(
        model.ScriptedReply(FINAL_TEXT, [PAY_A], resume_event=set_on_text(agent, "Both"))
    )
    assert agent.run_step().calls == [PAY_A]


def test_the_reply_of_a_text_agent_is_buffered(model, factory, finished_task, api):
    agent = factory.create_agent(api, stream=True, tools=None)
    model.queue_replies(
        model.ScriptedReply('click 1 <task_memory>{"finish": ["c"]}</task_memory>', think=False)
    )
    model.queue_replies(model.ScriptedReply("click 2", think=False))
    assert agent.run_step().text == get_streamed_text(agent) == "click 2"


def test_a_stored_response_is_buffered_since_a_refusal_changes_its_id(
    model, factory, finished_task
):
    agent = factory.create_agent("chained", stream=True)
    model.queue_replies(
        model.ScriptedReply("First.", [(MEMORY_TOOL, {"finish": ["c"]})]),
        model.ScriptedReply("Second."),
    )
    assert agent.run_step().text == "Second."


@pytest.mark.parametrize("think", [False, True])
def test_a_refused_reply_forwards_its_text_and_no_action(
    model, finished_task, agent, reply_with, think
):
    model.queue_replies(
        reply_with("Paying c.", [("pay", {"id": "c"}), (MEMORY_TOOL, {"start": ["c"]})])
    )
    model.queue_replies(reply_with("Paying b.", [PAY_B], think=think))
    output = agent.run_step()
    assert (output.text.replace("\n", ""), output.calls) == ("Paying c.Paying b.", [PAY_B])
    assert get_streamed_text(agent) == output.text
    assert "'c'" not in repr(agent.events).replace('"', "'")
    model.queue_replies(reply_with("Paid."))
    assert agent.run_step().text == "Paid."


def test_a_block_inside_text_is_applied_and_not_forwarded(
    model, task, finished_task, agent, reply_with
):
    block = '```json\n<task_memory>{"sources": ["inbox"]}</task_memory>\n```'
    model.queue_replies(reply_with(f"Is 1 < 2? See `x`.\n{block}\nOn.", [PAY_A]))
    assert agent.run_step().text == get_streamed_text(agent)
    assert get_streamed_text(agent).split() == ["Is", "1", "<", "2?", "See", "`x`.", "On."]
    assert "inbox" in task.state.sources


def test_a_question_follows_the_forwarded_text(model, finished_task, agent, reply_with):
    model.queue_replies(
        reply_with("Let me see.", [PAY_A, (MEMORY_TOOL, {"ask": "Which account?"})])
    )
    output = agent.run_step()
    assert (output.text.replace("\n", ""), output.calls) == ("Let me see.Which account?", [])
    model.queue_replies(reply_with("Paid."))
    assert agent.run_step("The second.").text == "Paid."


def test_three_refusals_end_the_stream_with_a_typed_failure(
    model, finished_task, agent, reply_with
):
    model.queue_replies(*[reply_with("Paying c.", [(MEMORY_TOOL, {"start": ["c"]}), PAY_A])] * 3)
    with pytest.raises(API_ERRORS, match="refused 3 times") as failure:
        agent.run_step()
    assert "task_memory_refused" in json.dumps(failure.value.body)


@pytest.mark.parametrize("body", [b'{"error": {"message": "Slow down."}}', b"<p>Slow down.</p>"])
def test_a_provider_error_in_a_later_round_ends_the_stream(
    model, finished_task, agent, reply_with, body
):
    model.queue_replies(
        reply_with("Noting it.", [(MEMORY_TOOL, {"sources": ["inbox"]})]),
        model.RawResponse(429, body),
    )
    with pytest.raises(API_ERRORS, match="Slow down"):
        agent.run_step()


@pytest.mark.parametrize("last", [{"think": True}, {"think": False}])
def test_thinking_is_forwarded_and_the_history_stays_valid(model, factory, route, last):
    agent = factory.create_agent("messages", route, stream=True)
    model.queue_replies(model.ScriptedReply("All paid.", resume_event=set_on_text(agent, "Hm")))
    model.queue_replies(model.ScriptedReply(calls=[(MEMORY_TOOL, {"start": ["a"]}), PAY_A], **last))
    model.queue_replies(model.ScriptedReply(calls=[PAY_B]))
    assert (agent.run_step().calls, agent.run_step().calls) == ([PAY_A], [PAY_B])
    earlier, later = (body["messages"] for body in model.bodies[-2:])
    assert later[: len(earlier)] == earlier


def test_reasoning_is_forwarded_in_every_round(model, factory, route):
    agent = factory.create_agent("chat", route, stream=True, tools=None)
    model.queue_replies(
        model.ScriptedReply('<task_memory>{"finish": ["c"]}</task_memory>a', reasoning="Is it c?")
    )
    model.queue_replies(
        model.ScriptedReply("click b", reasoning="No, b.", resume_event=set_on_text(agent, "No,"))
    )
    message = agent.run_step().reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Is it c?\n\nNo, b.", "click b")


@pytest.mark.parametrize(("guard", "ending"), [(False, "incomplete"), (True, "paused")])
def test_the_last_stream_event_has_the_ending(model, factory, guard, ending):
    model.queue_replies(model.ScriptedReply("Done.", [(MEMORY_TOOL, {"ask": "Which?"})] * guard))
    client = factory.create_client("chat", guard=guard)
    request = factory.create_agent("chat").options | {
        "messages": [{"role": "user", "content": "Go."}]
    }
    *_, last = client.chat.completions.create(**request, stream=True)
    assert last.atmem_ending == ending


def test_no_update_is_applied_after_a_disconnect(model, task, finished_task, factory, route):
    class DisconnectError(Exception):
        pass

    def disconnect(event):
        raise DisconnectError

    agent, resume_event = factory.create_agent("chat", route, stream=True), threading.Event()
    agent.on_event = disconnect
    model.queue_replies(
        model.ScriptedReply(
            FINAL_TEXT, [(MEMORY_TOOL, {"sources": ["inbox"]}), PAY_A], resume_event=resume_event
        )
    )
    with pytest.raises(DisconnectError):
        agent.run_step()
    time.sleep(0.5 * (route == "proxy"))
    resume_event.set()
    model.queue_replies(model.ScriptedReply("Done."))
    assert factory.create_agent("chat", route).run_step().text == "Done."
    assert not task.state.sources


TEXT_PARTS = ["a", " ", "\n", "<", "`", "```json", "<task", "<Task_Memory>{}</task_memory>", "```"]


@given(st.lists(st.sampled_from(TEXT_PARTS), max_size=8).map("".join), st.integers(1, 9))
def test_any_chunking_forwards_the_text_without_its_block(text, size):
    forwarder, events = ChatForwarder(), []
    forwarder.start_round(forward_text=True)
    for start in range(0, len(text), size):
        events += forwarder.handle_event(
            {"choices": [{"delta": {"content": text[start : start + size]}}]}
        )
    if forwarder.forwarded:
        events += forwarder.build_remaining_events(
            {"choices": [{"message": {"content": scan(text).text()}}]}
        )
        received = "".join(event["choices"][0]["delta"].get("content", "") for event in events)
        assert received.split() == scan(text).text().split()
    assert "task_memory" not in "".join(forwarder.forwarded.get("content", ())).lower()


def test_a_first_block_keeps_its_citations():
    forwarder, cited = (
        MessagesForwarder(),
        {"type": "text", "text": "Paid.", "citations": [{"url": "u"}]},
    )
    forwarder.start_round(forward_text=True)
    forwarder.handle_event({"type": "content_block_delta", "index": 0, "delta": {"text": "Pa"}})
    events = forwarder.build_remaining_events({"content": [cited], "usage": {}})
    assert [event["delta"] for event in events[:2]] == [
        {"type": "text_delta", "text": "id."},
        {"type": "citations_delta", "citation": {"url": "u"}},
    ]
