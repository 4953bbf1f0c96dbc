"""Data from earlier releases opens intact. Never rewrite the files in stored/: add to them."""

import json
import shutil
import uuid
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from atmem_sdk import Memory, Refused, RetryPolicy
from atmem_sdk.memory import CheckResult
from atmem_sdk.state import ToolBinding
from atmem_sdk.store import tables

STORED = Path(__file__).with_name("stored")
REVISIONS = sorted(path.stem for path in STORED.glob("*.sqlite"))


@pytest.fixture(params=REVISIONS)
def stored_db(request, db):
    if db.startswith("sqlite"):
        shutil.copy(STORED / f"{request.param}.sqlite", sa.make_url(db).database)
    else:
        with psycopg.connect(db) as connection:
            connection.execute((STORED / f"{request.param}.sql").read_text())
    return db


def assert_task_intact(task):
    state = task.state
    assert (state.version, state.goal, state.phase) == (209, "Reimburse March", "execute")
    assert (state.counts.remaining, state.counts.finished, state.counts.skipped) == (101, 100, 1)
    assert [constraint.text for constraint in state.constraints] == ["March only"]
    assert [source.status for source in state.sources.values()] == ["read", "skipped", "unread"]
    odd = state.items["odd"].values
    assert odd == {"n": "007", "sum": Decimal("12.50"), "big": 2**70, "text": "\0王"}
    assert (str(odd["sum"]), state.items["198"].reason) == ("12.50", "paid already")
    assert (task.at(5).items["199"].values, state.items["199"].values) == ({"n": 199}, {"n": -1})
    assert [item.id for item in task.in_doubt()] == ["100", "197"]
    assert [entry.by for entry in task.history(3, limit=2)] == ["caller", "model"]
    with pytest.raises(Refused, match="Another worker took an item.*version 209"):
        task.claim(lease=0.001, key="claim-1")
    assert task.claim().id == "101"


def assert_attempts_intact(task):
    state, items = task.state, task.state.items
    assert state.retry_policy == RetryPolicy(2, 5, 60)
    assert state.tools == (
        ToolBinding("pay", "n", "pay", requires_approval=True, allow_model=("add",)),
        ToolBinding("mail", "n", "mail", success_prefix="OK"),
    )
    assert {r.id: r.get_stage(task.run, task.now()) for r in state.select_records()} == {
        **dict.fromkeys(["stepped", "requeued", "approved"], "remaining"),
        "paid": "finished",
        "failed": "failed",
        "doubted": "in_doubt",
        "waiting": "awaiting_approval",
        "rejected": "skipped",
    }
    errors = {item.id: (item.error, item.failure_count) for item in items.values() if item.error}
    assert errors == {"failed": ("closed", 1), "requeued": ("busy", 1), "doubted": ("timeout", 0)}
    assert str(items["paid"].result["mail"]) == "12.50"
    assert items["stepped"].step_results == {"pay": {"pay": Decimal("12.50")}}
    assert (items["approved"].approval.is_approved, items["rejected"].reason) == (True, "too much")
    assert items["waiting"].approval.arguments == {"n": "waiting"}
    attempt = state.get_record("doubted").attempt
    assert (attempt.token, attempt.kind, attempt.call_id) == (1, "external_call", "call-1")
    assert [task.claim().id for _ in range(3)] == ["stepped", "approved", "requeued"]


def assert_records_intact(memory):
    task = memory.task("attempts")
    assert task.get_tool_call_sequence() == 5
    may_run = [bool(task.record_tool_call(key)) for key in ("started", "blocked", "paused")]
    assert may_run == [False, False, True]
    assert [memory.find_request("attempts", id).sequence for id in ("request-1", "请求")] == [1, 2]


def test_the_latest_revision_has_a_stored_database():
    assert REVISIONS[-1] == tables.REVISION


def test_a_stored_database_opens_intact(stored_db, request):
    attempts_names = ["attempts", "snapshot"] * (request.node.callspec.params["stored_db"] > "0002")
    task_count = 3 + len(attempts_names)
    with Memory(stored_db) as memory:
        assert memory.check_tasks() == CheckResult(task_count, [])
        for name in attempts_names:
            assert_attempts_intact(memory.in_namespace("attempts").task(name))
        if attempts_names:
            assert_records_intact(memory.in_namespace("attempts"))
        early, march = memory.tasks()
        assert (early.version, march.created < march.updated) == (3, True)
        assert_task_intact(memory.task("march"))
        acme = memory.in_namespace("acme")
        assert acme.task("typed").state.items["007"].values == {"number": "007", "amount": "9.00"}
        assert [info.name for info in acme.prune(timedelta(days=-36_500))] == ["typed"]
        assert memory.task("new").uid == task_count + 1


@pytest.mark.parametrize("path", sorted(STORED.glob("export-*.jsonl")), ids=lambda path: path.name)
def test_a_stored_export_opens_intact(memory, path):
    assert_task_intact(memory.restore(path.read_bytes().splitlines()))


def test_a_stored_export_with_attempts_opens_intact(memory):
    task = memory.restore((STORED / "attempts-2.jsonl").read_bytes().splitlines())
    # An external service recognizes a repeated call by this key, so it must never change.
    assert task.state.items["doubted"].idempotency_key == "86fa5bde-4bdb-44ee-8a19-66c8b3f958f4"
    assert_attempts_intact(task)


def test_a_stored_export_with_records_opens_intact(memory):
    assert_attempts_intact(memory.restore((STORED / "records-2.jsonl").read_bytes().splitlines()))
    assert_records_intact(memory)


def test_a_role_keeps_its_access_through_an_upgrade(postgres_db):
    role = f'app: 100% "{uuid.uuid4().hex}'
    with psycopg.connect(postgres_db) as connection:
        connection.execute((STORED / "0002.sql").read_text())
        for statement in "CREATE ROLE {} LOGIN", "GRANT ALL ON ALL TABLES IN SCHEMA public TO {}":
            connection.execute(psycopg.sql.SQL(statement).format(psycopg.sql.Identifier(role)))
    Memory(postgres_db).close()
    with Memory(sa.make_url(postgres_db).set(username=role)) as memory:
        assert memory.task("march").record_tool_call("call")
        assert memory.assign_request("march", ["request"], 1) == 1


def test_a_log_from_before_fencing_gives_the_same_items_at_every_version(memory):
    task = memory.restore((STORED / "unfenced-1.jsonl").read_bytes().splitlines())
    states = map(task.at, range(task.state.version + 1))
    actual = [{i.id: [i.status, i.reason, i.late] for i in s.items.values()} for s in states]
    assert actual == json.loads((STORED / "unfenced-1.json").read_text())
    assert task.claim(key="empty") is None


def test_the_migrations_make_the_tables_that_a_new_database_has(stored_db, engine):
    Memory(stored_db).close()
    with engine.connect() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": tables.VERSION_TABLE}
        )
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == tables.REVISION
