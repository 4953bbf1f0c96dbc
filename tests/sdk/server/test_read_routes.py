import sqlite3
import time
from contextlib import closing

import pytest

from atmem_sdk import Memory
from atmem_sdk.server import history_routes, read_routes
from atmem_sdk.store import log


def iter_pages(api, path, rows_key, cursor="after", **query):
    """Yield the rows of each page, following `next`."""
    while True:
        page = api.get_json(path, **query)
        yield page[rows_key]
        if page["next"] is None:
            return
        query[cursor] = page["next"]


def get_ids(rows):
    return [row["id"] for row in rows]


def test_tasks_are_paged_and_searched_with_their_progress(memory, start_client):
    api = start_client(memory)
    for name in ("b%", "a", "c"):
        memory.task(name, goal="g" * 400).add({}, id="x")
    first = api.get("/v1/tasks?limit=2").json()
    rest = api.get("/v1/tasks", params={"limit": 2, "after": first["next"]}).json()
    assert [row["name"] for row in first["tasks"] + rest["tasks"]] == ["a", "b%", "c"]
    assert rest["next"] is None
    [row] = api.get("/v1/tasks", params={"containing": "%"}).json()["tasks"]
    assert (row["name"], row["progress"]["counts"]["remaining"]) == ("b%", 1)
    assert row["progress"]["goal"] == "g" * 300


def test_a_summary_counts_each_item_once_now_or_at_a_version(api, task):
    task.update({"sources": ["inbox", "file"], "read": ["file"], "constraints": ["March"]})
    task.claim(lease=0.001)
    task.claim()
    time.sleep(0.01)
    summary = api.get_json()
    counts = {stage: count for stage, count in summary["counts"].items() if count}
    assert counts == {"remaining": 1, "claimed": 1, "in_doubt": 1}
    assert summary["sources"] == {"unread": 1, "read": 1, "skipped": 0}
    assert summary["constraints"] == [{"text": "March", "by": "caller"}]
    assert [api.get_json(version=version)["counts"]["claimed"] for version in range(5)][:4] == [
        0,
        0,
        0,
        1,
    ]
    assert "versions 0 to 4" in api.get_json(version=5, status=409)["message"]
    assert get_ids(api.get_json("items", stage="in_doubt")["items"]) == ["a"]
    assert api.get_json("item", id="b")["attempt"]["run"] == task.run
    assert get_ids(api.get("/v1/task/sources?task=t&status=read").json()["sources"]) == ["file"]
    blockers = api.get_json("blockers", offset=0, limit=2)
    assert (blockers["total"], get_ids(blockers["blockers"])) == (4, ["inbox", "a"])


def test_paging_misses_no_item_while_they_are_being_finished(api, task):
    task.add_many([{"n": n} for n in range(600)], id_field="n")
    actual_ids = []
    for page in iter_pages(api, "items", "items", stage="remaining", limit=250):
        actual_ids += get_ids(page)
        task.update({"finish": get_ids(page)})
    assert actual_ids == list(task.state.items)


def test_search_is_filtered_and_paginated_in_insertion_order(api, task):
    task.add_many([{"n": n, "to": "Éva"} for n in ("17", "71", "7", "77")], id_field="n")
    task.finish("71")
    actual_pages = [get_ids(page) for page in iter_pages(api, "items", "items", find="7", limit=1)]
    assert actual_pages == [["17"], ["71"], ["7"], ["77"]]
    page = api.get_json("items", find="éVA", stage="remaining", offset=1)
    assert (page["total"], get_ids(page["items"])) == (3, ["7", "77"])


def test_a_page_of_large_rows_ends_early(api, task, monkeypatch):
    monkeypatch.setattr(read_routes, "MAX_PAGE_BYTES", 1)
    monkeypatch.setattr(history_routes, "MAX_PAGE_BYTES", 1)
    task.finish("a")
    assert [get_ids(page) for page in iter_pages(api, "items", "items")] == [["a"], ["b"], ["c"]]
    assert [len(page) for page in iter_pages(api, "history", "steps")] == [1, 1]


@pytest.mark.parametrize("item", [None, "b"])
@pytest.mark.parametrize(("order", "cursor"), [("oldest", "after"), ("newest", "before")])
def test_history_is_paginated_in_both_orders(api, task, monkeypatch, order, cursor, item):
    monkeypatch.setattr(history_routes, "MAX_SCANNED_ENTRIES", 5)
    monkeypatch.setattr(log, "_FIRST_BATCH_SIZE", 2)
    for n in range(2, 21):
        task.amend("b" if n in (2, 3, 4, 17) else "a", {"n": n})
    query = {"order": order, "limit": 3} | ({"item": item} if item else {})
    steps = [step for page in iter_pages(api, "history", "steps", cursor, **query) for step in page]
    expected_versions = [1, 2, 3, 4, 17] if item else range(1, 21)
    assert [step["entry"]["version"] for step in steps] == sorted(
        expected_versions, reverse=order == "newest"
    )


def test_entry_is_truncated_or_filtered_to_one_item(api):
    [clipped], [filtered] = (
        api.get_json("history", **query)["steps"] for query in ({"clip": 1}, {"item": "c"})
    )
    assert (get_ids(clipped["entry"]["update"]["add"]), clipped["sizes"]) == (["a"], {"add": 3})
    assert (get_ids(filtered["entry"]["update"]["add"]), filtered["sizes"]) == (["c"], {})
    assert api.get_json("history", after=1) == {"steps": [], "next": None}


@pytest.mark.parametrize("dialect", ["delta", "snapshot"])
def test_view_equals_the_sdk_view(api, task, dialect):
    task.start("a")
    view = api.get_json("view", run=task.run, budget=200, dialect=dialect, find="c")
    assert view["text"] == task.view(200, dialect=dialect, find="c")


def test_exports_equal_the_sdk_exports(api, task):
    task.add_many([{"n": f"={n}"} for n in range(5000)], id_field="n")
    log = api.get("/v1/task/export.jsonl?task=t").content
    assert log == b"".join(task.export())
    table = api.get("/v1/task/export.csv?task=t")
    assert table.content == b"".join(read_routes.export_csv(task))
    assert table.headers["content-type"] == "text/csv; charset=utf-8"


def test_corrupt_task_is_reported_and_other_tasks_are_listed(
    task, sqlite_memory, tmp_path, start_client, exit_stack
):
    sqlite_memory.task("whole")
    with closing(sqlite3.connect(tmp_path / "local.db")) as connection, connection:
        connection.execute("UPDATE atmem_log SET entry = x'00'")
    api = start_client(exit_stack.enter_context(Memory(tmp_path / "local.db")))
    assert "version 1 of the task 't'" in api.get_json(status=500)["message"]
    damaged, intact = api.get("/v1/tasks").json()["tasks"]
    assert "damaged" in damaged["error"]
    assert intact["progress"]
    api.send_request("DELETE")
