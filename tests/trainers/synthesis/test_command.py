import json
import subprocess
import sys

from atmem_trainers.synthesis import Dataset, synthesize


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def test_the_default_dataset_is_as_large_as_the_papers(cli):
    result = json.loads(cli("synth", "--out", "data", "--json").stdout)
    assert result["episodes"] >= 1100 and result["trained_steps"] >= 21_713
    assert result["templates"] >= 120 and 0.4 < result["with_memory"] / result["episodes"] < 0.6


def test_a_seed_gives_the_same_bytes_in_any_process(cli, tmp_path):
    for index in (1, 2):
        size = "--episodes", 6, "--level", "V1", "--sees", "both", "--max-side", 64
        hash_seed_variable = {"PYTHONHASHSEED": str(index)}
        cli(
            "synth",
            "--out",
            index,
            *size,
            "--workers",
            index,
            "--recoveries",
            1,
            env=hash_seed_variable,
        )
    assert read_files(tmp_path / "1") == read_files(tmp_path / "2") != {}


def test_a_recorded_run_is_added(cli, tmp_path):
    task = "--env", "datascope:AddTask:V1", "--policy", "reference"
    cli("run", *task, "--dialect", "snapshot", "--record", "run.json")
    refused = cli("synth", "--out", "data", "--add", "run.json", status=1)
    assert "run.json" in refused.stderr and "dialect" in refused.stderr
    added = cli("synth", "--out", "data", "--add", "run.json", "--dialect", "snapshot")
    assert "1 added" in added.stdout
    [episode] = Dataset(tmp_path / "data").episodes()
    assert episode.steps[-1].reply.endswith('"goal_status":"complete"}')


def test_second_run_retries_only_endpoint_failures(cli, chat_endpoint):
    first, second = synthesize(2, templates=["AddTask"], levels=["V1"], recoveries=0)
    script = {s.prompt.messages()[1]["content"]: s.reply for s in first.steps}
    server = chat_endpoint(lambda request: script.get(request["text"], 400))
    command = ["synth", "--out", "data", "--model", "m", "--base-url", server.url, "--json"]
    command += ["--template", "AddTask", "--level", "V1", "--episodes", 2, "--recoveries", 0]
    result = json.loads(cli(*command, status=1).stdout)
    assert (result["added"], result["endpoint_failures"], result["not_verified"]) == (1, 1, 0)
    script = {s.prompt.messages()[1]["content"]: s.reply for s in second.steps}
    result = json.loads(cli(*command).stdout)
    assert (result["added"], result["already_there"], result["episodes"]) == (1, 1, 2)


def test_trained_teacher_model_gets_the_prompts_in_its_serving_config(cli, chat_endpoint, tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/atmem.json").write_text('{"settings": {"instructions": "As trained."}}')
    server = chat_endpoint("Nothing.")
    model = "--model", "tuned", "--base-url", server.url
    cli("synth", "--out", "data", "--episodes", 1, *model, status=1)
    assert {request["system"] for request in server.requests} == {"As trained."}


def test_each_endpoint_gets_only_its_own_key(cli, chat_endpoint):
    tap = 'Reason: Tap.\nAction: {"action_type": "click", "target": "a unicorn"}'
    planner, grounder = chat_endpoint(lambda _: tap), chat_endpoint(lambda _: "It is not there.")
    process = cli(
        *("synth", "--out", "data", "--episodes", 1, "--model", "p", "--base-url", planner.url),
        *("--grounding-model", "g", "--grounding-url", grounder.url),
        env={"OPENAI_API_KEY": "first-key", "GROUNDING_API_KEY": "second-key"},
        status=1,
    )
    assert "No episode passed" in process.stderr
    assert {request["key"] for request in planner.requests} == {"Bearer first-key"}
    assert {request["key"] for request in grounder.requests} == {"Bearer second-key"}


def test_synth_and_eval_need_no_extra(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "numpy", "transformers", "playwright", "datasets"]))
from atmem_sdk.cli.main import app
for command in (
    "synth --out data --episodes 1 --sees both --max-side 32",
    "eval --out results --policy reference --family AddTask",
):
    app(command.split(), standalone_mode=False)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert not Dataset(tmp_path / "data").is_empty and (tmp_path / "results/report.html").exists()
