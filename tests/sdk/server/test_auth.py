"""Authorization tests. They iterate over the OpenAPI document, so they cover every new route."""

import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa

from atmem_sdk import Memory
from atmem_sdk.server import openapi
from atmem_sdk.server.app import ROUTES, create_app
from atmem_sdk.store import tables

OPERATIONS = {
    operation["operationId"]: (method, path, operation)
    for path, methods in openapi.build_document(ROUTES)["paths"].items()
    for method, operation in methods.items()
    if path not in openapi.HEALTH_ROUTES
}
PRIVATE_TEXT = "only-theirs"
REASON = {"reason": "why"}
BODIES = {
    "open_task": {"goal": "new"},
    "fork": {"name": "copy"},
    "update": {"constraints": ["new"]},
    "add": {"id": "new", "values": {}},
    "add_many": {"rows": [{"n": "new"}], "id_field": "n"},
    "amend": {"id": "open", "values": {"n": "new"}},
    "claim": {},
    "renew": {"id": "held", "seconds": 9},
    "start": {"id": "open"},
    "finish": {"id": "open"},
    "skip": {"id": "open"} | REASON,
    "reopen": {"id": "held"} | REASON,
    "resolve": {"id": "tried", "done": True},
    "bind_tool": {"name": "new", "id_argument": "n"},
    "unbind_tool": {"name": "pay"},
    "set_retry_policy": {"max_attempts": 9},
    "begin_tool_call": {"tool": "pay", "arguments": {"n": "open"}},
    "fail": {"id": "held", "error": "why"},
    "retry_failed": {},
    "approve_item": {"id": "waiting"},
    "reject_item": {"id": "waiting"} | REASON,
    "observe": {"reply": {"constraints": ["new"]}},
}


def prepare_task(memory, name):
    """Create a task on which the operation `name`, and any read, would succeed."""
    task = memory.task(name, run="w")
    task.update({"constraints": [PRIVATE_TEXT]})
    if name != "complete":
        task.update({"sources": [PRIVATE_TEXT]})
        ids = "held", "tried", "open", "failed", "waiting"
        task.add_many([{"n": n, "x": PRIVATE_TEXT} for n in ids], id_field="n")
        task.fail("failed", PRIVATE_TEXT)
        task.update({"bind": [{"name": "pay", "id_argument": "n"}]})
        task.update({"request_approval": [{"id": "waiting", "tool": "pay"}]})
        task.claim()
        task.new_run().start("tried")
    return task


def call_operation(api, name, headers=None, **overrides):
    method, path, operation = OPERATIONS[name]
    query = {"task": name, "run": "w", "id": "open"} | overrides
    accepted_names = {parameter["name"] for parameter in operation["parameters"]}
    body = BODIES[name] if "requestBody" in operation else None
    query = {key: value for key, value in query.items() if key in accepted_names}
    return api.request(method, path, params=query, json=body, headers=headers)


def dump_rows(memory):
    with memory._database.transaction() as connection:
        return {
            (table.name, *row)
            for table in tables.metadata.sorted_tables
            for row in connection.execute(sa.select(table))
        }


@pytest.fixture
def prepared_memory(sqlite_memory):
    for name in OPERATIONS:
        prepare_task(sqlite_memory, name)
    return sqlite_memory


def test_the_document_has_every_route_that_is_served_with_a_token(sqlite_memory):
    served = {(route.path, *route.methods - {"HEAD"}) for route in create_app(sqlite_memory).routes}
    documented = {(path, method.upper()) for method, path, _ in OPERATIONS.values()}
    assert documented <= served
    assert all(
        method == "GET" and not path.startswith("/v1") for path, method in served - documented
    )


def test_no_token_reads_or_changes_another_namespace(memory, start_client):
    other_namespace = memory.in_namespace("theirs")
    uids = {name: prepare_task(other_namespace, name).uid for name in OPERATIONS}
    owner, other_client = start_client(memory, "owner", "theirs"), start_client(memory, "stranger")
    assert PRIVATE_TEXT in call_operation(owner, "view").text  # The owner's tasks are now cached.
    rows_before = dump_rows(memory)
    for name, uid in uids.items():
        needs_task = name not in ("whoami", "list_tasks")
        assert call_operation(other_client, name, uid=uid).status_code == 404 or not needs_task
        status_code = call_operation(other_client, name).status_code
        assert status_code == 404 or not needs_task or name == "open_task"
        call_operation(other_client, "open_task", task=name)
        response = call_operation(other_client, name)  # On its own task with the same name.
        assert (response.status_code < 500, PRIVATE_TEXT in response.text) == (True, False), name
        call_operation(other_client, "delete_task", task=name)
    call_operation(other_client, "delete_task", task="copy")
    assert call_operation(other_client, "list_tasks").json()["tasks"] == []
    assert dump_rows(memory) == rows_before


