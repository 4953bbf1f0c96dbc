"""The multi-node recipe, run on the loopback interface."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from button_servers import ButtonServer
from fake_vllm_server import FakeVllmServer
from safetensors.torch import load_file
from torch.testing import assert_close

import atmem_sdk
from atmem_trainers.config import read_config
from atmem_trainers.rl.config import StrGrpoConfig
from atmem_trainers.rl.loop import train_str_grpo
from atmem_trainers.rl.rollouts import derive_seed

# In its first iteration the first rank's episodes end after one step, with nothing to train on.
SEED = 4
CONFIG = """
seed = {seed}
output = "{output}"
environments = ["button_servers:open_world:press"]
iterations = 3
model.name = "{model}"
optimizer.learning_rate = 1e-3
rollouts = {{ groups = 4, group_size = 4, parallel = 2, max_reply_tokens = 40 }}
vllm.urls = {urls}
"""


@pytest.fixture
def devices(monkeypatch, tmp_path):
    """Five device servers, of which the first is unhealthy."""
    with ExitStack() as stack:
        servers = [stack.enter_context(closing(ButtonServer(n > 0))) for n in range(5)]
        monkeypatch.setenv("BUTTON_URLS", ",".join(server.url for server in servers))
        monkeypatch.setenv("ATMEM_DEVICE_LOCKS", str(tmp_path / "locks"))
        yield servers


@pytest.fixture
def vllm_servers(finetuned_model):
    with (
        closing(FakeVllmServer(finetuned_model)) as first_iteration_seeds,
        closing(FakeVllmServer(finetuned_model)) as second,
    ):
        yield first_iteration_seeds, second


@pytest.fixture
def launch_nodes(monkeypatch, tmp_path, free_port):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")

    def run_torchrun(config):
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--rdzv-id=rl"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port}"]
        command += ["--local-addr=127.0.0.1", "--max-restarts=1"]
        command += ["-m", "atmem_sdk", "train", "str-grpo", config]
        nodes = [subprocess.Popen(command) for _ in range(2)]
        try:
            return [node.wait(600) for node in nodes]
        finally:
            for node in nodes:
                node.terminate()

    return run_torchrun


def read_metrics(output):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def test_two_nodes_stop_when_a_rank_dies_and_resume_to_the_uninterrupted_result(
    launch_nodes, run_script, devices, vllm_servers, finetuned_model
):
    for name in ("nodes", "alone"):
        urls = json.dumps([server.url for server in vllm_servers])
        config = CONFIG.format(seed=SEED, output=name, model=finetuned_model, urls=urls)
        Path(f"{name}.toml").write_text(config)
    # Rank 1 runs the last group. Rank 0, which has the directory lock, runs the first.
    for iteration, group in ((2, 3), (3, 0)):
        Path(f"kill-{derive_seed(SEED, iteration, group)}").touch()

    command = Path(atmem_sdk.__file__).with_name("__main__.py"), "train", "str-grpo", "nodes.toml"
    assert run_script(*command, ranks=2, env=dict(os.environ)) == [1, -signal.SIGKILL]
    assert len(read_metrics("nodes")) == 1
    assert launch_nodes("nodes.toml") == [0, 0]
    assert not list(Path().glob("kill-*"))

    first_iteration_seeds = {derive_seed(SEED, 1, group) for group in range(4)}
    steps = Counter(
        rank
        for device in devices
        for rank, seed in device.observations
        if seed in first_iteration_seeds
    )
    assert 0 < steps["0"] < steps["1"]
    assert all(device.observations for device in devices[1:])
    assert all("/inference/v1/generate" in server.get_request_paths() for server in vllm_servers)

    single_process_model = train_str_grpo(read_config(Path("alone.toml"), StrGrpoConfig))
    actual, expected = (
        load_file(f / "model.safetensors") for f in (Path("nodes/model"), single_process_model)
    )
    assert_close(actual, expected, atol=1e-4, rtol=0)
    for distributed_row, single_row in zip(
        read_metrics("nodes"), read_metrics("alone"), strict=True
    ):
        assert distributed_row["episodes/left_out"] == 0
        assert distributed_row["train/mismatch"] < 1e-4
        for name in ("success/on", "success/off", "episodes/steps", "train/grad_norm"):
            assert distributed_row[name] == pytest.approx(single_row[name], rel=1e-3)
