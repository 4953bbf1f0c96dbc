import json
import signal
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

from atmem_datascope.evaluation.command import app

DONE_REPLY = 'Reason: Done.\nAction: {"action_type": "status", "goal_status": "complete"}'
WAIT_REPLY = 'Reason: Wait.\nAction: {"action_type": "wait"}'
FAMILY_ARGUMENTS = "--family", "SmsDavidTodoToTasks"


def test_the_reference_policy_passes_the_whole_suite(cli, tmp_path):
    command = "eval", "--suite", "datascope", "--policy", "reference", "--memory", "on", "--json"
    result = json.loads(cli(*command, "--seed", 7).stdout)
    assert [result[name] for name in ("sr", "s_prog", "s_scope", "episodes")] == [1, 1, 1, 96]
    assert [level["episodes"] for level in result["levels"].values()] == [32, 32, 32]
    assert (tmp_path / result["report"]).is_file()


@pytest.mark.parametrize(
    ("tasks", "seeds"),
    [
        (FAMILY_ARGUMENTS, {0, 1}),
        (("--family", "AddTask"), {900_000, 900_001}),
        (("--env", "datascope:examples.custom_family.WATERING:V1"), {900_000, 900_001}),
        (("--family", "AddTask", "--seed", 0), {0, 1}),
    ],
)
def test_trainable_recipes_default_to_held_out_seeds(tmp_path, tasks, seeds):
    command = "--policy", "reference", "--seeds", 2, "--out", tmp_path, *tasks
    assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0
    assert {json.loads(path.read_text())["seed"] for path in tmp_path.glob("episodes/*")} == seeds


def test_memory_off_selects_the_none_condition(cli):
    completed = cli("eval", "--policy", "reference", *FAMILY_ARGUMENTS, "--memory", "off", "--json")
    result = json.loads(completed.stdout)
    assert (result["condition"], result["tasks_using_memory"], result["episodes"]) == ("none", 0, 3)


