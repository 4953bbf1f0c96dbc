"""The commands, and what happens when an instance or the database goes away."""

import json
import re
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg

from atmem_sdk import Memory


def test_the_first_start_prints_a_link_that_works_and_logs_no_token(launch, connect, tmp_path):
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE}
    first = launch("serve", **options)
    secret = re.fullmatch(r"http://127\.0\.0\.1:\d+/#token=(\S+)", first.link)[1]
    api = connect(first.url, secret)
    assert "<html" in api.get("/").text
    api.call("PUT")
    api.close()
    first.send_signal(signal.SIGTERM)
    assert secret not in "".join(first.communicate())
    assert not any(secret.encode() in file.read_bytes() for file in tmp_path.iterdir())
    second = launch("serve", **options)
    assert second.link == f"{second.url}/"
    assert connect(second.url, secret).read()["name"] == "t"


def test_tokens_are_created_listed_and_revoked(cli, tmp_path):
    secret = cli("tokens", "create", "ana", "--namespace", "one", "--read-only").stdout.strip()
    assert "already" in cli("tokens", "create", "ana", "--namespace", "one", status=1).stderr
    [listed] = json.loads(cli("tokens", "list", "--json").stdout)
    assert (listed["namespace"], listed["name"], listed["read_only"]) == ("one", "ana", True)
    assert "no token named 'ana'" in cli("tokens", "revoke", "ana", status=1).stderr
    with Memory(tmp_path / "tasks.db") as memory:
        assert memory.find_token(secret).name == "ana"
        cli("tokens", "revoke", "ana", "--namespace", "one")
        assert memory.find_token(secret) is None


def test_without_its_database_an_instance_is_live_but_not_ready(postgres, postgres_db, client_of):
    name = postgres_db.rpartition("/")[2]
    with (
        Memory(postgres_db, timeout=0.1) as memory,
        psycopg.connect(f"{postgres}/postgres", autocommit=True) as admin,
    ):
        api = client_of(memory)
        for allowed, status in ((False, 503), (True, 200)):
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {allowed}")
            ending = (
                "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = %s"
            )
            admin.execute(ending, [name])
            answers = [api.get(path) for path in ("/health/ready", "/health/live")]
            assert [answer.status_code for answer in answers] == [status, 200]
            assert name not in answers[0].text
        assert api.get("/v1/tasks").is_success


def test_with_one_of_two_instances_killed_nothing_is_lost_or_applied_twice(
    db, memory, launch, connect
):
    task, secret = memory.task("t"), memory.create_token("workers")
    task.add_many([{"n": n} for n in range(160)], id_field="n")
    doomed, survivor = (launch("serve", "--db", db) for _ in range(2))
    paid, retried, killing = [], [], threading.Lock()

    def work(worker):
        apis = [connect(server.url, secret) for server in (doomed, survivor)]

        def write(number, path, body):
            options = {"run": f"w{worker}", "key": f"{worker}-{number}-{path}"}
            try:
                answer = apis[(worker + number) % 2].write(path, body, **options)
            except httpx.TransportError as error:
                retried.append(type(error))
                answer = apis[1].write(path, body, **options)
            if number % 3 == 0:  # As if the answer had been lost, which a kill does only by chance.
                assert apis[1].write(path, body, **options) == answer
            return answer

        for number in range(200):
            if not (item := write(number, "claim", {})["item"]):
                return
            paid.append(item["id"])
            write(number, "finish", {"id": item["id"]})
            if len(paid) >= 80 and killing.acquire(blocking=False):
                doomed.kill()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert retried
    assert Counter(paid) == Counter(list(task.state.items))
    updates = [entry.update for entry in task.history(1)]
    assert Counter(update.claim.id for update in updates if update.claim) == Counter(paid)
    assert Counter(id for update in updates for id in update.finish) == Counter(paid)
