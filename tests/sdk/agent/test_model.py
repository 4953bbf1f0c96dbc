import base64
import json
import time
import traceback
from email.utils import formatdate

import httpx
import pytest

from atmem_sdk import EndpointError
from atmem_sdk.agent import ModelPolicy, Prompt, PromptTooLong, Reply

PROMPT = Prompt("Be good.", "A goal", screen="[0] x")


@pytest.fixture
def endpoint(chat_endpoint):
    return chat_endpoint()


@pytest.fixture
def policy(endpoint):
    with ModelPolicy(
        "m",
        base_url=endpoint.url,
        api_key="sk-hunter2\n",
        retries=2,
        timeout=1,
        options={"seed": 1},
    ) as policy:
        yield policy


def test_policy_sends_text_and_screenshots_and_reads_usage(endpoint, policy):
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 4},
    }
    endpoint.answers.append(
        (200, {}, json.dumps({"choices": [{"message": {"content": "hi"}}], "usage": usage}))
    )
    assert policy.reply(Prompt("Be good.", "A goal", image=b"png")) == Reply("hi", 9, 2, 4)
    [request] = endpoint.requests
    body = request["body"]
    assert (request["path"], request["key"]) == ("/v1/chat/completions", "Bearer sk-hunter2")
    assert (body["model"], body["seed"]) == ("m", 1)
    url = f"data:image/png;base64,{base64.b64encode(b'png').decode()}"
    assert body["messages"][1]["content"][1] == {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_honors_retry_after_header(endpoint, policy, as_date):
    retry_time = int(time.time()) + 2
    header = formatdate(retry_time, usegmt=True) if as_date else f"{retry_time - time.time():.3f}"
    endpoint.answers += [(429, {"Retry-After": header}, "slow down"), "hi"]
    assert policy.reply(PROMPT).text == "hi"
    assert time.time() > retry_time - 0.01


def test_server_error_and_timeout_are_retried(endpoint, policy):
    endpoint.answers += [(503, {"Retry-After": "soon"}, ""), None, "hi"]
    assert policy.reply(PROMPT).text == "hi"


@pytest.mark.parametrize(
    ("response", "cause", "request_count"),
    [
        ((401, {}, "Bad key sk-hunter2"), r"answered 401: Bad key \*\*\*", 1),
        ((500, {"Retry-After": "0"}, "oops"), "answered 500: oops", 3),
        ((429, {"Retry-After": "86400"}, "quota"), "Retry-After to 86400 seconds", 1),
        ((307, {"Location": "/elsewhere"}, ""), "answered 307", 1),
        ((200, {}, "<html>"), "not answer with a chat completion", 1),
        ((200, {}, '{"choices": []}'), "not answer with a chat completion", 1),
        ((200, {}, '{"detail": "No such route"}'), "chat completion: .*No such route", 1),
    ],
)
def test_error_includes_cause_and_redacts_api_key(endpoint, policy, response, cause, request_count):
    endpoint.answers.append(response)
    with pytest.raises(EndpointError, match=cause) as error:
        policy.reply(PROMPT)
    assert "hunter2" not in "".join(traceback.format_exception(error.value))
    assert len(endpoint.requests) == request_count


@pytest.mark.parametrize(
    "error_body",
    [
        {"error": {"code": 502, "message": "The provider is down"}},
        {"choices": [{"message": {"content": "Reas"}, "finish_reason": "error"}]},
        {"choices": [{"message": {"content": ""}, "finish_reason": "abort"}]},
    ],
)
def test_error_body_with_status_200_is_retried(endpoint, policy, error_body):
    endpoint.answers += [(200, {}, json.dumps(error_body)), "hi"]
    assert policy.reply(PROMPT).text == "hi"


@pytest.mark.parametrize(
    ("status", "body_text", "is_too_long"),
    [
        (400, '{"error": {"code": "context_length_exceeded"}}', True),
        (400, "This model's maximum context length is 4096 tokens", True),
        (400, "request (4476 tokens) exceeds the available context size (4096 tokens)", True),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8).", True),
        (400, "Input is too long for requested model.", True),
        (400, "input length and max_tokens exceed context limit: 9 + 9 > 16", True),
        (400, "This model's maximum prompt length is 8 but the request contains 9 tokens.", True),
        (400, "Please reduce the length of the messages or completion.", True),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8.", True),
        (400, "There is no such model", False),
        (403, "Your plan does not allow this context length", False),
    ],
)
def test_context_overflow_is_distinguished_from_other_errors(
    endpoint, policy, status, body_text, is_too_long
):
    endpoint.answers.append((status, {}, body_text))
    with pytest.raises(EndpointError) as error:
        policy.reply(PROMPT)
    assert isinstance(error.value, PromptTooLong) == is_too_long


@pytest.mark.parametrize(
    ("base_url", "name"),
    [("https://api.openai.com/v1", "max_completion_tokens"), ("http://localhost/v1", "max_tokens")],
)
def test_token_limit_key_depends_on_endpoint(monkeypatch, base_url, name):
    def echo_request(_, request):
        return httpx.Response(
            200, json={"choices": [{"message": {"content": request.read().decode()}}]}
        )

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", echo_request)
    with ModelPolicy("m", base_url=base_url, options={"max_tokens": 9}) as policy:
        assert json.loads(policy.chat([]).text) == {"model": "m", name: 9, "messages": []}


def test_keep_alive_spaces_do_not_extend_timeout(monkeypatch):
    def send_spaces(*_):
        return httpx.Response(200, content=(time.sleep(0.01) or b" " for _ in range(500)))

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", send_spaces)
    policy = ModelPolicy("m", base_url="http://localhost/v1", timeout=0.1, retries=0)
    with policy, pytest.raises(EndpointError, match="ReadTimeout"):
        policy.reply(PROMPT)


def test_connection_error_redacts_url_credentials(free_port):
    url = f"http://me:hunter2@127.0.0.1:{free_port}/v1?key=hunter2"
    with ModelPolicy("m", base_url=url, retries=0) as policy, pytest.raises(EndpointError) as error:
        policy.reply(PROMPT)
    assert f"http://127.0.0.1:{free_port}/v1/chat/completions did not answer" in str(error.value)
    assert "hunter2" not in str(error.value)


def test_base_url_without_scheme_is_rejected():
    with pytest.raises(EndpointError, match="must have the form"):
        ModelPolicy("m", base_url="localhost:8000")
