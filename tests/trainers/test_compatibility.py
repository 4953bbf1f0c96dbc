"""Datasets, checkpoints and models that commit f6ed8e5 wrote. See stored/write_archive.py."""

import base64
import io
import json
import tarfile
from pathlib import Path

import msgspec
import pytest
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from atmem_trainers.config import SftConfig, read_config
from atmem_trainers.rl.config import StrGrpoConfig
from atmem_trainers.rl.loop import train_str_grpo
from atmem_trainers.sft import train_sft
from atmem_trainers.synthesis import Dataset, synthesize

TESTS_DIRECTORY = Path(__file__).parent


@pytest.fixture(autouse=True)
def extracted_archive(tmp_path, monkeypatch):
    with tarfile.open(TESTS_DIRECTORY / "stored/f6ed8e5.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(TESTS_DIRECTORY / "rl")


def read_expected_episodes(name):
    return json.loads(Path(f"{name}-episodes.json").read_text())


def read_metrics(output_directory):
    lines = Path(output_directory, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def replace_images_with_sizes(messages):
    """Return each message's role and parts. Pixels depend on the version of Pillow."""

    def convert_part(part):
        if part["type"] == "text":
            return part["text"]
        encoded_png = part.get("image") or part["image_url"]["url"].partition(",")[2]
        return Image.open(io.BytesIO(base64.b64decode(encoded_png))).size

    return [
        (role, content if isinstance(content, str) else list(map(convert_part, content)))
        for role, content in ((message["role"], message["content"]) for message in messages)
    ]


@pytest.mark.parametrize("name", ["delta", "paper"])
def test_dataset_returns_every_stored_prompt_and_accepts_new_episodes(name):
    dataset = Dataset(f"{name}-data")
    actual = {
        episode.id: {
            "labels": [episode.split, episode.template, episode.fault],
            "steps": [[step.prompt.messages(), step.reply, step.train] for step in episode.steps],
        }
        for split in ("train", "validation")
        for episode in dataset.episodes(split)
    }
    assert msgspec.to_builtins(actual) == read_expected_episodes(name)

    options = {"sight": dataset.sight, "settings": dataset.settings}
    episodes = synthesize(2, templates=["AddTask"], levels=["V1"], **options)
    assert Dataset.create(dataset.directory, **options).add(episodes) == 1


@pytest.mark.parametrize(
    ("name", "config_class", "train", "checkpoint_step"),
    [("sft", SftConfig, train_sft, 300), ("str-grpo", StrGrpoConfig, train_str_grpo, 1)],
    ids=["sft", "str-grpo"],
)
def test_checkpoint_resumes_to_the_result_of_the_release(
    name, config_class, train, checkpoint_step
):
    expected_metrics = read_metrics(name)
    model_directory = train(read_config(Path(f"{name}.toml"), config_class))

    metrics = read_metrics(name)
    # Timings differ between runs, so equal rows prove that these steps were not repeated.
    assert metrics[:checkpoint_step] == expected_metrics[:checkpoint_step]
    assert metrics[-1] != expected_metrics[-1]
    for row, expected_row in zip(metrics, expected_metrics, strict=True):
        for key, expected in expected_row.items():
            assert "second" in key or row[key] == pytest.approx(expected, abs=1e-4), key
    weights, expected_weights = (
        load_file(Path(directory, "model.safetensors"))
        for directory in (model_directory, f"{name}-model")
    )
    assert_close(weights, expected_weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["delta", "paper"])
def test_model_is_served_the_prompts_in_its_dataset(cli, chat_endpoint, name):
    steps = read_expected_episodes(name)["NoteCashToExpenses:V1#0"]["steps"]
    server = chat_endpoint(*(reply for _, reply, _ in steps))
    model_options = "--model", f"{name}-model", "--base-url", server.url
    cli("run", "--env", "datascope:NoteCashToExpenses:V1", "--seed", 0, "--check", *model_options)

    served = [replace_images_with_sizes(request["body"]["messages"]) for request in server.requests]
    assert served == [replace_images_with_sizes(messages) for messages, _, _ in steps]
