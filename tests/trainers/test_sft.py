import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import atmem_sdk
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action, EpisodeSettings, ObservationConfig, Prompt, write_reply
from atmem_sdk.agent.settings import ServingConfig
from atmem_trainers.config import SftConfig, read_config
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.errors import TrainingError
from atmem_trainers.sft import encode_episodes, train_sft
from atmem_trainers.synthesis import Dataset, Demonstration, Example
from atmem_trainers.training.output_directory import lock_output_directory

SIGHT = ObservationConfig(screenshot=True, coordinates="thousandths")
SETTINGS = EpisodeSettings(history=3, instructions="pay")
REPLY = write_reply({"finish": ["a"]}, "done", Action(action_type="wait"))


@pytest.fixture(scope="module")
def make_demonstration(screenshot):
    def create_demonstration(index, split="train"):
        steps = [
            Example(
                Prompt(
                    "pay",
                    f"read {index}",
                    screen="list " * step_index,
                    image=screenshot(index + step_index),
                ),
                REPLY if step_index != 1 else "a mistake",
                train=step_index != 1,
            )
            for step_index in range(3 + index)
        ]
        return Demonstration(f"episode-{index}", steps, split)

    return create_demonstration


@pytest.fixture
def write_config(tmp_path, vision_model_directory, make_demonstration):
    """Return a function that writes a config: nine samples, in six batches over two epochs."""
    episodes = [*map(make_demonstration, range(3)), make_demonstration(3, "validation")]
    Dataset.create(tmp_path / "data", SIGHT, SETTINGS).add(episodes)

    def write_toml(output, *lines):
        path = tmp_path / f"{output}.toml"
        path.write_text(
            f"data = '{tmp_path / 'data'}'\noutput = '{tmp_path / output}'\n"
            "epochs = 2\nbatch_size = 4\nrun_length = 2\nevaluate_every = 3\ncheckpoint_every = 2\n"
            f"optimizer.learning_rate = 1e-2\nmodel.name = '{vision_model_directory}'\n"
            + "\n".join(lines)
        )
        return path

    return write_toml


def train_from_file(path):
    return train_sft(read_config(path, SftConfig))


def read_metric(directory, name):
    lines = map(json.loads, (directory.parent / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[name]) for line in lines if name in line]


def list_checkpoints(output):
    return sorted(path.name for path in (output / "checkpoints").iterdir())


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def test_training_lowers_the_held_out_loss_and_writes_the_serving_config(
    write_config, vision_model_directory
):
    directory = train_from_file(write_config("run"))
    (_, middle), (_, end) = read_metric(directory, "held_out/loss")
    assert end < middle < read_metric(directory, "loss")[0][1]
    assert [step for step, _ in read_metric(directory, "held_out/memory")] == [3, 6]
    assert (
        len(EventAccumulator(str(directory.parent / "tensorboard")).Reload().Scalars("loss")) == 6
    )
    assert ServingConfig.from_file(directory / "atmem.json") == ServingConfig(
        sight=SIGHT, settings=SETTINGS
    )
    before, after = load_weights(vision_model_directory), load_weights(directory)
    assert before.keys() == after.keys()
    assert all(before[name].equal(after[name]) == ("visual" in name) for name in before)
    assert list_checkpoints(directory.parent) == ["step-00000004", "step-00000006"]


@pytest.mark.parametrize("line", ["", "model.lora.rank = 2\nmodel.dtype = 'bfloat16'"])
def test_run_killed_during_a_checkpoint_resumes_bit_for_bit(write_config, run_script, line):
    uninterrupted = train_from_file(write_config("unbroken", line))
    path = write_config("killed", line)
    assert run_script(__file__, path) == [-signal.SIGKILL]
    assert list_checkpoints(path.with_suffix("")) == [".step-00000004.draft", "step-00000002"]
    resumed = train_from_file(path)
    assert_close(load_weights(resumed), load_weights(uninterrupted), atol=0, rtol=0)
    assert read_metric(resumed, "loss") == read_metric(uninterrupted, "loss")
    assert_close(load_weights(train_from_file(path)), load_weights(uninterrupted), atol=0, rtol=0)


def test_two_rank_run_resumes_after_a_kill_and_matches_one_process(write_config, run_script):
    single_process = train_from_file(write_config("alone"))
    path = write_config("together")
    assert run_script(__file__, path, ranks=2) == [-signal.SIGKILL, 1]
    command = Path(atmem_sdk.__file__).with_name("__main__.py")
    assert run_script(command, "train", "sft", path, ranks=2) == [0, 0]
    multi_process = path.with_suffix("") / "model"
    for attempt in range(2):
        assert_close(load_weights(multi_process), load_weights(single_process), atol=1e-3, rtol=0)
        for name in ("loss", "grad_norm", "held_out/loss"):
            assert_close(
                read_metric(multi_process, name),
                read_metric(single_process, name),
                atol=1e-3,
                rtol=0,
            )
        last = multi_process.parent / "checkpoints" / "step-00000006"
        last.rename(last.with_name(f"aside-{attempt}"))
        train_from_file(path)


