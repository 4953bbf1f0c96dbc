"""External interference: server settings, a failover, a long reader, Ctrl-C."""

import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa

from atmem_sdk import Memory, StoreError
from atmem_sdk.store import database


@pytest.fixture
def admin(postgres_db):
    with psycopg.connect(postgres_db, autocommit=True) as connection:
        yield connection


def alter_database(admin, change):
    admin.execute(f'ALTER DATABASE "{admin.info.dbname}" {change}')


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_workers_share_a_task_under_a_strict_isolation_level(postgres_db, admin, level):
    alter_database(admin, f"SET default_transaction_isolation = '{level}'")

    def claim_items(_):
        with Memory(postgres_db) as memory:
            task = memory.task("t")
            task.add_many([{"n": n} for n in range(60)], id_field="n")
            return [item.values["n"] for item in iter(task.claim, None)]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(n for claimed in pool.map(claim_items, range(4)) for n in claimed) == [
            *range(60)
        ]


def test_a_connection_to_a_read_only_server_is_not_kept(postgres_db, admin):
    Memory(postgres_db).close()
    alter_database(admin, "SET default_transaction_read_only = on")
    with Memory(postgres_db, timeout=0.1) as memory:
        with pytest.raises(StoreError, match="read-only"):
            memory.task("t")
        alter_database(admin, "RESET default_transaction_read_only")
        assert memory.task("t").state.version == 0


@pytest.mark.parametrize("call", ["add", "fork"])
def test_ctrl_c_within_a_statement_does_not_affect_later_calls(postgres_db, monkeypatch, call):
    def raise_interrupt(cursor, sql, parameters):
        if not sql.startswith("INSERT"):
            return execute(cursor, sql, parameters)
        cursor.connection.pgconn.send_query(b"SELECT 1")
        raise KeyboardInterrupt

    execute = database._execute_on_cursor
    with Memory(postgres_db) as memory:
        task = memory.task("t")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(database, "_execute_on_cursor", raise_interrupt)
            task.add({}, id="a") if call == "add" else task.fork("f")
        assert memory._database._engine.pool.checkedout() == 0
        task.add({}, id="b")
        assert list(task.state.items) == ["b"]


def test_a_handler_of_ctrl_c_can_use_an_in_memory_database(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with Memory(":memory:") as memory:
        task = memory.task("t")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as error:
            patch.setattr(database, "_execute_on_cursor", raise_interrupt)
            task.add({}, id="a")
        task.add({}, id="b")
        assert error.traceback and list(task.state.items) == ["b"]


_INTERRUPT_SCRIPT = """
import signal
from atmem_sdk import Memory

signal.signal(signal.SIGALRM, signal.default_int_handler)
task = Memory(":memory:").task("t")
for n in range(3000):
    try:
        signal.setitimer(signal.ITIMER_REAL, (20 + n % 97) / 1e6)
        for _ in range(100_000):
            task.state
    except KeyboardInterrupt:
        task.state
"""


def test_ctrl_c_never_causes_a_deadlock():
    subprocess.run([sys.executable, "-c", _INTERRUPT_SCRIPT], check=True, timeout=60)


def test_delete_during_a_long_read_does_not_block_writers(tmp_path, caplog):
    path = tmp_path / "tasks.db"
    with Memory(path) as memory, closing(sqlite3.connect(path)) as reader:
        memory.task("old").add({}, id="a")
        active_task = memory.task("live")
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM atmem_log").fetchall()
        delete_thread = threading.Thread(target=memory.delete, args=["old"])
        delete_thread.start()
        start_time = time.monotonic()
        while delete_thread.is_alive():
            active_task.add({}, id=str(time.monotonic()))
            time.sleep(0.05)
        assert time.monotonic() - start_time < 20, "it waited out the timeout of 30 seconds"
        assert "hold the deleted rows" in caplog.text
        with memory._database.transaction() as connection:
            assert connection.scalar(sa.text("PRAGMA busy_timeout")) == 30_000