def test_a_read_only_token_reads_everything_and_changes_nothing(prepared_memory, start_client):
    reader = start_client(prepared_memory, "reader", read_only=True)
    writer = start_client(prepared_memory)
    for name, (method, _, _) in OPERATIONS.items():
        rows_before = dump_rows(prepared_memory)
        response = call_operation(reader, name)
        assert response.is_success if method == "get" else response.json()["error"] == "read_only"
        call_operation(reader, name, task="missing")
        assert dump_rows(prepared_memory) == rows_before
        assert call_operation(writer, name).is_success
        assert (dump_rows(prepared_memory) == rows_before) == (method == "get"), name


def test_every_route_rejects_invalid_tokens_and_cross_origin_requests(
    prepared_memory, start_client
):
    api = start_client(prepared_memory)
    secret, rows_before = api.headers["authorization"].split()[1], dump_rows(prepared_memory)
    rejected_cases = [
        (401, {"authorization": ""}),
        (401, {"authorization": f"Basic {secret}"}),
        (401, {"authorization": f"Bearer {secret[:6]}{'x' * 43}"}),
        (403, {"origin": "https://site.example"}),
        (403, {"origin": "null"}),
        (403, {"origin": "http://127.0.0.1:1"}),
        (403, {"sec-fetch-site": "cross-site"}),
        (403, {"sec-fetch-site": "same-site"}),
        (403, {"host": "127.0.0.1.site.example", "sec-fetch-site": "same-origin"}),
    ]
    for name in OPERATIONS:
        for status, headers in rejected_cases:
            assert call_operation(api, name, headers).status_code == status, (name, headers)
    assert dump_rows(prepared_memory) == rows_before


def test_same_origin_requests_are_accepted_directly_and_behind_a_gateway(
    sqlite_memory, start_client
):
    api = start_client(sqlite_memory, allowed_hosts=["Tasks.example"])
    for headers in (
        {"origin": str(api.base_url).rstrip("/")},
        {"host": "localhost:1", "sec-fetch-site": "same-origin"},
        {"host": "[::1]:1"},
        {"host": "tasks.example:80"},
        {"origin": "http://tasks.example"},
        {"origin": "https://gateway.example", "sec-fetch-site": "same-origin"},
    ):
        assert api.get("/v1/whoami", headers=headers).json()["name"] == "ana"


def test_no_page_can_be_framed_or_load_anything_from_elsewhere(api):
    for path in ("/", "/openapi.json", "/v1/whoami", "/v1/task"):
        policy = api.get(path).headers["content-security-policy"]
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy.split("; "))
        assert api.get(path, headers={"host": "site.example"}).status_code == 403
        preflight_headers = {
            "origin": "https://site.example",
            "access-control-request-method": "GET",
        }
        assert (
            "access-control-allow-origin"
            not in api.options(path, headers=preflight_headers).headers
        )
    assert api.get("/", headers={"sec-fetch-site": "cross-site"}).is_success  # A followed link.
    assert [api.get(path).status_code for path in ("/docs", "/redoc", "/__init__.py")] == [404] * 3


def test_a_revoked_token_is_refused_by_every_instance(
    db, memory, start_server, create_client, exit_stack
):
    secret = memory.create_token("ana")
    instances = [
        create_client(start_server(exit_stack.enter_context(Memory(db))), secret) for _ in range(2)
    ]
    assert [api.get("/v1/whoami").status_code for api in instances] == [200, 200]
    assert secret[6:] not in str(dump_rows(memory))
    memory.revoke_token("ana")
    assert [api.get("/v1/whoami").status_code for api in instances] == [401, 401]


def test_errors_do_not_reveal_the_database_location(
    prepared_memory, start_client, tmp_path, caplog
):
    api = start_client(prepared_memory)
    responses = [call_operation(api, name, task="missing") for name in OPERATIONS]
    with closing(sqlite3.connect(tmp_path / "local.db")) as connection:
        connection.execute("DROP TABLE atmem_tasks")
    failed = [call_operation(api, name) for name in OPERATIONS if name != "whoami"]
    assert {response.json()["error"] for response in failed} == {"unavailable"}
    assert not any("local.db" in response.text for response in responses + failed)
    assert "local.db: no such table" in caplog.text