def test_model_without_a_checkpoint_is_not_overwritten(write_config, tmp_path):
    (tmp_path / "run" / "model").mkdir(parents=True)
    with pytest.raises(TrainingError, match="would replace"):
        train_from_file(write_config("run"))


def test_only_the_same_run_resumes(write_config, make_demonstration, tmp_path):
    train_from_file(write_config("run", "max_steps = 1"))
    train_from_file(write_config("run", "max_steps = 1", "model.pack_tokens = 100"))
    Dataset(tmp_path / "data").add([make_demonstration(4)])
    with pytest.raises(TrainingError, match="differs in: seed, the data"):
        train_from_file(write_config("run", "max_steps = 1", "seed = 1"))
    unloadable = write_config("run", "max_steps = 1")
    unloadable.write_text(
        re.sub(r"model.name = .*", "model.name = '/none'", unloadable.read_text())
    )
    with pytest.raises(TrainingError, match="differs in: model.name"):
        train_from_file(unloadable)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("progress.json", '{"format": 2}', "newer release"),
        ("progress.json", "{}", "Cannot read .*progress.json"),
        ("progress.json", "[]", "Cannot read .*progress.json"),
        ("__0_0.distcp", "truncated", "Cannot read the checkpoint"),
    ],
)
def test_a_newer_or_damaged_checkpoint_is_refused(write_config, name, content, message):
    path = write_config("run", "max_steps = 1")
    (train_from_file(path).parent / "checkpoints" / "step-00000001" / name).write_text(content)
    with pytest.raises(AtmemError, match=message):
        train_from_file(path)


def test_oversized_steps_are_skipped_only_with_skip_long(
    write_config, vision_model_directory, make_demonstration, caplog
):
    samples = encode_episodes(
        SampleEncoder.load(str(vision_model_directory)), [make_demonstration(2)]
    )["episode-2"]
    limit = f"model.max_length = {len(samples[-1]) - 1}"
    with pytest.raises(TrainingError, match="1 of 9 steps are over .* in episode-2"):
        train_from_file(write_config("run", limit))
    assert (
        len(read_metric(train_from_file(write_config("run", limit, "skip_long = true")), "loss"))
        == 4
    )
    assert "1 of 9 steps are over" in caplog.text
    with pytest.raises(TrainingError, match="no step to train on"):
        train_from_file(write_config("none", "model.max_length = 5", "skip_long = true"))


def test_the_models_own_context_is_the_limit_unless_one_is_set(
    write_config, vision_model_directory, tmp_path
):
    short = shutil.copytree(vision_model_directory, tmp_path / "short")
    (short / "config.json").write_text((short / "config.json").read_text().replace("262144", "40"))
    settings = read_config(write_config("run", "max_steps = 1"), SftConfig).model_dump()
    with pytest.raises(TrainingError, match=r"over model.max_length \(40\)"):
        train_sft(SftConfig(**settings | {"model": {"name": str(short)}}))
    train_sft(SftConfig(**settings | {"model": {"name": str(short), "max_length": 1000}}))


def test_untrained_steps_are_not_encoded(vision_model_directory, make_demonstration):
    encoder = SampleEncoder.load(str(vision_model_directory))
    samples = encode_episodes(encoder, [make_demonstration(0)])["episode-0"]
    assert [encoder.decode_reply(sample.reply_tokens.tolist()) for sample in samples] == [
        REPLY,
        REPLY,
    ]


def test_concurrent_run_in_the_same_directory_is_rejected(write_config):
    config = read_config(write_config("run"), SftConfig)
    with (
        lock_output_directory(config.output),
        pytest.raises(TrainingError, match="Another run is training"),
    ):
        train_sft(config)


@pytest.mark.parametrize(
    ("limits", "steps"), [({}, 3), ({"max_steps": 7}, 7), ({"max_steps": 7, "epochs": 2}, 6)]
)
def test_training_ends_at_the_first_limit_that_is_set(write_config, limits, steps):
    settings = read_config(write_config("run"), SftConfig).model_dump(exclude={"epochs"})
    output = train_sft(SftConfig(**settings | limits)).parent
    assert len((output / "metrics.jsonl").read_text().splitlines()) == steps


def kill_during_second_checkpoint(event, arguments):
    if event == "open" and str(arguments[0]).endswith("00000004.draft/progress.json"):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.addaudithook(kill_during_second_checkpoint)
    train_from_file(Path(sys.argv[1]))
