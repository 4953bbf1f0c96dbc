import json
import shutil
import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from two_buttons import TwoButtons

from atmem_sdk import AtmemError
from atmem_sdk.agent.settings import ServingConfig
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.model import load_model
from atmem_trainers.rl.config import StrGrpoConfig
from atmem_trainers.rl.engines.local import LocalEngine
from atmem_trainers.rl.groups import plan_groups
from atmem_trainers.rl.loop import create_trainer, train_str_grpo
from atmem_trainers.rl.rollouts import derive_seed
from atmem_trainers.training.output_directory import lock_output_directory

SCRIPT = Path(__file__).with_name("two_buttons.py")
LORA = {"lora": {"rank": 4}}


def read_metrics(config):
    lines = (config.output / "metrics.jsonl").read_text().splitlines()
    return [
        {name: value for name, value in json.loads(line).items() if "seconds" not in name}
        for line in lines
    ]


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def compute_iteration_gradient(config):
    trainer = create_trainer(config, load_model(config.model))
    metrics = trainer.run_iteration(plan_groups(config, TwoButtons, 1))
    return torch.cat([w.grad.flatten() for w in trainer.learner.master_weights.values()]), metrics


def test_the_model_learns_the_task_and_drops_memory_that_it_does_not_need(make_config):
    config = make_config(
        iterations=25, checkpoint_every=99, rollouts={"groups": 4, "group_size": 8}
    )
    directory = train_str_grpo(config)
    first, last = read_metrics(config)[:2], read_metrics(config)[-5:]
    assert fmean(row["success/on"] for row in first) < 0.8
    assert fmean(row["success/on"] for row in last) > 0.88
    assert fmean(row["memory/episodes"] for row in first) > 0.3
    assert fmean(row["memory/episodes"] for row in last) < 0.15
    assert max(row.get("train/mismatch", 0) for row in read_metrics(config)) < 1e-4
    assert AutoModelForCausalLM.from_pretrained(directory).config.model_type == "qwen3"


def test_plain_grpo_is_a_setting(make_config):
    config = make_config(objective={"paired": False, "alpha": 0})
    train_str_grpo(config)
    [metrics] = read_metrics(config)
    assert "success/on" in metrics
    assert "success/off" not in metrics


