import multiprocessing
import shutil
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from atmem_sdk import Memory


@pytest.fixture
def run_workers(db, tmp_path):
    def run(job):
        acknowledgement_path, acknowledged = tmp_path / "acknowledged", defaultdict(list)
        script = Path(__file__).with_name("workers.py")
        subprocess.run(
            [sys.executable, script, job, db, acknowledgement_path], check=True, timeout=300
        )
        for line in acknowledgement_path.read_text().splitlines():
            event, id = line.split()
            acknowledged[event].append(id)
        return acknowledged

    return run


def test_eight_processes_open_a_new_database_together_and_handle_each_item_once(db, run_workers):
    acknowledged = run_workers("drain")
    expected_ids = sorted(map(str, range(2_000)))
    assert sorted(acknowledged["claimed"]) == sorted(acknowledged["finished"]) == expected_ids
    with Memory(db) as memory:
        task = memory.task("shared")
        assert task.state.counts.finished == 2_000
        assert len({entry.run for entry in task.history()}) > 1


def test_sigkill_loses_no_acknowledged_write_and_duplicates_no_claim(db, run_workers):
    acknowledged = run_workers("kill")
    with Memory(db) as memory:
        task = memory.task("shared")
        items, history, in_doubt = task.state.items, task.history(), task.in_doubt()
    claims = [entry.update.claim.id for entry in history if entry.update.claim]
    assert len(claims) == len(set(claims))
    assert len(acknowledged["claimed"]) == len(set(acknowledged["claimed"])) > 100
    assert set(acknowledged["claimed"]) <= set(claims)
    assert all(items[id].status == "finished" for id in acknowledged["finished"])
    assert all(id in items for id in acknowledged["added"])
    assert in_doubt, "no kill fell between a claim and its finish"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_handle_survives_forks_while_other_threads_write(memory):
    task, stop = memory.task("t"), threading.Event()

    def add(id):
        task.add({}, id=id)
        assert id in memory.task("t").state.items

    def add_until_stopped(name):
        count = 0
        while not stop.wait(0.001):
            add(f"{name} {(count := count + 1)}")
        return count

    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(add_until_stopped, name) for name in "ab"]
        fork = multiprocessing.get_context("fork").Process
        children = [fork(target=add, args=[str(n)], daemon=True) for n in range(12)]
        for child in children:
            child.start()
            time.sleep(0.003)
        stop.set()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * 12
    assert task.state.version == len(task.state.items) == 12 + sum(t.result() for t in threads)


def test_a_full_disk_loses_no_write_and_the_handle_recovers(tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("A small disk needs Linux's mount namespaces")
    script = 'mount -t tmpfs -o size=8m small "$2" && exec "$0" "$@"'
    program = Path(__file__).with_name("full_disk.py")
    subprocess.run([*isolated, script, sys.executable, program, tmp_path], check=True)
