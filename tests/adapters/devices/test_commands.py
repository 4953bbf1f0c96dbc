import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from atmem_adapters.android_world import AndroidWorld
from atmem_adapters.mobile_world import MobileWorld
from atmem_datascope.environment import open_environment
from atmem_datascope.evaluation import command as evaluation
from atmem_datascope.reference import open_policy
from atmem_sdk import AtmemError, Memory
from atmem_sdk.agent import Action, EpisodeSettings, run_episode, write_reply
from atmem_sdk.cli import run
from atmem_trainers.synthesis import Dataset
from atmem_trainers.synthesis import command as synthesis

TASK = "SmsDavidTodoToTasks"
DONE = write_reply(None, "Done.", Action("status", goal_status="complete"))


@pytest.fixture
def model_options(chat_endpoint):
    """Options for an endpoint that replays the reference policy's reply to each prompt."""
    phone, replies_by_prompt = open_environment(f"{TASK}:V1", seed=0), {}
    for step in run_episode(
        phone, open_policy(phone, EpisodeSettings()), Memory(":memory:").task("t")
    ).steps:
        replies_by_prompt[step.prompt.messages()[1]["content"]] = step.reply.text
    server = chat_endpoint(lambda request: replies_by_prompt.get(request["text"], DONE))
    return "--model", "m", "--base-url", server.url, "--json"


@pytest.fixture
def invoke_command(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def invoke_command(command, *arguments):
        result = CliRunner().invoke(command.app, arguments, catch_exceptions=False)
        return json.loads(result.stdout)

    return invoke_command


def test_run_works_on_mobile_world(start_emulators, invoke_command, model_options):
    start_emulators(MobileWorld)
    assert invoke_command(run, "--env", f"mobile-world:{TASK}", *model_options)["success"]


def test_eval_runs_more_workers_than_there_are_devices(
    start_emulators, invoke_command, model_options
):
    devices = start_emulators(AndroidWorld, 2)
    options = "--env", f"android-world:{TASK}", "--seeds", "5", "--sees", "screenshot"
    summary = invoke_command(evaluation, *options, *model_options)
    assert (summary["episodes"], summary["sr"], summary["endings"]) == (5, 0, {"done": 5})
    assert sum(device.calls.count("POST /task/tear_down") for device in devices) == 5


def test_synth_keeps_verified_episodes(start_emulators, invoke_command, model_options):
    start_emulators(MobileWorld, 2)
    options = "--env", f"mobile-world:{TASK}", "--out", "data", "--episodes", "3"
    assert invoke_command(synthesis, *options, *model_options)["added"] == 3
    assert {episode.template for episode in Dataset("data").episodes("train")} == {options[1]}


def test_each_parallel_rollout_locks_one_device(start_emulators):
    from atmem_trainers.rl.environments import create_environment_factory

    devices = start_emulators(AndroidWorld, 2)
    with pytest.raises(AtmemError, match="3 episodes at once.* has 2"):
        create_environment_factory([f"android-world:{TASK}"], parallel_count=3)
    open_world = create_environment_factory([f"android-world:{TASK}"], parallel_count=2)
    environments = [open_world(2**30), open_world(2**30)]
    assert all(device.phone for device in devices)
    assert (
        environments[0].goal == environments[1].goal
        and environments[0].identity != environments[1].identity
    )
    for environment in environments:
        environment.close()


def test_example_scores_every_task(start_emulators, chat_endpoint, tmp_path):
    start_emulators(AndroidWorld, 2)
    example = Path(__file__).parents[3] / "examples/android_benchmark.py"
    command = [sys.executable, example, "android-world", "m", chat_endpoint(lambda _: DONE).url]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout == "delta: 0% of 1 tasks\nnone: 0% of 1 tasks\n"
