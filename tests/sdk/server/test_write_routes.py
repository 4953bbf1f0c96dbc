import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from atmem_sdk import Memory, Task
from atmem_sdk.server.app import ROUTES


def get_stages(api, **query):
    return {item["id"]: item["stage"] for item in api.get_json("items", **query)["items"]}


def test_every_call_on_a_task_has_a_route():
    operation_ids = {route.operation_id for route in ROUTES}
    operation_by_method = {
        **dict.fromkeys(["state", "at", "now"], "get_task"),
        **dict.fromkeys(["last_view_id", "new_run", "pin_worker", "worker_id"], "view"),
        **dict.fromkeys(["in_doubt", "list_failed", "list_awaiting_approval"], "list_items"),
        **dict.fromkeys(["transact", "run_items"], "begin_tool_call"),
        **dict.fromkeys(["history", "iter_history"], "list_history"),
        "blockers": "list_blockers",
        "export": "export_log",
    }
    adapter_only = {"record_tool_call", "pause_tool_call", "get_tool_call_sequence"}
    methods = {name for name in dir(Task) if name[0] != "_"} - adapter_only
    assert {operation_by_method.get(name, name) for name in methods} <= operation_ids


def test_task_lifecycle_records_the_token_name_as_actor(memory, start_client):
    api = start_client(memory, "payer")
    assert api.send_request("PUT", body={"goal": "Pay"})["goal"] == "Pay"
    api.post_json("add-many", {"rows": [{"n": 1}, {"n": 2}], "id_field": "n"})
    api.post_json("add", {"id": "3", "values": {"n": 0}})
    api.post_json("amend", {"id": "3", "values": {"n": 3}})
    api.post_json("skip", {"id": "3", "reason": "paid"})
    api.post_json("reopen", {"id": "3", "reason": "it was not"})
    assert 'Still open: item "1"' in api.post_json("complete", status=409)["message"]
    paid = []
    while item := api.post_json("claim", run="w")["item"]:
        api.post_json("renew", {"id": item["id"], "seconds": 600}, run="w")
        paid.append(item["values"]["n"])
        api.post_json("finish", {"id": item["id"]}, run="w")
    api.post_json("complete")
    task = memory.task("t")
    assert (paid, task.state.complete) == ([1, 2, 3], True)
    assert {entry.actor for entry in task.history()} == {"payer"}


def test_values_round_trip_exactly(memory, start_client):
    api = start_client(memory)
    values_json = (
        b'{"a":12.50,"b":"007","c":%d,"d":"\\u0000\xf0\x9f\x99\x82","e":[0.1,{}]}' % 10**60
    )
    api.send_request("PUT")
    api.post_json("add", b'{"id":"x","values":%s}' % values_json)
    for path in ("items", "item?id=x", "history", "view"):
        url = f"/v1/task/{path}{'&' if '?' in path else '?'}task=t"
        response = api.get(url)
        assert values_json in (
            response.json()["text"].encode() if path == "view" else response.content
        )
    assert values_json in api.post("/v1/task/claim?task=t&run=w").content


@pytest.mark.parametrize("name", ["a/b", "..", "100%", "a+b &c=#?", "null", "007", "Ünï 🙂"])
def test_names_with_special_characters_are_addressable(api, name):
    api.send_request("PUT", task=name)
    api.post_json("add", {"id": name, "values": {}}, task=name)
    assert api.get_json("item", task=name, id=name)["id"] == api.get_json(task=name)["name"] == name
    assert api.get_json("items", task=name, find=name)["total"] == 1
    api.send_request("DELETE", task=name)
    api.get_json(task=name, status=404)


def test_idempotency_key_applies_across_instances(db, memory, start_client, exit_stack):
    memory.task("t").add_many([{"n": 1}, {"n": 2}], id_field="n")
    one, other = start_client(memory), start_client(exit_stack.enter_context(Memory(db)), "bo")
    claims = [api.post_json("claim", run="w", key="k")["item"]["id"] for api in (one, other, one)]
    assert (claims, memory.task("t").state.version) == (["1"] * 3, 2)
    assert (
        "another update"
        in other.post_json("start", {"id": "2"}, run="w", key="k", status=409)["message"]
    )


def test_two_workers_that_choose_one_key_do_not_both_get_the_item(api):
    assert [api.post_json("claim", run=run, key="1")["item"]["id"] for run in "xy"] == ["a", "b"]
    api.post_json("start", {"id": "c"}, run="x", key="2")
    api.post_json("start", {"id": "c"}, run="y", key="2", status=409)
    api.post_json("update", {"start": ["c"]}, run="y", key="2", status=409)
    api.post_json("add", {"id": "d", "values": {"n": "d"}})
    begin = {"begin": [{"id": "d", "seconds": 300}]}
    for _ in range(2):
        api.post_json("update", begin, run="x", key="3")
    assert api.post_json("update", begin, run="y", key="3", status=409)["code"] == "item_held"
    assert api.post_json("observe", {"reply": {"start": ["c"]}}, run="y", key="2")["refusal"]


