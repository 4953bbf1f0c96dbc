"""Worker processes for test_processes.py. Each appends its acknowledged writes to a file."""

import multiprocessing
import random
import sys
import time

from atmem_sdk import Memory


def run_worker(db, acknowledgement_path, item_count, barrier=None):
    if barrier:
        barrier.wait()
    with Memory(db) as memory, open(acknowledgement_path, "a", buffering=1) as output:  # noqa: PTH123
        task = memory.task("shared", goal="Drain")
        task.add_many([{"n": n} for n in range(item_count)], id_field="n")
        while True:
            while item := task.claim(lease=0.05):
                output.write(f"claimed {item.id}\n")
                task.finish(item.id)
                output.write(f"finished {item.id}\n")
            if barrier:
                return
            new_ids = [f"{task.run}-{task.state.version}-{n}" for n in range(20)]
            task.add_many([{"n": id} for id in new_ids], id_field="n")
            output.write(f"added {new_ids[-1]}\n")


def start_worker(*arguments):
    process = multiprocessing.get_context("fork").Process(
        target=run_worker, args=arguments, daemon=True
    )
    process.start()
    return process


def drain_task(db, acknowledgement_path):
    barrier = multiprocessing.get_context("fork").Barrier(8)
    for process in [start_worker(db, acknowledgement_path, 2_000, barrier) for _ in range(8)]:
        process.join()
        assert process.exitcode == 0


def kill_workers(db, acknowledgement_path):
    import alembic.command  # noqa: F401  Loaded once here, so that kills interrupt the SDK.
    import psycopg  # noqa: F401

    rng = random.Random(0)
    processes = [start_worker(db, acknowledgement_path, 20) for _ in range(2)]
    for index in range(120):
        time.sleep(rng.uniform(0, 0.2))
        process = processes.pop(rng.randrange(len(processes)))
        process.kill()
        process.join()
        assert process.exitcode == -9
        if index < 118:
            processes.append(start_worker(db, acknowledgement_path, 20))


if __name__ == "__main__":
    {"drain": drain_task, "kill": kill_workers}[sys.argv[1]](*sys.argv[2:])
