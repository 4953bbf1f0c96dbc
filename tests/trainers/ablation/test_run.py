import json
import shutil

import pytest
from PIL import Image

from atmem_sdk import AtmemError
from atmem_trainers.ablation.config import AblationConfig
from atmem_trainers.ablation.results import LABELS
from atmem_trainers.ablation.run import run_ablation
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.samples import TokenRole
from atmem_trainers.synthesis import Dataset

SIZES = {"layers": 1, "width": 32, "episodes": 60, "epochs": 12, "sft_learning_rate": 0.01}
TINY = AblationConfig(**SIZES, iterations=2, groups=3, group_size=4, held_out=6)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ablation")
    run_ablation(directory, TINY, seed_count=1)
    return directory


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def read_episodes(directory):
    return json.loads((directory / "result.json").read_text())["episodes"]


def test_the_command_prints_a_row_for_every_model(cli, copied_run, tmp_path):
    (sizes := tmp_path / "tiny.toml").write_text("\n".join(f"{k} = {v}" for k, v in TINY))
    (copied_run / "plot.png").unlink()
    printed = cli("train", "ablation", copied_run, "--seeds", 1, "--config", sizes).stdout
    assert printed == (copied_run / "table.md").read_text()
    assert [line.split(" | ")[0][2:] for line in printed.splitlines()[2:7]] == [*LABELS.values()]
    assert Image.open(copied_run / "plot.png").getbbox()


def test_sft_learns_and_only_str_grpo_runs_with_memory_off(finished_run):
    sft = read_metrics(finished_run / "sft")
    assert sft[-1]["held_out/loss"] < sft[0]["loss"] / 2
    for method, paired in ("grpo", False), ("str-grpo", True), ("str-grpo-paper", True):
        assert ["success/off" in line for line in read_metrics(finished_run / f"{method}-0")] == [
            paired
        ] * 2


def test_every_model_is_scored_on_the_same_instances_with_memory_on_and_off(finished_run):
    expected = [(seed, on) for on in (True, False) for seed in range(6)]
    for name in "base", "sft", "grpo-0", "str-grpo-0", "str-grpo-paper-0":
        scored_episodes = read_episodes(finished_run / name)
        assert [(episode["seed"], episode["memory_on"]) for episode in scored_episodes] == expected
        assert not any(episode["used_memory"] for episode in scored_episodes[6:])


def test_digits_are_separate_tokens_and_no_token_spans_block_and_reason(finished_run):
    encoder = SampleEncoder.load(str(finished_run / "sft/model"))
    steps = [
        step for episode in Dataset(finished_run / "data").episodes() for step in episode.steps
    ]
    for step in steps:
        sample = encoder.append_reply_text(
            encoder.encode_prompt(step.prompt.messages()), step.reply
        )
        block = encoder.decode_reply(sample.tokens[sample.roles == TokenRole.MEMORY])
        assert block == step.reply.partition("Reason:")[0].strip()
    assert encoder.tokenizer.tokenize('"482"') == ['"', "4", "8", "2", '"']


def test_a_resumed_run_repeats_only_what_is_missing(finished_run, copied_run):
    shutil.rmtree(copied_run / "str-grpo-0")
    run_ablation(copied_run, TINY, seed_count=1)
    assert read_episodes(copied_run / "str-grpo-0") == read_episodes(finished_run / "str-grpo-0")
    for result_path in "sft/result.json", "grpo-0/result.json":
        assert (copied_run / result_path).read_bytes() == (finished_run / result_path).read_bytes()


def test_other_sizes_are_refused(finished_run):
    with pytest.raises(AtmemError, match="differs in: iterations"):
        run_ablation(finished_run, TINY.model_copy(update={"iterations": 3}))


def test_directory_with_other_files_is_rejected(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(AtmemError, match="holds other files"):
        run_ablation(tmp_path, TINY)


@pytest.mark.parametrize("name", ["ablation.json", "sft/result.json"])
def test_a_newer_format_is_refused(copied_run, name):
    (copied_run / name).write_text('{"format": 2}')
    with pytest.raises(AtmemError, match="newer release"):
        run_ablation(copied_run, TINY, seed_count=1)
