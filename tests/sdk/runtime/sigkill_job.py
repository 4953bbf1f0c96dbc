"""Pays a task's items with a flaky tool, in forked workers that SIGKILL ends at random moments.

Usage: sigkill_job.py DATABASE_URL EFFECTS_PATH HAS_VERIFY

With `verify`, one worker process runs at a time, so a lease that lapses on a loaded machine cannot
make a live call look dead. Without it nothing is retried after a lapse, and two run at once.
"""

import logging
import os
import random
import signal
import sys
import threading
import time
import traceback
from itertools import count
from pathlib import Path

from atmem_sdk import AgentHandler, Item, Memory, RetryableItemError, RetryPolicy

ITEM_COUNT, KILL_COUNT = 1_000, 100
MAX_CALLS_PER_WORKER = 9  # So items remain for every worker that is killed.
LEASE_SECONDS = 0.05


def kill_after(delay_seconds):
    time.sleep(delay_seconds)
    os.kill(os.getpid(), signal.SIGKILL)


def run_worker(database_url, effects_path, has_verify, seed):
    """The last worker has the seed None, and is not killed."""
    rng, call_numbers = random.Random(seed), count(1)
    trigger_number, kill_delay_seconds = rng.randint(1, 6), rng.uniform(0, 0.004)
    effects_file = os.open(effects_path, os.O_WRONLY | os.O_APPEND)
    sys.setswitchinterval(1e-5)  # The killing thread then also interrupts pure Python.

    def pay(item: Item):
        if seed is not None:
            if (call_number := next(call_numbers)) == trigger_number:
                threading.Thread(target=kill_after, args=[kill_delay_seconds]).start()
            if call_number > MAX_CALLS_PER_WORKER:
                kill_after(0)
        fault = rng.random()
        time.sleep(rng.uniform(0, 0.001))
        if fault < 0.1:
            raise RetryableItemError("rate limited")
        if fault < 0.13:
            raise TimeoutError("the request was lost")
        os.write(effects_file, f"{item.id}\n".encode())
        time.sleep(rng.uniform(0, 0.001))
        if fault < 0.16:
            raise TimeoutError("the reply was lost")

    def is_paid(item):
        return item.id in effects_path.read_text().split()

    with Memory(database_url, sync=False) as memory:
        task = memory.task("invoices")
        options = {"lease_seconds": LEASE_SECONDS, "verify": is_paid if has_verify else None}
        tool = task.bind_tool(pay, id_argument="id", **options)
        handlers = [
            AgentHandler(
                lambda conversation: [tool(i.id) for i in conversation.items], batch_size=2
            ),
            lambda item: tool(item.id),
        ]
        handler = handlers[(seed or 0) % 2]
        task.run_items(handler, max_concurrency=2, max_consecutive_errors=1_000, **options)


def fork_worker(*arguments):
    if os.fork() == 0:
        try:
            run_worker(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


def main(database_url, effects_path, has_verify):
    with Memory(database_url, sync=False) as memory:  # This also imports what the workers need.
        task = memory.task("invoices", retry_policy=RetryPolicy(100, 0.001, 0.01))
        task.add_many([{"id": index} for index in range(ITEM_COUNT)], id_field="id")
    logging.disable(logging.WARNING)
    process_count = 1 if has_verify else 2
    for index in range(KILL_COUNT + process_count):
        if index >= process_count:
            assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
        if index < KILL_COUNT:
            fork_worker(database_url, effects_path, has_verify, index)
    fork_worker(database_url, effects_path, has_verify, None)
    assert os.wait()[1] == 0


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "True")