def test_repeated_finish_from_a_restarted_worker_is_idempotent(api):
    api.post_json("finish", {"id": "a"}, run="before", key="k")
    api.post_json("reopen", {"id": "a", "reason": "it bounced"})
    api.post_json("finish", {"id": "a"}, run="after", key="k")
    assert get_stages(api)["a"] == "remaining"
    assert "1 to 255" in api.post_json("complete", key="k" * 256, status=400)["message"]


def test_workers_on_one_token_do_not_share_an_item(api):
    api.post_json("start", {"id": "a"}, run="one")
    assert api.post_json("claim", run="one")["item"]["id"] == "b"
    assert "in doubt" in api.post_json("start", {"id": "a"}, run="two", status=409)["message"]
    api.post_json("renew", {"id": "b", "seconds": 9}, run="two", status=409)
    assert get_stages(api, run="one") == {"a": "started", "b": "started", "c": "remaining"}
    assert get_stages(api) == {"a": "in_doubt", "b": "claimed", "c": "remaining"}


@pytest.mark.parametrize(
    ("path", "body"),
    [("claim", {}), ("finish", {"id": "a"}), ("observe", {"reply": ""})]
    + [("fail", {"id": "a", "error": "no"}), ("call", {"tool": "pay", "arguments": {}})]
    + [("update", {key: ["a"]}) for key in ("start", "finish", "release")]
    + [("update", {"begin": [{"id": "a", "seconds": 9}]})]
    + [("update", {"fail": [{"id": "a", "error": "no"}]})]
    + [("update", {"request_approval": [{"id": "a", "tool": "pay"}]})],
)
def test_worker_request_requires_a_run(api, path, body):
    assert "`run`" in api.post_json(path, body, status=400)["message"]


def test_finish_after_reissue_is_flagged_late(api):
    api.post_json("claim", {"seconds": 0.001}, run="slow")
    time.sleep(0.01)
    api.post_json("resolve", {"id": "a", "done": False})
    api.post_json("claim", run="quick")
    api.post_json("finish", {"id": "a"}, run="slow")
    assert get_stages(api, late=True) == {"a": "finished"}


def test_a_run_is_one_worker_whichever_thread_serves_it(api, task):
    def add_item(number):
        api.post_json("add", {"id": str(number), "values": {}}, run="w")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_item, range(40)))
    assert len({entry.worker for entry in task.history(1)}) == 1


def test_a_snapshot_is_compared_with_what_was_shown_on_another_instance(
    api, task, sqlite_memory, start_client
):
    view_id = api.get_json("view", run="w", dialect="snapshot")["shown"]
    task.finish("b")
    items = [{"id": "a", "status": "finished"}, {"id": "b", "status": "remaining"}]
    body, other = (
        {"reply": {"items": items}, "dialect": "snapshot"},
        start_client(sqlite_memory, "bo"),
    )
    assert "`shown`" in other.post_json("observe", body, run="w", status=400)["message"]
    assert other.post_json("observe", body | {"shown": view_id}, run="w")["update"] == {
        "finish": ["a"]
    }
    assert task.state.counts.finished == 2


def test_find_affects_only_the_next_view_of_its_run(api, block):
    observed = api.post_json("observe", {"reply": block(find="b", start=["a"]) + " Tap"}, run="w")
    assert (observed["text"], observed["refusal"]) == ("Tap", None)
    assert '"b" matches 1' in observed["view"]["text"]
    assert "Started" in observed["view"]["text"]
    assert "matches" not in api.get_json("view", run="another")["text"]


def test_observe_uses_model_permissions_and_returns_the_refusal(api):
    amend = {"amend": [{"id": "a", "values": {"n": "z"}}]}
    observed = api.post_json("observe", {"reply": amend}, run="w")
    assert "the user supplied" in observed["refusal"]
    assert observed["refusal_code"] == "not_permitted"


def test_fork_is_independent_and_uid_detects_a_recreated_task(api):
    uid = api.get_json()["uid"]
    api.post_json("skip", {"id": "a", "reason": "no"})
    assert (
        api.post_json("fork", {"name": "u", "version": 1}, status=201)["counts"]["remaining"] == 3
    )
    api.send_request("DELETE", uid=uid)
    api.post_json("complete", status=404)
    api.send_request("PUT", uid=uid, status=404)
    api.post_json("fork", {"name": "t"}, task="u")
    api.post_json("skip", {"id": "a", "reason": "no"}, uid=uid, status=404)
    api.send_request("DELETE", uid=uid, status=404)
    assert api.get_json()["counts"]["remaining"] == 3


def test_item_type_is_enforced_but_cannot_be_set(api, sqlite_memory):
    class Row(BaseModel):
        n: int

    sqlite_memory.task("typed", item_type=Row)
    invalid_item = {"id": "a", "values": {"n": "x"}}
    assert "item_type" in api.post_json("add", invalid_item, task="typed", status=409)["message"]
    schema = {"item_schema": {"properties": {"n": {"pattern": "(a+)+$"}}}}
    assert "only from Python" in api.post_json("update", schema, status=400)["message"]