def test_a_model_is_compared_under_every_condition_and_its_key_is_not_stored(
    cli, chat_endpoint, tmp_path
):
    server = chat_endpoint(lambda _: DONE_REPLY)
    model = "--model", "m", "--base-url", server.url.replace("//", "//me:hunter22@")
    completed = cli(
        "eval", *model, *FAMILY_ARGUMENTS, "--compare", env={"OPENAI_API_KEY": "hunter22"}
    )
    assert "delta minus" in completed.stdout and "notes " in completed.stdout
    assert (
        len(server.requests) == 18 and len({request["system"] for request in server.requests}) == 4
    )
    assert not any(
        b"hunter22" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


def test_rerun_retries_endpoint_failures_and_restarts_after_completion(cli, chat_endpoint):
    answers = iter([DONE_REPLY, 400])
    server = chat_endpoint(lambda _: next(answers, DONE_REPLY))
    command = "eval", "--model", "m", "--base-url", server.url, *FAMILY_ARGUMENTS, "--json"
    first = json.loads(cli(*command, status=1).stdout)
    assert (first["episodes"], first["endpoint_failures"], first["input_tokens"]) == (2, 1, 100)
    second = json.loads(cli(*command).stdout)
    assert (second["episodes"], second["report"], len(server.requests)) == (3, first["report"], 4)
    third = json.loads(cli(*command).stdout)
    assert third["report"] != first["report"] and len(server.requests) == 7


def test_context_overflow_is_scored_and_is_not_an_endpoint_failure(cli, chat_endpoint):
    context_overflow = 400, {}, "This model's maximum context length is 4096 tokens"
    server = chat_endpoint(
        lambda request: context_overflow if "Step 2." in request["text"] else WAIT_REPLY
    )
    completed = cli("eval", "--model", "m", "--base-url", server.url, *FAMILY_ARGUMENTS, "--json")
    result = json.loads(completed.stdout)
    assert (result["endings"], result["endpoint_failures"]) == ({"context_limit": 3}, 0)
    assert (result["sr"], result["steps"]) == (0, 2)


def test_ctrl_c_stops_running_episodes_and_keeps_finished_ones(chat_endpoint, tmp_path):
    answers, is_running = iter([DONE_REPLY]), threading.Event()

    def build_reply(request):
        if "Step 20." in request["text"]:
            is_running.set()
        return next(answers, WAIT_REPLY)

    command = [
        sys.executable,
        "-m",
        "atmem_sdk",
        "eval",
        *FAMILY_ARGUMENTS,
        "--out",
        "out",
        "--model",
        "m",
    ]
    command += ["--base-url", chat_endpoint(build_reply).url, "--max-steps", "1000000"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert is_running.wait(60)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and len(list(tmp_path.glob("out/episodes/*"))) == 1


def test_miniwob_is_evaluated_with_only_its_own_score(cli, chromium):
    completed = cli(
        "eval", "--env", "miniwob:social-media-all", "--policy", "social-media", "--json"
    )
    result = json.loads(completed.stdout)
    assert (result["sr"], result["s_scope"], result["episodes"]) == (1, None, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--condition notes", "writes no free-text notes"),
        ("--condition best", "no condition 'best'"),
        ("--compare --memory off", "already sets"),
        ("--suite android", "no suite 'android'"),
        ("--family SmsDavid", "closest"),
        ("--env datascope:AddTask --level V1", "for suites"),
        ("--sees screenshot", "cannot use --sees"),
        ("--baseline base", "both --model and --baseline"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, arguments, cause):
    command = ["--policy", "reference", "--out", str(tmp_path), *arguments.split()]
    completed = CliRunner().invoke(app, command, env={"COLUMNS": "200"})
    assert completed.exit_code and cause in f"{completed.output}{completed.exception}"
    assert not list(tmp_path.iterdir())


def test_results_are_not_reused_after_the_weights_change(cli, chat_endpoint, tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/atmem.json").write_text("{}")
    (tmp_path / "tuned/model.safetensors").write_text("first")
    server = chat_endpoint(DONE_REPLY)
    command = (
        "eval",
        *FAMILY_ARGUMENTS,
        "--model",
        "tuned",
        "--base-url",
        server.url,
        "--out",
        "out",
    )
    cli(*command)
    cli(*command)
    assert len(server.requests) == 3
    (tmp_path / "tuned/model.safetensors").write_text("later")
    assert "were run with weights" in cli(*command, status=1).stderr


def test_a_baseline_is_prompted_like_the_model_and_paired_with_it(cli, chat_endpoint, tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/atmem.json").write_text('{"settings": {"instructions": "As trained."}}')
    tuned, base = chat_endpoint(DONE_REPLY), chat_endpoint(WAIT_REPLY)
    command = (
        "eval",
        *FAMILY_ARGUMENTS,
        "--model",
        "tuned",
        "--base-url",
        tuned.url,
        "--max-steps",
        2,
    )
    command += "--baseline-url", base.url, "--out", "out", "--json", "--baseline"
    keys = {"OPENAI_API_KEY": "first", "BASELINE_API_KEY": "second"}
    result = json.loads(cli(*command, "base", env=keys).stdout)
    assert [group["steps"] for group in result["conditions"].values()] == [1, 2]
    assert [
        (difference["baseline"], difference["pairs"]) for difference in result["differences"]
    ] == [("baseline", 3)]
    baseline_requests = {
        (request["body"]["model"], request["key"], request["system"]) for request in base.requests
    }
    assert baseline_requests == {("base", "Bearer second", "As trained.")}
    assert "tuned against base" in (tmp_path / "out/report.html").read_text()

    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/atmem.json").write_text('{"settings": {"instructions": "Its own."}}')
    cli(*command, "earlier")
    cli(*command, "another")
    assert (len(tuned.requests), len(base.requests)) == (3, 18)
    assert base.requests[6]["system"] == "Its own."
