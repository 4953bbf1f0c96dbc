import json
import sqlite3
import uuid
from contextlib import closing
from unittest import mock

import psycopg
import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from atmem_sdk import Memory, StoreError
from atmem_sdk.store import formats


def test_check_finds_each_kind_of_damage_and_repairs_snapshots(cli, db, memory):
    for name in ("fine", "garbled", "wrong", "torn", "short"):
        task = memory.task(name)
        task.add({"text": "x" * 500_000}, id="a")
    wrong = formats.write_snapshot(replace(task.state, goal="Never logged"))
    engine = sa.create_engine(db.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        for change, data in [
            ("UPDATE atmem_snapshots SET state = :data WHERE task = 2", b"junk"),
            ("UPDATE atmem_snapshots SET state = :data WHERE task = 3", wrong),
            ("UPDATE atmem_log SET entry = :data WHERE task = 4", b"junk"),
            ("DELETE FROM atmem_log WHERE task = 5", None),
        ]:
            connection.execute(sa.text(change), {"data": data})
    engine.dispose()
    report = json.loads(cli("db", "check", "--db", db, "--json", status=1).stdout)
    assert report["checked"] == 5
    assert {fault["task"]: fault["problem"] for fault in report["faults"]} == {
        "garbled": "The snapshot cannot be read: it is damaged.",
        "wrong": "The snapshot of version 1 differs from the log.",
        "torn": "Cannot read version 1 of the task 'torn': it is damaged.",
        "short": "Versions 1 to 1 are missing from the log.",
    }
    memory.delete("torn")
    memory.delete("short")
    assert "Faults: 2" in cli("db", "check", "--db", db, "--repair").stdout
    assert cli("db", "check", "--db", db).stdout == "Tasks checked: 3. Faults: 0.\n"


def test_prune_covers_every_namespace_and_has_a_dry_run(cli, tmp_path):
    with Memory(tmp_path / "tasks.db") as memory:
        for namespace in "abc":
            memory.in_namespace(namespace).task("t").complete()
    assert "a whole number and a unit" in cli("db", "prune", "--older-than", "3m", status=2).stderr
    assert "deleted: 0." in cli("db", "prune", "--older-than", "1d").stdout
    assert "would be deleted: 3." in cli("db", "prune", "--older-than", "0s", "--dry-run").stdout
    cli("db", "prune", "--older-than", "0s", "--namespace", "b")
    report = json.loads(cli("db", "prune", "--older-than", "0s", "--json").stdout)
    assert [task["namespace"] for task in report["tasks"]] == ["a", "c"]


def test_copy_moves_tasks_and_tokens_and_catches_up_when_run_again(cli, tmp_path, postgres_db):
    with Memory(tmp_path / "tasks.db", namespace="acme") as memory:
        with mock.patch("time.time", return_value=1_700_000_000.1234567):  # Finer than a datetime.
            task = memory.task("t")
        memory.in_namespace("other").task("empty")
        memory.in_namespace("acme").create_token("worker")
        assert "Tasks copied: 2. Already there: 0." in cli("db", "copy", "--to", postgres_db).stdout
        task.add({}, id="a")
        last = cli("db", "copy", "--to", postgres_db, "--tokens").stdout
        assert "Tasks copied: 1. Already there: 1." in last and "Tokens copied: 1." in last
        with Memory(postgres_db, namespace="acme") as moved:
            assert list(moved.task("t").export()) == list(task.export())
            assert moved.list_tokens() == memory.list_tokens() != []


def test_copy_leaves_tokens_alone_unless_asked_and_names_a_clash(cli, tmp_path):
    with Memory(tmp_path / "tasks.db") as source, Memory(tmp_path / "new.db") as target:
        secret = source.in_namespace("acme").create_token("worker")
        assert "Add --tokens" in cli("db", "copy", "--to", "new.db").stdout
        assert target.find_token(secret) is None
        target.in_namespace("acme").create_token("worker")
    clash = cli("db", "copy", "--to", "new.db", "--tokens", status=1).stdout
    assert "another token of this name" in clash


def test_copy_goes_on_past_a_damaged_or_diverged_task(cli, tmp_path):
    with Memory(tmp_path / "tasks.db") as source, Memory(tmp_path / "new.db") as target:
        for name in ("damaged", "diverged", "fine"):
            source.task(name).add({}, id="a")
        target.task("diverged").add({}, id="b")
        with closing(sqlite3.connect(tmp_path / "tasks.db")) as raw, raw:
            raw.execute("UPDATE atmem_log SET entry = x'00' WHERE task = 1")
        report = cli("db", "copy", "--to", "new.db", status=1).stdout
        assert "'damaged': it is damaged" in report and "differs from this log" in report
        assert "Tasks copied: 1. Already there: 0. Left out: 2." in report
        assert target.task("fine").history() == source.task("fine").history()
    assert "'acm' of tasks.db has no tasks" in cli("db", "check", "--namespace", "acm").stderr


@pytest.mark.parametrize("revoked", ["CREATE", "ALL"])
def test_upgrade_serves_a_role_that_may_not_change_tables(cli, postgres_db, revoked):
    role = f'app: 100% "{uuid.uuid4().hex}'
    with psycopg.connect(postgres_db, autocommit=True) as admin:
        admin.execute(psycopg.sql.SQL("CREATE ROLE {} LOGIN").format(psycopg.sql.Identifier(role)))
        admin.execute(f"REVOKE {revoked} ON SCHEMA public FROM PUBLIC")
    limited = sa.make_url(postgres_db).set(username=role)
    for _ in ("without tables", "without the grant"):
        with pytest.raises(StoreError, match="Run `atmem-sdk db upgrade"):
            Memory(limited)
        Memory(postgres_db).close()
    cli("db", "upgrade", "--db", postgres_db, "--grant", role)
    with Memory(limited) as memory:
        memory.task("t").add({"text": "x" * 500_000}, id="a")
        assert memory.task("t").fork("f").claim().id == "a"
        memory.delete("t")
