"""Which requests are steps, and that other requests pass through unchanged."""

import json

import anthropic
import httpx
import openai
import pytest
from openai.types.chat import ChatCompletionChunk

from atmem_adapters.clients import wrap
from atmem_sdk import AsyncTask, AtmemError

ACTIONS = 'You operate a phone. End with `{"action_type": "status", "goal_status": "complete"}`.\n'
STYLES = {
    "android_world": (
        ACTIONS + "Answer so:\nReason: ...\nAction: {...}",
        ACTIONS + "This is the action you picked. Sum it up.",
        'Reason: All paid.\nAction: {"action_type": "status", "goal_status": "complete"}',
        '"infeasible"',
    ),
    "ui-tars": (
        "You are a GUI agent.\nAction: ...\nclick(point='')\nfinished(content='xxx')",
        "You are a GUI agent.\nAction: ...\nclick(point='')",
        "Thought: All paid.\nAction: finished(content='')",
        "call_user()",
    ),
    "mai-ui": (
        'Use <thinking> and <tool_call>. {"action": "terminate"}',
        "Use <grounding_think> and <answer>.",
        '<thinking>.</thinking><tool_call>{"arguments": {"action": "terminate"}}</tool_call>',
        '"status": "fail"',
    ),
    "agent-s": (
        "(Grounded Action)\nReturn with `agent.done()` when the task is complete.",
        "You reflect on a trajectory.",
        "(Grounded Action)\n```python\nagent.done()\n```",
        "agent.fail()",
    ),
}


@pytest.fixture
def chat(model, factory):
    """Return a function that sends a prompt through one wrapped client, for a raw response."""
    clients = {}

    def send_prompt(prompt, *replies, settings=None, **kwargs):
        client = clients[0] = clients.get(0) or factory.create_client("chat", **settings or {})
        model.queue_replies(*map(model.ScriptedReply, replies))
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return client.chat.completions.with_raw_response.create(
            model="m", messages=messages, **kwargs
        )

    return send_prompt


def get_text(response):
    return response.parse().choices[0].message.content


def is_step(response):
    return "atmem-step" in response.headers


@pytest.mark.parametrize(
    ("action_prompt", "other_prompt", "stop", "failure_text"), STYLES.values(), ids=STYLES
)
def test_a_known_agent_is_guarded_and_its_other_requests_pass_through(
    model, chat, action_prompt, other_prompt, stop, failure_text
):
    response = chat(action_prompt, stop, stop, stop)
    assert (failure_text in get_text(response), response.headers["atmem-ending"]) == (
        True,
        "incomplete",
    )
    assert get_text(chat(other_prompt, stop, max_tokens=9)) == stop
    request = {
        "model": "m",
        "messages": [{"role": "user", "content": other_prompt}],
        "max_tokens": 9,
    }
    assert model.bodies[-1] == request


def test_a_passthrough_request_and_its_reply_are_unchanged(model, factory, api, route, stream):
    agents = [
        factory.create_agent(api, each, stream=stream, tools=None) for each in ("direct", route)
    ]
    model.queue_replies(model.ScriptedReply(calls=[("pay", {"id": "a"})]))
    tool_agent = factory.create_agent(api)
    tool_agent.client, tool_agent.resolve = agents[1].client, agents[1].resolve
    tool_agent.run_step()
    for agent in agents:
        model.queue_replies(model.ScriptedReply("<task_memory>{}</task_memory> A verdict."))
        assert agent.run_step("Judge this.").text == "<task_memory>{}</task_memory> A verdict."
    assert model.requests[1][2] == model.requests[2][2]


def test_steps_of_an_unknown_agent_resemble_its_first_request(chat):
    def build_messages(system, screen):
        return [{"role": "system", "content": system}, {"role": "user", "content": screen}]

    assert is_step(chat(build_messages("You work a web page. It is 10:01.", "inbox"), "click"))
    assert not is_step(
        chat(build_messages("Summarise the last step in a line.", "inbox"), "Clicked.")
    )
    assert is_step(chat(build_messages("You work a web page. It is 10:02.", "form"), "type"))


def test_steps_done_and_the_header_override_detection(chat, task):
    settings = {"steps": "^Act", "done": "^STOP"}
    assert not is_step(chat("Plan.", "STOP", settings=settings))
    assert not is_step(chat([{"role": "system", "content": "Judge."}], "STOP"))
    action_messages = [{"role": "system", "content": "Act."}, {"role": "user", "content": "Go."}]
    assert get_text(chat(action_messages, "STOP", "click")) == "click"
    assert not is_step(chat(action_messages, "STOP", extra_headers={"atmem-step": "no"}))
    assert get_text(chat("Plan.", "STOP", "click", extra_headers={"atmem-step": "yes"})) == "click"


