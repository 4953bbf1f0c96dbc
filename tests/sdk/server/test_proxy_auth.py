import sqlite3
import subprocess
from contextlib import closing

import httpx
import pytest

CHAT_REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Go."}]}


@pytest.fixture
def start_proxy(launch_command, chat_endpoint, block, sqlite_memory, tmp_path):
    """Return a function that runs the proxy and returns a request function and the upstream."""

    def start_proxy(*options):
        upstream = chat_endpoint(block(add=[{"id": "x", "values": {}}]) + "Tap")
        arguments = ["--upstream", upstream.url, "--db", tmp_path / "local.db", *options]
        url = launch_command("proxy", *arguments, stderr=subprocess.DEVNULL).url

        def post_chat(**headers):
            path = f"{url}/t/t/v1/chat/completions"
            return httpx.post(path, json=CHAT_REQUEST, headers=headers, trust_env=False, timeout=60)

        return post_chat, upstream

    return start_proxy


def test_non_loopback_proxy_requires_a_token_that_selects_the_namespace(start_proxy, sqlite_memory):
    post_chat, upstream = start_proxy("--host", "0.0.0.0")
    one, two = sqlite_memory.in_namespace("one"), sqlite_memory.in_namespace("two")
    ana, bo = one.create_token("ana"), two.create_token("bo")
    reader = one.create_token("reader", read_only=True)
    assert post_chat(authorization="Bearer sk-1").status_code == 401
    assert post_chat(authorization=f"Bearer {reader}+sk-1").status_code == 403
    assert not upstream.requests

    assert post_chat(authorization=f"Bearer {ana}+sk-1").is_success
    assert sqlite_memory.in_namespace("two").tasks() == []
    assert post_chat(authorization=f"Bearer {bo}").is_success
    assert post_chat(authorization="Bearer sk-2", token=bo).is_success
    assert [request["key"] for request in upstream.requests] == ["Bearer sk-1", None, "Bearer sk-2"]
    actors = [
        sqlite_memory.in_namespace(name).task("t").history()[0].actor for name in ("one", "two")
    ]
    assert (actors, sqlite_memory.tasks()) == (["ana", "bo"], [])

    one.revoke_token("ana")
    assert post_chat(authorization=f"Bearer {ana}+sk-1").status_code == 401


def test_proxy_behind_a_gateway_requires_a_token_and_hides_the_database_location(
    start_proxy, sqlite_memory, tmp_path
):
    post_chat, _ = start_proxy("--allow-host", "memory.example")
    assert post_chat().status_code == 401
    secret = sqlite_memory.create_token("ana")
    with closing(sqlite3.connect(tmp_path / "local.db", isolation_level=None)) as connection:
        for statement in (
            "CREATE TRIGGER full BEFORE INSERT ON atmem_log BEGIN SELECT RAISE(FAIL, 'full'); END",
            "DROP TABLE atmem_tasks",
        ):
            connection.execute(statement)
            response = post_chat(authorization=secret)
            assert (response.status_code, "local.db" in response.text) == (503, False)
