"""The proxy's access control, routing, limits and retries, and the examples that use it."""

import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from atmem_adapters.proxy import app
from atmem_sdk import AtmemError, Memory

REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Go."}]}
FINISH = '<task_memory>{"finish": ["a"]}</task_memory>click'
ADD = '<task_memory>{"add": [{"id": "c", "values": {"n": "c"}}]}</task_memory>click'
REOPEN = '<task_memory>{"reopen": [{"id": "a", "reason": "It bounced."}]}</task_memory>click'


@pytest.fixture(scope="module")
def http_client():
    with httpx.Client(trust_env=False) as client:
        yield client


@pytest.fixture
def url(proxy_url, task):
    return f"{proxy_url}/t/{task.name}/v1/chat/completions"


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://site.example"},
        {"origin": "null", "content-type": "text/plain"},
        {"sec-fetch-site": "cross-site"},
        {"host": "site.example:8484"},
        {"host": "127.0.0.1.site.example"},
    ],
)
def test_cross_site_requests_are_rejected(model, http_client, proxy_url, shared_memory, headers):
    for method in ("POST", "GET", "OPTIONS"):
        url = f"{proxy_url}/t/from-a-page/v1/chat/completions"
        response = http_client.request(method, url, json=REQUEST, headers=headers)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
    assert not model.requests
    assert "from-a-page" not in [info.name for info in shared_memory.tasks()]


def test_node_fetch_and_allowed_hosts_are_accepted(model, http_client, start_proxy):
    url = (
        start_proxy(f"{model.url}/base/?api-version=1", allowed_hosts=["Memory"])
        + "/t/x/v1/models?a=b"
    )
    for host in ("memory:80", "localhost", "[::1]:8484"):
        assert http_client.get(url, headers={"host": host, "sec-fetch-mode": "cors"}).is_success
    path, headers, _ = model.requests[0]
    assert (path, f"http://{headers['host']}") == ("/base/models?api-version=1&a=b", model.url)


@pytest.mark.parametrize("path", ["/", "/v1/models", "/t/x/v1/../y", "/t/x/v1/%2e%2e%2fy"])
def test_only_paths_below_the_upstream_are_served(model, proxy_url, path):
    with closing(http.client.HTTPConnection(proxy_url.removeprefix("http://"))) as connection:
        connection.request("GET", path)
        assert (connection.getresponse().status, model.requests) == (404, [])


def test_redirects_are_not_followed_and_cookies_are_not_stored(model, http_client, url):
    model.queue_replies(
        model.RawResponse(307, b"", {"location": f"{model.url}/other", "set-cookie": "a=b"})
    )
    model.queue_replies(model.ScriptedReply("click"))
    assert http_client.post(url, json=REQUEST).status_code == 307
    http_client.cookies.clear()
    http_client.post(url, json=REQUEST)
    assert [headers["cookie"] for _, headers, _ in model.requests] == [None, None]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{}", b"\xff", b'{"messages": []}', b'{"messages": [1]}', b'{"a":' * 100_000],
    ids=range(7),
)
def test_a_malformed_request_gets_an_error_and_is_not_forwarded(model, http_client, url, body):
    response = http_client.post(url, content=body)
    assert (response.status_code, model.requests) == (400, [])
    assert "not valid for this API" in response.json()["error"]["message"]


def test_an_invalid_task_name_or_oversized_body_is_rejected(
    model, http_client, proxy_url, url, monkeypatch
):
    assert (
        http_client.post(f"{proxy_url}/t/a%00/v1/chat/completions", json=REQUEST).status_code == 400
    )
    assert (
        http_client.post(f"{proxy_url}/t/%ff/v1/chat/completions", json=REQUEST).status_code == 400
    )
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 10)
    assert http_client.post(url, json=REQUEST).status_code == 413


def test_an_unreachable_upstream_gives_502_and_a_timeout_gives_504(http_client, start_proxy):
    with socket.socket() as upstream:
        upstream.bind(("127.0.0.1", 0))
        proxy_url = start_proxy(
            f"http://127.0.0.1:{upstream.getsockname()[1]}", timeout_seconds=0.1
        )
        assert (
            http_client.post(f"{proxy_url}/t/x/v1/chat/completions", json=REQUEST).status_code
            == 502
        )
        upstream.listen()
        assert (
            http_client.post(f"{proxy_url}/t/x/v1/chat/completions", json=REQUEST).status_code
            == 504
        )


@pytest.mark.parametrize("headers", [{}, {"idempotency-key": "k"}])
def test_a_retry_by_any_client_applies_an_update_once(model, http_client, url, task, headers):
    model.queue_replies(model.ScriptedReply(REOPEN), model.ScriptedReply(REOPEN))
    for _ in range(2):
        task.observe({"finish": ["a"]})
        http_client.post(url, json=REQUEST, headers=headers)
    assert task.state.items["a"].status == "finished"