def test_steps_is_matched_from_the_start_of_a_prompt_with_no_system_message(chat):
    assert is_step(chat("Act.", "click", settings={"steps": "^Act"}))


def test_typed_text_is_not_mistaken_for_a_stop(chat):
    typed = json.dumps({"action": "type", "text": '{"action": "done", "done": true}'})
    assert get_text(chat("Go.", typed)) == typed


@pytest.mark.parametrize(("limit", "expected"), [(1000, 2024), (4000, 4096), (8192, 8192)])
def test_a_low_output_limit_is_raised(model, chat, limit, expected):
    chat("Go.", "click", max_tokens=limit)
    assert model.bodies[0]["max_tokens"] == expected


def test_extra_output_tokens_sets_the_increase(model, chat):
    chat("Go.", "click", max_tokens=100, settings={"extra_output_tokens": 7})
    assert model.bodies[0]["max_tokens"] == 107


def test_the_view_precedes_the_screen_and_the_history_is_unchanged(model, chat):
    screen = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    history = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "click"}]
    chat([*history, {"role": "user", "content": [screen]}], "click")
    system, *earlier, last = model.bodies[0]["messages"]
    assert ("# Task memory" in system["content"], earlier) == (True, history)
    assert (last["content"][0]["text"][:12], last["content"][1]) == ("<task_state>", screen)


def test_a_streamed_reply_that_needs_no_change_keeps_its_chunks(chat):
    chunks = list(chat("Go.", "click the button", stream=True).parse())
    assert [c.choices[0].delta.content for c in chunks[1:-1]] == ["click", " the ", "butto", "n"]


def test_a_reencoded_stream_is_valid(chat):
    raw = chat("Go.", "<task_memory>{}</task_memory>click", stream=True).http_response.read()
    *frames, done = raw.decode().split("\n\n")[:-1]
    chunks = [ChatCompletionChunk.model_validate_json(frame[6:]) for frame in frames]
    assert (chunks[0].choices[0].delta.content, done) == ("click", "data: [DONE]")


def test_unsupported_parameters_are_rejected_before_sending(model, chat, factory):
    with pytest.raises(openai.BadRequestError, match="'n' is set"):
        chat("Go.", n=2)
    with pytest.raises(openai.BadRequestError, match="'background' is set"):
        factory.create_client("responses").responses.create(model="m", input="Go.", background=True)
    assert not model.requests


def test_the_memory_is_added_only_once(factory, task):
    agent = factory.create_agent("chat")
    agent.client = wrap(agent.client, task)
    with pytest.raises(openai.BadRequestError, match="only once"):
        agent.run_step()


def test_wrap_keeps_http_settings_and_leaves_the_client_unchanged(model, task):
    hook_calls = []
    with httpx.Client(
        headers={"x-team": "a"}, event_hooks={"request": [hook_calls.append]}
    ) as http:
        unwrapped = openai.OpenAI(base_url=model.url, api_key=model.api_key, http_client=http)
        request = {"model": "m", "messages": [{"role": "user", "content": "Go."}]}
        model.queue_replies(model.ScriptedReply("click"), model.ScriptedReply("click"))
        wrapped = wrap(unwrapped, AsyncTask(task)).with_options(timeout=5)
        wrapped.chat.completions.create(**request)
        unwrapped.chat.completions.create(**request)
        assert list(wrapped.models.list()) == []
    assert ["<task_state>" in str(body) for body in model.bodies] == [True, False]
    assert (len(hook_calls), model.requests[0][1]["x-team"]) == (3, "a")


def test_wrap_rejects_invalid_arguments(model, factory, task):
    with pytest.raises(TypeError, match="not str"):
        wrap("client", task)
    cloud = anthropic.AnthropicVertex(
        region="r", project_id="p", access_token="t", base_url=model.url
    )
    with cloud, pytest.raises(TypeError, match="cannot be wrapped"):
        wrap(cloud, task)
    for options, message in (
        ({"done": "("}, "regular expression"),
        ({"budget": 5}, "at least 200"),
        ({"extra_output_tokens": -1}, "extra_output_tokens is -1"),
    ):
        with pytest.raises(AtmemError, match=message):
            factory.create_client("chat", **options)