@pytest.fixture
def hub_model_name(finetuned_model, tmp_path, monkeypatch):
    """The Hugging Face Hub name of the fine-tuned model, which is in the local cache."""
    repository, commit = tmp_path / "hub/models--us--finetuned_model", "0" * 40
    shutil.copytree(finetuned_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return "us/finetuned_model"


@pytest.mark.parametrize("name", ["finetuned_model", "hub_model_name"])
def test_the_model_is_prompted_and_recorded_as_it_was_trained(request, name, tmp_path):
    config = StrGrpoConfig(
        output=tmp_path / "run",
        model={"name": str(request.getfixturevalue(name))},
        iterations=1,
        settings={"history": 2},
        rollouts={"groups": 1, "group_size": 2, "max_reply_tokens": 40},
    )
    settings = ServingConfig.from_file(train_str_grpo(config, TwoButtons) / "atmem.json").settings
    assert (settings.instructions, settings.history, settings.guard) == ("Do it.", 2, True)


@pytest.mark.parametrize("model", [{"pack_tokens": 1}, {"tree": False}], ids=["split", "flat"])
def test_the_gradient_does_not_depend_on_how_steps_are_packed(make_config, model):
    expected, _ = compute_iteration_gradient(make_config())
    assert expected.norm() > 0.01
    torch.testing.assert_close(
        compute_iteration_gradient(make_config(model=model))[0], expected, atol=1e-5, rtol=0
    )


def test_second_update_is_off_policy_and_clipped(make_config):
    # Use enough groups that two have an advantage, regardless of this machine's rounding.
    rollouts = {"groups": 6, "group_size": 8, "temperature": 1.1}
    changes = {"optimizer": {"learning_rate": 0.03}, "rollouts": rollouts}
    _, once = compute_iteration_gradient(make_config(**changes))
    _, twice = compute_iteration_gradient(make_config(objective={"updates": 2}, **changes))
    assert twice["train/groups"] >= 2
    assert once["train/clipped"] == 0 < twice["train/clipped"]
    assert twice["train/mismatch"] < 1e-4


@pytest.mark.parametrize("model", [{}, LORA], ids=["full", "lora"])
def test_kl_is_measured_from_the_starting_model(make_config, model):
    config = make_config(iterations=2, model=model, objective={"kl": 0.1})
    train_str_grpo(config)
    first, second = (metrics["train/kl"] for metrics in read_metrics(config))
    assert first < 1e-7 < second


def test_groups_with_no_advantage_are_not_trained(make_config, finetuned_model, caplog):
    class UnsolvableButtons(TwoButtons):
        def score(self):
            return 0

    config = make_config(optimizer={"weight_decay": 0.1})
    torch.testing.assert_close(
        load_weights(train_str_grpo(config, UnsolvableButtons)),
        load_weights(finetuned_model),
        atol=0,
        rtol=0,
    )
    assert read_metrics(config)[0]["train/groups"] == 0
    assert "No group had an advantage" in caplog.text


def test_qwen3_vl_trains_on_screenshots(make_config, finetuned_vision_model):
    config = make_config(model={"name": str(finetuned_vision_model)})
    before, after = load_weights(finetuned_vision_model), load_weights(train_str_grpo(config))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {name for name in before if "visual" not in name}
    assert read_metrics(config)[0]["train/mismatch"] < 1e-4


def test_two_processes_match_one(make_config, run_script):
    # Three groups over two processes split one of them, and leave the processes unequal work.
    changes = {"iterations": 2, "rollouts": {"groups": 3}, "objective": {"updates": 2, "kl": 0.1}}
    models = {"full": {}, "lora": LORA}
    distributed_configs = [
        make_config(f"two-{name}", model=model, **changes) for name, model in models.items()
    ]
    assert run_script(
        SCRIPT, *(config.model_dump_json() for config in distributed_configs), ranks=2
    ) == [0, 0]
    for config in distributed_configs:
        single_process_config = config.model_copy(update={"output": config.output / "alone"})
        expected = load_weights(train_str_grpo(single_process_config))
        torch.testing.assert_close(
            load_weights(config.output / "model"), expected, atol=1e-4, rtol=0
        )
        for distributed_row, single_row in zip(
            read_metrics(config), read_metrics(single_process_config), strict=True
        ):
            for name in ("success/on", "success/off", "train/flat_tokens", "train/grad_norm"):
                assert distributed_row[name] == pytest.approx(single_row[name], rel=1e-3)


@pytest.mark.parametrize("model", [{}, LORA], ids=["full", "lora"])
def test_two_bfloat16_ranks_sample_from_the_trained_weights(
    make_config, run_script, finetuned_vision_model, model
):
    model = model | {"name": str(finetuned_vision_model), "dtype": "bfloat16"}
    config = make_config(iterations=3, model=model, rollouts={"group_size": 8})
    assert run_script(SCRIPT, config.model_dump_json(), ranks=2) == [0, 0]
    mismatches = [
        metrics["train/mismatch"] for metrics in read_metrics(config) if metrics["train/groups"]
    ]
    assert len(mismatches) > 1 and max(mismatches) < 0.02
    before, after = load_weights(finetuned_vision_model), load_weights(config.output / "model")
    assert {weight.dtype for weight in after.values()} == {torch.bfloat16}
    torch.testing.assert_close(after, before, atol=0.05, rtol=0, check_dtype=False)


def test_killed_run_resumes_to_the_uninterrupted_result(make_config, run_script):
    uninterrupted, interrupted = (
        make_config(name, iterations=3, model=LORA) for name in ("whole", "broken")
    )
    kill_variables = {"DIE_AT_SEED": derive_seed(0, 3, 1)}
    assert run_script(SCRIPT, interrupted.model_dump_json(), env=kill_variables) == [
        -signal.SIGKILL
    ]
    assert len(read_metrics(interrupted)) == 2
    expected = load_weights(train_str_grpo(uninterrupted))
    torch.testing.assert_close(
        load_weights(train_str_grpo(interrupted)), expected, atol=1e-6, rtol=0
    )
    for resumed, expected_row in zip(
        read_metrics(interrupted), read_metrics(uninterrupted), strict=True
    ):
        assert resumed == pytest.approx(expected_row, abs=1e-5)


def test_a_finished_run_can_be_given_more_iterations_but_not_fewer(make_config):
    train_str_grpo(make_config(iterations=1))
    longer = load_weights(train_str_grpo(make_config(iterations=2)))
    expected = load_weights(train_str_grpo(make_config("whole", iterations=2)))
    torch.testing.assert_close(longer, expected, atol=0, rtol=0)
    with pytest.raises(TrainingError, match="iterations: .* has already completed 2"):
        train_str_grpo(make_config(iterations=1))


@pytest.mark.parametrize("model", [{}, LORA], ids=["full", "lora"])
def test_a_run_whose_starting_model_was_trained_again_does_not_resume(
    make_config, finetuned_model, tmp_path, model
):
    start = shutil.copytree(finetuned_model, tmp_path / "start")
    config = make_config(model=model | {"name": str(start)})
    shutil.copytree(train_str_grpo(config), start, dirs_exist_ok=True)
    with pytest.raises(TrainingError, match="other weights than .*start contains now"):
        train_str_grpo(config)


def test_logprob_mismatch_stops_the_run_before_a_checkpoint(make_config, monkeypatch):
    serve_weights = LocalEngine.serve_weights

    @contextmanager
    def serve_stale_weights(self, learner):
        with serve_weights(self, learner) as generate:
            yield lambda requests: [
                replace(completion, logprobs=[p - 1 for p in completion.logprobs])
                for completion in generate(requests)
            ]

    monkeypatch.setattr(LocalEngine, "serve_weights", serve_stale_weights)
    config = make_config()
    with pytest.raises(TrainingError, match=r"differ by 1\.00 per token"):
        train_str_grpo(config)
    assert not (config.output / "checkpoints").exists()


@pytest.mark.parametrize(
    ("names", "cause"),
    [([], "at least one"), (["nowhere:x"], "nowhere"), (["datascope:*", "datascope:Typo"], "Typo")],
)
def test_environments_are_checked_before_the_model_loads(make_config, names, cause):
    with pytest.raises(AtmemError, match=cause):
        train_str_grpo(make_config(environments=names, model={"name": "/no/such/model"}))


def test_more_concurrent_episodes_than_devices_are_rejected(make_config, monkeypatch):
    monkeypatch.setattr(TwoButtons, "pool_size", 3, raising=False)
    with pytest.raises(TrainingError, match="8 episodes at once.* has 3"):
        train_str_grpo(make_config())
    train_str_grpo(make_config(rollouts={"parallel": 3}))


def test_concurrent_run_in_the_same_directory_is_rejected(make_config):
    config = make_config()
    with (
        lock_output_directory(config.output),
        pytest.raises(TrainingError, match="Another run is training"),
    ):
        train_str_grpo(config)
    assert not (config.output / "metrics.jsonl").exists()
    assert train_str_grpo(config).exists()


def test_output_path_that_is_a_file_is_rejected(make_config):
    config = make_config()
    config.output.touch()
    with pytest.raises(TrainingError, match=f"Cannot lock a file in {config.output}"):
        train_str_grpo(config)
