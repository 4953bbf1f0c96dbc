import json
import shutil
from pathlib import Path

import pytest
import typer

from atmem_sdk import Memory
from atmem_sdk.agent import ObservationConfig
from atmem_sdk.cli.agent_options import ModelOptions

RUN_COMMAND = (
    "run",
    "--env",
    "datascope:FilesDatedReimburseTxtToExpense:V1",
    "--task",
    "t",
    "--json",
)
REFERENCE_COMMAND = *RUN_COMMAND, "--policy", "reference"


def test_run_resumes_in_a_persistent_environment(cli, db):
    first = json.loads(
        cli(*REFERENCE_COMMAND, "--db", db, "--max-steps", 11, "--check", status=3).stdout
    )
    assert (first["ending"], first["score"]) == ("step_limit", 0)
    second = cli(*REFERENCE_COMMAND, "--db", db, "--check")
    assert "Resuming" in second.stderr
    assert json.loads(second.stdout)["success"]


def test_a_complete_task_is_not_done_twice_and_keeps_its_record(cli, tmp_path):
    cli(*REFERENCE_COMMAND, "--record", "run.json")
    first = (tmp_path / "run.json").read_bytes()
    assert "is complete" in cli(*REFERENCE_COMMAND, "--record", "run.json", status=1).stderr
    assert (tmp_path / "run.json").read_bytes() == first


def test_a_failed_item_is_reported_and_fails_the_check(cli, chat_endpoint, tmp_path):
    with Memory(tmp_path / "tasks.db") as memory:
        task = memory.task("t")
        task.update({"add": [{"id": "a", "values": {}}], "fail": [{"id": "a", "error": "closed"}]})
        task.fork("text")
    stop = 'Action: {"action_type": "status", "goal_status": "complete"}'
    model = "--model", "m", "--base-url", chat_endpoint(stop).url
    result = json.loads(cli(*RUN_COMMAND, *model, "--check", status=3).stdout)
    assert (result["outcome"], result["failed"]) == ("some_failed", {"a": "closed"})
    assert "Failed a: closed" in cli(*RUN_COMMAND[:3], "--task", "text", *model).stdout


def test_resume_error_names_the_task(cli):
    cli(*REFERENCE_COMMAND, "--max-steps", 1)
    assert (
        "Cannot resume the task 't'"
        in cli(*REFERENCE_COMMAND, "--worlds", "elsewhere", status=1).stderr
    )


def test_model_directory_config_is_applied_and_the_trajectory_is_recorded(
    cli, chat_endpoint, tmp_path
):
    (tmp_path / "tuned").mkdir()
    serving_config = {"format": 1, "sight": {"screenshot": True, "coordinates": "thousandths"}}
    (tmp_path / "tuned/atmem.json").write_text(json.dumps(serving_config))
    endpoint = chat_endpoint('Action: {"action_type": "click", "x": 500, "y": 500}')
    model = "--model", "tuned", "--base-url", endpoint.url, "--max-steps", 1, "--memory", "off"
    cli(*RUN_COMMAND, *model, "--record", "run.json", env={"OPENAI_API_KEY": "k"})
    [request] = endpoint.requests
    assert request["key"] == "Bearer k"
    assert request["body"]["messages"][1]["content"][1]["type"] == "image_url"
    [step] = json.loads((tmp_path / "run.json").read_text())["trajectory"]["steps"]
    assert step["action"] == {"action_type": "click", "x": 360, "y": 800}
    assert not (tmp_path / "tasks.db").exists()


def test_failed_run_keeps_an_existing_record_file(cli, chat_endpoint, tmp_path):
    (tmp_path / "run.json").write_text("earlier")
    endpoint = chat_endpoint((401, {}, "no"))
    failed = cli(
        *RUN_COMMAND, "--model", "m", "--base-url", endpoint.url, "--record", "run.json", status=1
    )
    assert "answered 401" in failed.stderr
    assert (tmp_path / "run.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--env", "nope", "--policy", "reference"), "none of the installed environments"),
        (("--env", "miniwob:social-media-al", "--policy", "reference"), "Try social-media-all"),
        ((*RUN_COMMAND[1:], "--policy", "nope"), "none of the installed policies"),
    ],
)
def test_unknown_name_prints_one_line_and_creates_no_task(cli, tmp_path, arguments, cause):
    [line] = cli("run", *arguments, status=1).stderr.splitlines()
    assert cause in line
    with Memory(tmp_path / "tasks.db") as memory:
        assert memory.tasks() == []


def test_model_option_is_refused_with_a_scripted_policy(cli):
    assert "cannot use --sees" in cli(*REFERENCE_COMMAND, "--sees", "screenshot", status=2).stderr


def test_reset_environment_is_refused_before_resuming(cli, tmp_path):
    shutil.copy(Path(__file__).parents[3] / "examples/orders.py", tmp_path)
    command = "run", "--env", "orders:Orders", "--policy", "orders:Teacher", "--check"
    cli(*command)
    [line] = cli(*command, status=1).stderr.splitlines()
    assert "Use another --task" in line


def test_model_directory_requires_a_base_url(tmp_path):
    (tmp_path / "atmem.json").write_text("{}")
    with pytest.raises(typer.BadParameter, match="transformers serve"):
        ModelOptions(model=str(tmp_path)).create_policy(ObservationConfig())
