"""Bound calls, failures, approvals and fencing, through the HTTP API."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from atmem_sdk.server import read_routes

EXPIRED_LEASE_SECONDS = 1e-6
PAY_BINDING = {"name": "pay", "id_argument": "n"}


def call_tool(api, id, *, tool="pay", run="w", status=None, key=None, body=None, **arguments):
    request = {"tool": tool, "arguments": {"n": id} | arguments} | (body or {})
    return api.post_json("call", request, run=run, status=status, key=key)


def get_reference(item):
    """Return the fields by which a worker names its attempt."""
    return {"id": item["id"], "attempt_token": item["attempt_token"]}


def list_ids(api, stage, **query):
    return [item["id"] for item in api.get_json("items", stage=stage, **query)["items"]]


def test_a_bound_call_is_checked_and_runs_once(memory, start_client):
    api = start_client(memory)
    memory.task("t").add({"n": "a", "amount": "12.50"}, id="a")
    assert call_tool(api, "a", status=409)["code"] == "not_permitted"
    api.post_json("bind", PAY_BINDING)
    assert call_tool(api, "z", status=409)["code"] == "unknown_item"
    assert call_tool(api, None, status=409)["code"] == "invalid_argument"
    assert call_tool(api, "a", amount="13", status=409)["code"] == "argument_mismatch"
    started = call_tool(api, "a", amount="12.5")
    assert (started["status"], started["arguments"]["amount"]) == ("started", "12.50")
    assert started["item"]["idempotency_key"]
    assert api.get_json("item", id="a")["attempt"]["tool"] == "pay"
    reference = get_reference(started["item"])
    own_token = {"attempt_token": reference["attempt_token"]}
    assert call_tool(api, "a", body=own_token, status=409)["code"] == "item_held"
    api.post_json("renew", reference | {"seconds": 600}, run="w")
    api.post_json("finish", reference | {"result": {"paid": Decimal("12.50")}}, run="w")
    assert call_tool(api, "a", status=409)["code"] == "item_finished"
    assert str(api.get_json("item", id="a")["result"]["paid"]) == "12.50"
    assert api.post_json("complete")["outcome"] == "all_finished"
    api.post_json("unbind", {"name": "pay"})
    assert api.get_json()["tools"] == []


def test_only_one_of_many_concurrent_calls_starts(api):
    api.post_json("bind", PAY_BINDING)

    def post_call(index):
        body = {"tool": "pay", "arguments": {"n": "a"}}
        return api.post(f"/v1/task/call?task=t&run=w{index % 2}", json=body).status_code

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(post_call, range(8))) == [200] + [409] * 7


def test_a_call_replaces_only_its_own_live_claim(api):
    api.post_json("bind", PAY_BINDING)
    claim = {"attempt_token": api.post_json("claim", run="w")["item"]["attempt_token"]}
    assert call_tool(api, "a", status=409)["code"] == "item_held"
    assert call_tool(api, "a", run="other", body=claim, status=409)["code"] == "item_held"
    assert call_tool(api, "a", body=claim)["item"]["attempt_token"] == 2
    api.post_json("claim", {"seconds": EXPIRED_LEASE_SECONDS}, run="w")
    assert call_tool(api, "b", body=claim, status=409)["code"] == "item_in_doubt"


def test_a_repeated_key_returns_its_own_attempt_and_never_a_later_one(api):
    api.post_json("bind", PAY_BINDING)
    first = call_tool(api, "a", key="k")
    assert call_tool(api, "a", key="k") == first
    assert call_tool(api, "a", key="k", run="other", status=409)["code"] == "item_held"
    assert call_tool(api, "b", key="k", status=409)["code"] == "key_reused"
    api.post_json("reopen", get_reference(first["item"]) | {"reason": "not sent"}, run="w")
    second = call_tool(api, "a", key="k2")
    assert second["item"]["idempotency_key"] == first["item"]["idempotency_key"]
    assert call_tool(api, "a", key="k", status=409)["code"] == "attempt_superseded"


def test_steps_run_in_order_and_keep_their_results(api):
    for step in ("pay", "mail"):
        api.post_json("bind", {"name": step, "id_argument": "n", "step": step})
    assert call_tool(api, "a", tool="mail", status=409)["code"] == "step_out_of_order"
    for step, stage in [("pay", "remaining"), ("mail", "finished")]:
        reference = get_reference(call_tool(api, "a", tool=step)["item"])
        assert api.get_json("item", id="a")["attempt"]["step"] == step
        api.post_json("finish", reference | {"result": f"{step} done"}, run="w")
        assert api.get_json("item", id="a")["stage"] == stage
    assert api.get_json("item", id="a")["step_results"] == {"pay": "pay done", "mail": "mail done"}


def test_call_requires_approval_of_its_arguments(api):
    api.post_json("bind", PAY_BINDING | {"requires_approval": True})
    assert [call_tool(api, id, memo="x")["status"] for id in "ab"] == ["approval_requested"] * 2
    assert list_ids(api, "awaiting_approval") == ["a", "b"]
    assert call_tool(api, "a", memo="x", status=409)["code"] == "item_awaiting_approval"
    item = api.get_json("item", id="a")
    assert item["approval"]["arguments"] == {"n": "a", "memo": "x"}
    api.post_json("approve", {"id": "a", "expected_version": item["version"]})
    api.post_json("reject", {"id": "b", "reason": "too much"})
    assert call_tool(api, "a", memo="y", status=409)["code"] == "argument_mismatch"
    assert call_tool(api, "a", memo="x")["status"] == "started"
    assert list_ids(api, "skipped") == ["b"]


def test_failures_are_counted_filtered_and_retried(api):
    api.post_json("retry-policy", {"backoff_seconds": 200})
    assert api.get_json()["retry_policy"]["max_attempts"] == 3
    for kind in ("permanent", "retryable", "in_doubt"):
        reference = get_reference(api.post_json("claim", run="w")["item"])
        api.post_json("fail", reference | {"error": f"{kind} error", "kind": kind}, run="w")
    summary, stages = api.get_json(), {"failed": "a", "backoff": "b", "in_doubt": "c"}
    assert {stage for stage, count in summary["counts"].items() if count} == set(stages)
    assert [list_ids(api, stage) for stage in stages] == [["a"], ["b"], ["c"]]
    assert list_ids(api, "backoff", find="b") == ["b"]
    item = api.get_json("item", id="b")
    assert (item["error"], item["failure_count"]) == ("retryable error", 1)
    assert item["available_at"] > summary["now"]
    api.post_json("update", {"finish": ["b", "c"]}, run="w")
    assert api.post_json("complete")["outcome"] == "some_failed"
    assert api.get("/v1/tasks").json()["tasks"][0]["progress"]["outcome"] == "some_failed"
    assert [api.post_json("retry-failed", key="k") for _ in range(2)] == [{"retried_count": 1}] * 2
    assert (api.get_json()["outcome"], list_ids(api, "remaining")) == ("incomplete", ["a"])


def test_requeued_items_and_expired_reservations_are_remaining_in_their_order(api, task):
    task.update({"begin": [{"id": "b", "seconds": EXPIRED_LEASE_SECONDS, "kind": "reservation"}]})
    task.update({"fail": [{"id": "a", "error": "", "kind": "retryable", "retry_after_seconds": 0}]})
    assert (list_ids(api, "remaining"), api.get_json()["counts"]["remaining"]) == (
        ["a", "b", "c"],
        3,
    )
    assert list_ids(api, "remaining", after="a") == ["b", "c"]


@pytest.mark.parametrize(("new_run", "has_token"), [("new", False), ("new", True), ("old", True)])
def test_a_superseded_attempt_can_only_finish_late(memory, start_client, new_run, has_token):
    api = start_client(memory)
    memory.task("t").add({}, id="a")
    stale = get_reference(
        api.post_json("claim", {"seconds": EXPIRED_LEASE_SECONDS}, run="old")["item"]
    )
    stale = stale if has_token else {"id": "a"}
    api.post_json("resolve", {"id": "a", "done": False})
    current = get_reference(api.post_json("claim", run=new_run)["item"])
    reason_body = {"reason": "timeout"}
    stale_calls = {
        "skip": reason_body,
        "reopen": reason_body,
        "renew": {"seconds": 9},
        "fail": {"error": "no"},
    }
    for _ in ("while the new attempt runs", "after it has finished"):
        for route, body in stale_calls.items():
            refusal = api.post_json(route, stale | body, run="old", status=409)
            assert (refusal["error"], refusal["code"]) == ("refused", "attempt_superseded"), route
        api.post_json("finish", current | {"result": "new"}, run=new_run)
    assert not api.get_json("item", id="a")["late"]
    api.post_json("finish", stale | {"result": "old"}, run="old")
    item = api.get_json("item", id="a")
    assert (item["status"], item["late"], item["result"]) == ("finished", True, "new")


def test_operator_action_on_a_changed_item_is_a_conflict(api, task):
    version_body = {"expected_version": api.get_json()["version"]}
    task.fail("a", "closed")
    item, reason_body = {"id": "a"}, {"id": "a", "reason": "why"}
    actions = {
        "skip": reason_body,
        "reopen": reason_body,
        "reject": reason_body,
        "approve": item,
        "retry-failed": {},
    }
    for route, body in (actions | {"resolve": item | {"done": True}}).items():
        assert (
            api.post_json(route, body | version_body, status=409)["code"] == "version_conflict"
        ), route
    api.post_json("skip", {"id": "b", "reason": "unchanged"} | version_body)
    assert "code" not in api.get_json("item", id="z", status=404)


def test_results_are_clipped_in_the_history_and_count_towards_a_page(api, task, monkeypatch):
    task.update({"finish": ["a", "b", "c"], "results": dict.fromkeys("abc", "x" * 100)})
    [step] = api.get_json("history", after=1, clip=1)["steps"]
    assert list(step["entry"]["update"]["results"]) == ["a"]
    assert step["sizes"] == {"finish": 3, "results": 3}
    monkeypatch.setattr(read_routes, "MAX_PAGE_BYTES", 100)
    assert list_ids(api, "finished") == ["a"]
