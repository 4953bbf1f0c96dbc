import os
import sys
from pathlib import Path

import pytest

from atmem_sdk.agent import open_environment
from atmem_trainers import distributed
from atmem_trainers.errors import TrainingError
from atmem_trainers.rl.environments import create_environment_factory
from atmem_trainers.training.output_directory import lock_output_directory


def test_every_rank_rejects_a_locked_or_unshared_directory(run_script, tmp_path):
    with lock_output_directory(tmp_path / "taken"):
        assert run_script(__file__, tmp_path, ranks=2) == [0, 0]
    assert not list(tmp_path.rglob(".probe-*"))


def open_pooled_environment(lock_directory, **_):
    environment = open_environment("datascope:WriteNote:V1")
    environment.pool_locks = Path(lock_directory)
    return environment


if __name__ == "__main__":
    shared_directory = Path(sys.argv[1])
    # A relative path now simulates a directory on each node's local disk.
    (node_directory := shared_directory / f"node-{distributed.get_rank()}").mkdir()
    os.chdir(node_directory)
    with lock_output_directory(shared_directory / "free"):
        create_environment_factory(
            [f"test_output_directory:open_pooled_environment:{shared_directory}"]
        )
    with (
        pytest.raises(TrainingError, match="Another run"),
        lock_output_directory(shared_directory / "taken"),
    ):
        pass
    with (
        pytest.raises(TrainingError, match="that all nodes share"),
        lock_output_directory(Path("run")),
    ):
        pass
    with pytest.raises(TrainingError, match="Set ATMEM_DEVICE_LOCKS"):
        create_environment_factory(["test_output_directory:open_pooled_environment:locks"])