def test_an_agent_with_one_fixed_request_loses_no_update(model, http_client, url, task):
    for reply, status in [(FINISH, "finished"), (REOPEN, "remaining")] * 2:
        model.queue_replies(model.ScriptedReply(reply))
        http_client.post(url, json=REQUEST)
        assert task.state.items["a"].status == status


def test_a_reply_after_the_client_timeout_is_not_applied(model, http_client, url, task):
    timed_out = threading.Event()
    model.queue_replies(
        model.ScriptedReply(FINISH, on_request=timed_out.wait), model.ScriptedReply("click")
    )
    with pytest.raises(httpx.ReadTimeout):
        http_client.post(url, json=REQUEST, timeout=0.5)
    http_client.post(url, json=REQUEST)
    timed_out.set()
    time.sleep(0.2)
    assert task.state.items["a"].status == "remaining"


def test_tasks_are_served_concurrently_and_isolated(model, http_client, proxy_url, shared_memory):
    names, barrier = [f"team%2Fp{n}" for n in range(8)], threading.Barrier(8, timeout=20)
    model.queue_replies(*[model.ScriptedReply(ADD, on_request=barrier.wait)] * 8)
    with ThreadPoolExecutor(8) as pool:
        for name in names:
            pool.submit(
                http_client.post,
                f"{proxy_url}/t/{name}/v1/chat/completions",
                json=REQUEST,
                timeout=30,
            )
    assert [list(shared_memory.task(f"team/p{n}").state.items) for n in range(8)] == [["c"]] * 8


def test_a_deleted_task_is_recreated_empty(model, http_client, url, task, shared_memory):
    model.queue_replies(model.ScriptedReply(FINISH), model.ScriptedReply(ADD))
    http_client.post(url, json=REQUEST)
    shared_memory.delete(task.name)
    assert http_client.post(url, json=REQUEST).is_success
    assert list(shared_memory.task(task.name).state.items) == ["c"]


def test_the_command_serves_and_neither_stores_nor_logs_a_key(model, http_client, tmp_path):
    command = [sys.executable, "-m", "atmem_sdk", "proxy", "--upstream", model.url, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "--db", "t.db"], cwd=tmp_path, **pipes) as server:
        try:
            base = server.stdout.readline().strip()
            assert base.startswith("http://127.0.0.1:")
            model.queue_replies(model.ScriptedReply(ADD), model.RawResponse(500, b"{}"))
            for _ in range(2):
                url = f"{base}/chat/completions?key={model.api_key}"
                http_client.post(
                    url, json=REQUEST, headers={"authorization": model.api_key}, timeout=60
                )
        finally:
            server.send_signal(signal.SIGINT)
        assert server.stdout.read().strip() == ""
    assert model.requests[0][1]["authorization"] == model.api_key
    assert not any(model.api_key.encode() in file.read_bytes() for file in tmp_path.iterdir())
    with Memory(tmp_path / "t.db") as memory:
        assert list(memory.task("TASK").state.items) == ["c"]


@pytest.mark.parametrize("upstream", ["localhost/v1", "http://me:secret@localhost/v1"])
def test_a_bad_upstream_is_refused(start_proxy, upstream):
    with pytest.raises(AtmemError, match="http or https URL with no password") as failure:
        start_proxy(upstream)
    assert "secret" not in str(failure.value)


def test_the_example_pays_each_invoice_once(model, tmp_path):
    memory_tool, reply_with = "update_task_memory", model.ScriptedReply
    model.queue_replies(
        reply_with(calls=[(memory_tool, {"start": ["inv-1"]}), ("pay", {"invoice": "inv-1"})])
    )
    model.queue_replies(
        reply_with(calls=[(memory_tool, {"finish": ["inv-1"]})]), reply_with("Done.")
    )
    model.queue_replies(
        reply_with(calls=[(memory_tool, {"start": ["inv-2"]}), ("pay", {"invoice": "inv-2"})])
    )
    model.queue_replies(
        reply_with(calls=[(memory_tool, {"finish": ["inv-2"]})]), reply_with("Both are paid.")
    )
    example = Path(__file__).parents[3] / "examples" / "openai_agent.py"
    env = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.api_key}
    process = subprocess.run(
        [sys.executable, example, "m"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert process.stdout.splitlines() == ["paid inv-1", "paid inv-2", "Both are paid."], (
        process.stderr
    )


def test_the_shell_example_needs_only_a_base_url(model, proxy_url, task):
    model.queue_replies(model.ScriptedReply(FINISH))
    example = Path(__file__).parents[3] / "examples" / "proxy_step.sh"
    command = ["sh", example, f"{proxy_url}/t/{task.name}/v1", "m"]
    reply = json.loads(subprocess.check_output(command, env={"PATH": "/usr/bin:/bin"}))
    assert reply["choices"][0]["message"]["content"] == "click"
    assert task.state.items["a"].status == "finished"
