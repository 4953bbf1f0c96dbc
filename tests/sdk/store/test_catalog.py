import random
import time
from datetime import timedelta

import psycopg
import pytest

from atmem_sdk import Memory, Refused
from atmem_sdk.store import cache

NAMES = ["100%", "B", "a/b", "a_b", "aXb", "é", "École", "inbox"]


def test_listing_and_search_are_equal_on_both_databases(memory):
    assert_listing_and_search(memory)


def test_listing_and_search_ignore_the_server_locale(postgres):
    with psycopg.connect(f"{postgres}/postgres", autocommit=True) as admin:
        admin.execute("CREATE DATABASE tr TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'tr'")
    with Memory(f"{postgres}/tr") as memory:
        assert_listing_and_search(memory)


def assert_listing_and_search(memory):
    for name in NAMES:
        memory.task(name)
    first_page = memory.tasks(limit=4)
    second_page = memory.tasks(after=first_page[-1].name, limit=4)
    assert [info.name for info in first_page + second_page] == sorted(NAMES)
    searches = {"%": "100%", "_": "a_b", "/": "a/b", "xB": "aXb", "Éc": "École", "IN": "inbox"}
    for substring, expected_name in searches.items():
        assert [info.name for info in memory.tasks(containing=substring)] == [expected_name]


def test_names_of_maximum_length_can_be_stored(memory):
    name = "".join(map(chr, random.Random(0).sample(range(0x20000, 0x2A000), 512)))
    assert memory.in_namespace(name[:-129:-1]).task(name).name == name
    with pytest.raises(Refused, match="namespace must be 1 to 128"):
        memory.in_namespace(name[:129])


def test_the_log_records_the_actor(memory):
    memory.task("t").add({}, id="a")
    memory.task("t", actor="night shift").new_run().skip("a", reason="closed")
    assert [entry.actor for entry in memory.task("t").history()] == [None, "night shift"]


def test_prune_deletes_only_complete_tasks_without_recent_writes(memory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(memory._database, "now", lambda: time.time() - 10 * 86_400)
        for name in ("done", "reopened", "touched"):
            memory.task(name).complete()
        memory.task("reopened").add({}, id="a")
        memory.task("empty")
        memory.in_namespace("other").task("done").complete()
    memory.task("touched").update({"constraints": ["lately"]})
    memory.task("done").fork("fork")
    assert memory.prune(timedelta(days=11)) == []
    for dry_run, task_count in ((True, 5), (False, 4)):
        assert [info.name for info in memory.prune(timedelta(days=9), dry_run=dry_run)] == ["done"]
        assert len(memory.tasks()) == task_count
    assert len(memory.in_namespace("other").tasks()) == 1


def test_prune_skips_a_damaged_task(memory, execute_sql, caplog):
    for name in "ab":
        memory.task(name).complete()
    execute_sql("UPDATE atmem_log SET entry = :junk WHERE task = 1", junk=b"junk")
    assert [info.name for info in memory.prune(timedelta(seconds=-5))] == ["b"]
    assert "version 1 of the task 'a'" in caplog.text


def test_prune_keeps_a_task_that_is_written_concurrently(memory, monkeypatch):
    task, load = memory.task("t"), cache.ReplicaCache.load_replica
    task.complete()
    monkeypatch.setattr(
        cache.ReplicaCache, "load_replica", lambda *a: (load(*a), task.add({}, id="a"))[0]
    )
    assert memory.prune(timedelta(seconds=-5)) == []
    assert list(task.state.items) == ["a"]


def test_delete_erases_values_from_sqlite_files_and_keeps_forks(tmp_path):
    def read_database_files():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    with Memory(tmp_path / "tasks.db") as memory, Memory(tmp_path / "tasks.db") as other_memory:
        task = memory.task("t")
        task.add({"text": "shared"}, id="a")
        task.fork("fork")
        for number in range(450):
            task.add({"text": "hunter2"}, id=str(number))
        assert b"hunter2" in read_database_files()
        memory.delete("t")
        assert b"hunter2" not in read_database_files()
        assert other_memory.task("fork").state.items["a"].values == {"text": "shared"}
