import atexit
import os
import subprocess
import sys
import time
from pathlib import Path


def test_ranks_exit_with_their_own_status_when_gloo_threads_are_delayed(free_port):
    launch_variables = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port),
    }
    launch_variables |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | launch_variables | {"RANK": n, "LOCAL_RANK": n},
        )
        for n in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 1]
    finally:
        for rank in ranks:
            rank.kill()


def hold_gil_until_exit():
    sys.setswitchinterval(60)
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        pass


def deprioritize_gloo_threads(cpu):
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cpu})
        if (thread / "comm").read_text().startswith("pt_gloo_runloop"):
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


if __name__ == "__main__":
    atexit.register(hold_gil_until_exit)
    import torch.distributed as dist

    from atmem_trainers import distributed

    distributed.wait_for_all_ranks()
    # Keep references to the groups, as sharded weights and a traceback do.
    retained_groups = dist.group.WORLD, distributed._get_gloo_group()
    deprioritize_gloo_threads(sorted(os.sched_getaffinity(0))[-distributed.get_rank()])
    dist.all_gather_object([None, None], None)
    sys.exit(distributed.get_rank())
