"""Invalid requests get specific errors, and do not crash a server with little memory."""

import resource
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import schemathesis
from hypothesis import given, settings

from atmem_sdk.server import request_parsing
from atmem_sdk.server.request_parsing import MAX_BODY_BYTES

MIB = 2**20
EXCLUDED_PARAMETERS = ("uid", "version")  # Random values would make nearly every request fail.


def build_request_head(api, *lines, path="/v1/task/update?task=t"):
    prefix = [
        f"POST {path} HTTP/1.1",
        "host: localhost",
        f"authorization: {api.headers['authorization']}",
    ]
    return "\r\n".join([*prefix, *lines]).encode()


def send_raw_request(api, prefix, chunk=b"", max_chunks=0):
    """Send chunks until a response arrives. Return its first bytes and the chunk count."""
    with socket.create_connection((api.base_url.host, api.base_url.port), timeout=60) as connection:
        connection.sendall(prefix)
        sent_count = 0
        with suppress(ConnectionError):
            while sent_count < max_chunks and not select.select([connection], [], [], 0)[0]:
                connection.sendall(chunk)
                sent_count += 1
        return connection.recv(4096), sent_count


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "truncated"),
        (b"[]", "Expected `object`"),
        (b'{"finnish": []}', "unknown field `finnish`. Its fields: goal,"),
        (b'{"goal": "\xff"}', "UTF-8"),
        (b'{"goal": "\\ud800 text"}', "surrogate"),
        (b'{"add": [{"id": "x", "values": {"n": NaN}}]}', "invalid character"),
        (b'{"add": [{"id": "x", "values": {"n": 1e%s}}]}' % (b"9" * 30), "out of range"),
    ],
)
def test_invalid_body_error_names_the_cause(api, body, cause):
    assert cause in api.post_json("update", body, status=400)["message"]


def test_invalid_query_or_route_error_names_the_cause(api):
    for query, cause in {
        "": "missing required field `task`",
        "task=t&limit=0": "`limit`",
        "task=t&stagee=x": "Its parameters: task,",
        "task=t&task=u": "twice",
        "task=%ff": "utf-8",
        "task=t&after=z": "`next`",
    }.items():
        response = api.get(f"/v1/task/items?{query}")
        assert (response.status_code, cause in response.json()["message"]) == (400, True), (
            response.text
        )
    assert api.get("/v1/nothing").json()["error"] == "not_found"
    assert api.post("/v1/task").headers["allow"] == "PUT, DELETE, GET"


@pytest.mark.parametrize("depth", [65, 500, 900, 950, 960, 970, 980, 990, 1000])
def test_values_nested_near_the_recursion_limit_are_refused(api, depth):
    values = b'{"n":%s}' % (b"[" * depth + b"]" * depth)
    for path, body in {
        "add": b'{"id":"a","values":%s}',
        "amend": b'{"id":"a","values":%s}',
        "observe": b'{"reply":{"add":[{"id":"x","values":%s}]}}',
    }.items():
        for headers in ({}, {"idempotency-key": "k"}):
            url = f"/v1/task/{path}?task=t&run=w"
            response = api.post(url, content=body % values, headers=headers)
            assert response.status_code in (400, 409) or response.json()["refusal"]


def test_timed_out_body_releases_the_semaphore(api, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(request_parsing, "BODY_TIMEOUT_SECONDS", 0.1)
        for _ in range(3):
            response, _ = send_raw_request(
                api, build_request_head(api, f"content-length: {MIB}", "", " " * (MIB // 2))
            )
            assert b" 408 " in response
    api.post_json("update", b"{}" + b" " * MIB)


def test_a_server_under_a_memory_cap_refuses_large_and_deep_bodies(
    launch_command, create_client, tmp_path
):
    server = launch_command("serve", "--db", tmp_path / "t.db")
    api, process = (
        create_client(server.url, server.link.partition("=")[2]),
        psutil.Process(server.pid),
    )
    api.send_request("PUT")
    memory_limit = (
        process.memory_info().data + 400 * MIB
    )  # Each of its threads' stacks counts as 8 MiB.
    process.rlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
    initial_cpu_seconds = sum(process.cpu_times()[:2])

    response, _ = send_raw_request(api, build_request_head(api, f"content-length: {2**40}", "", ""))
    assert b" 413 " in response
    chunked = build_request_head(api, "transfer-encoding: chunked", "", "")
    response, sent_count = send_raw_request(api, chunked, b"100000\r\n%s\r\n" % bytes(MIB), 1024)
    assert (b" 413 " in response, sent_count < 100) == (True, True)
    for prefix in (build_request_head(api, "padding: "), chunked + b"0\r\npadding: "):
        response, sent_count = send_raw_request(api, prefix, b"x" * MIB, 1024)
        assert (b" 400 " in response, sent_count < 100) == (True, True)

    def post_nested_body(opening):
        body = b'{"add":[{"id":"x","values":{"n":' + opening * (MAX_BODY_BYTES // len(opening) - 99)
        return api.post_json("update", body, status=400)["message"]

    with ThreadPoolExecutor(64) as pool:  # Together, these bodies would exceed the limit.
        assert all(
            "nests too deeply" in message
            for message in pool.map(post_nested_body, [b"[", b'{"a":'] * 32)
        )
    assert sum(process.cpu_times()[:2]) - initial_cpu_seconds < 10
    assert api.get_json()["version"] == 0


def test_fuzzed_requests_get_no_500_and_conform_to_the_document(memory, start_client):
    api = start_client(memory)
    schema = schemathesis.openapi.from_dict(api.get("/openapi.json").json())
    schema.validate()
    checks = [
        schemathesis.checks.not_a_server_error,
        schemathesis.checks.response_schema_conformance,
    ]
    succeeded = set()

    def fuzz_operation(operation, mode):
        @settings(max_examples=8)
        @given(operation.as_strategy(generation_mode=mode))
        def run_case(case):
            task = memory.task("t")
            task.add_many([{"n": "a"}, {"n": "0"}], id_field="n")
            valid_query = {
                key: value
                for key, value in (case.query or {}).items()
                if key not in EXCLUDED_PARAMETERS
            }
            for query in [case.query] + [valid_query | {"task": "t"}] * (
                "/task/" in case.path + "/"
            ):
                case.query = query
                response = case.call_and_validate(
                    str(api.base_url), headers=dict(api.headers), checks=checks
                )
                succeeded.update([operation.label] * (response.status_code < 300))

        run_case()

    for result in schema.get_all_operations():
        for mode in schemathesis.GenerationMode:
            if result.ok().query or mode.value == "positive":
                fuzz_operation(result.ok(), mode)
    assert len(succeeded) >= 20
