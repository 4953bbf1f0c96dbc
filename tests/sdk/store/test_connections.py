"""Connection failures on Postgres: no write is lost or applied twice."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa
import tenacity
from benchmarks import postgres as postgres_server

from atmem_sdk import Memory, StoreError
from atmem_sdk.store import replica


def build_rows(count):
    return [{"n": n} for n in range(count)]


def drain_task(url, claimed):
    with Memory(url) as memory:
        task = memory.task("t")
        while item := task.claim():
            claimed.append(item.id)
            task.finish(item.id)


def assert_each_handled_once(url, claimed, count):
    assert sorted(map(int, claimed)) == list(range(count))
    with Memory(url) as memory:
        state = memory.task("t").state
    assert (state.counts.finished, state.version) == (count, 1 + 2 * count)


def test_workers_survive_server_crashes_and_restarts(postgres):
    claimed = []
    with postgres_server.run_controlled_server() as (server, pg_ctl), ThreadPoolExecutor(4) as pool:
        url = f"{server}/postgres"
        with Memory(url) as memory:
            memory.task("t").add_many(build_rows(1_200), id_field="n")
            workers = [pool.submit(drain_task, url, claimed) for _ in range(4)]
            while len({entry.run for entry in memory.task("t").history()}) < 5:
                time.sleep(0.01)
        for mode in ("immediate", "fast", "immediate"):
            before = len(claimed)
            while len(claimed) < before + 20 and not all(worker.done() for worker in workers):
                time.sleep(0.002)
            assert len(claimed) < 1_200, "the work ended before the restart"
            pg_ctl("restart", "-m", mode)
        for worker in workers:
            worker.result()
        assert_each_handled_once(url, claimed, 1_200)


class FaultyProxy:
    """A TCP proxy to Postgres that closes the connection instead of one chosen response."""

    def __init__(self, url):
        self.server = sa.make_url(url)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = self.server.set(port=self.listener.getsockname()[1])
        self.responses_until_failure, self.is_refusing = None, False
        threading.Thread(target=self.accept_connections, daemon=True).start()

    def accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                if self.is_refusing:
                    client.close()
                    continue
                server = socket.create_connection(("127.0.0.1", self.server.port))
                for arguments in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self.forward_bytes, args=arguments, daemon=True).start()

    def forward_bytes(self, source, sink, is_response):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError), source:
            while (data := source.recv(2**16)) and not self.is_refusing:
                if is_response and self.responses_until_failure is not None:
                    self.responses_until_failure = self.responses_until_failure - 1 or None
                    if self.responses_until_failure is None:
                        break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(postgres_db):
    proxy = FaultyProxy(postgres_db)
    with proxy.listener:
        yield proxy


def claim_item(memory, task):
    assert task.claim().id == "0"
    assert task.state.version == 2


def claim_item_with_lock(memory, task):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replica, "_MAX_OPTIMISTIC_ATTEMPTS", 0)
        claim_item(memory, task)


def fork_task(memory, task):
    assert task.fork("copy").history() == task.history()


def restore_task(memory, task):
    assert memory.restore(task.export(), name="copy").history() == task.history()


def delete_task(memory, task):
    memory.delete("t")
    assert memory.tasks() == []


def record_tool_call(memory, task):
    task.pause_tool_call(task.record_tool_call("call"))
    assert task.record_tool_call("call").attempt == 1
    assert task.record_tool_call("call") is None


def assign_request(memory, task):
    assert memory.assign_request("t", ["message", "step"], 2) == 2
    assert [record.sequence for record in memory.list_requests("t")] == [2, 1]


@pytest.mark.parametrize(
    "call",
    [
        claim_item,
        claim_item_with_lock,
        fork_task,
        restore_task,
        delete_task,
        record_tool_call,
        assign_request,
    ],
)
def test_a_call_takes_effect_once_if_any_response_is_lost(proxy, call):
    """One of the lost responses is that of the COMMIT."""
    with Memory(proxy.url) as root:
        for response_number in itertools.count(1):
            memory = root.in_namespace(str(response_number))
            task = memory.task("t")
            task.add_many(build_rows(2), id_field="n")
            proxy.responses_until_failure = response_number
            call(memory, task)
            if proxy.responses_until_failure:
                break
    assert response_number > 2


def test_an_unreachable_server_raises_after_the_timeout(proxy):
    with Memory(proxy.url, timeout=0.3) as memory:
        task = memory.task("t")
        proxy.is_refusing = True
        with pytest.raises(StoreError, match="Cannot use the database"):
            task.add({}, id="a")
        with pytest.raises(StoreError):
            memory.check_connection()
        proxy.is_refusing = False
        task.add({}, id="a")
        assert task.state.version == 1


def test_idle_connections_that_were_dropped_are_replaced(postgres_db):
    with Memory(postgres_db) as memory, psycopg.connect(postgres_db, autocommit=True) as admin:
        task = memory.task("t")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: memory.task(str(n)), range(64)))
        for call in (lambda: task.add({}, id="a"), lambda: task.fork("f"), memory.check_connection):
            assert admin.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                "WHERE datname = current_database() AND pid <> pg_backend_pid()"
            ).fetchall()
            call()
        assert list(memory.task("f").state.items) == ["a"]


def test_a_blocked_worker_loses_the_task_lock(postgres_db):
    locked, resumed = threading.Event(), threading.Event()
    with Memory(postgres_db, timeout=1) as memory, ThreadPoolExecutor() as pool:
        log = memory.task("t")._replica.log
        blocked_worker = pool.submit(log.run_locked, lambda _: (locked.set(), resumed.wait(60)))
        locked.wait()
        memory.task("t").add({}, id="a")
        assert not blocked_worker.done()
        resumed.set()


@pytest.fixture
def pgbouncer_url(postgres_db, free_port):
    """The database behind PgBouncer in transaction mode, with a pool of two sessions."""
    program = shutil.which("pgbouncer", path=f"/usr/sbin{os.pathsep}{os.environ['PATH']}")
    if not program:
        pytest.skip("PgBouncer is not installed")
    direct_url = sa.make_url(postgres_db)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        Path(directory, "settings.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={direct_url.port} user=postgres\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {free_port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
            "server_round_robin = 1\n"
        )
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen([program, "-q", "settings.ini"], cwd=directory, user=user) as pooler:
            wait = {"wait": tenacity.wait_fixed(0.05), "stop": tenacity.stop_after_delay(30)}
            tenacity.Retrying(**wait)(socket.create_connection, ("127.0.0.1", free_port)).close()
            yield direct_url.set(port=free_port)
            pooler.kill()


def test_everything_works_through_pgbouncer_in_transaction_mode(pgbouncer_url):
    claimed = []
    with Memory(pgbouncer_url) as memory, ThreadPoolExecutor(6) as pool:
        task = memory.task("t")
        task.add_many(build_rows(300), id_field="n")
        list(pool.map(drain_task, [pgbouncer_url] * 6, [claimed] * 6))
        assert memory.restore(task.fork("f").export(), name="r").state == task.state
        memory.delete("f")
    assert_each_handled_once(pgbouncer_url, claimed, 300)


def test_unsynced_commits_are_switched_off_or_refused_behind_a_pooler(postgres_db, pgbouncer_url):
    with psycopg.connect(postgres_db, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {pgbouncer_url.database} SET synchronous_commit = off")
    with Memory(postgres_db) as memory:
        query = "SELECT current_setting('synchronous_commit')"
        assert memory._database.execute(query, {}).rows == [("on",)]
    with pytest.raises(StoreError, match="would not be durable"):
        Memory(pgbouncer_url)
    Memory(pgbouncer_url, sync=False).close()


@pytest.mark.parametrize("skew_seconds", [3_600, -3_600])
def test_leases_follow_the_server_s_clock(postgres_db, monkeypatch, skew_seconds):
    def open_memory(skew):
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + skew)
        return Memory(postgres_db)

    with open_memory(skew_seconds) as memory:
        memory.task("t").add_many(build_rows(2), id_field="n")
        memory.task("t").claim(lease=300)
        memory.task("t").claim(lease=0.01)
    time.sleep(0.5)
    with open_memory(-skew_seconds) as memory:
        assert [item.id for item in memory.task("t").in_doubt()] == ["1"]
