import json
import shutil
import sys

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from atmem_sdk.agent import PAPER, EpisodeSettings, ObservationConfig
from atmem_trainers.config import LoraConfig, ModelConfig, OptimizerConfig
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.model import load_model
from atmem_trainers.training.learner import Learner

LORA = LoraConfig(rank=2)


def create_learner(directory, optimizer=None, steps=4, **settings):
    model = load_model(ModelConfig(name=str(directory), **settings))
    return Learner(model, optimizer or OptimizerConfig(learning_rate=1e-2), steps)


def compute_negative_sum(indices, logprobs):
    return -logprobs.sum()


def take_step(learner, samples):
    return learner.step(samples, compute_negative_sum, sum(len(s.reply_tokens) for s in samples))


@pytest.mark.parametrize("pack_tokens", [1, 90, 10_000])
def test_loss_is_the_mean_over_reply_tokens_for_any_pack_size(
    vision_model_directory, make_samples, pack_tokens
):
    learner = create_learner(vision_model_directory, pack_tokens=pack_tokens)
    samples = make_samples(learner.model.encoder)
    count = sum(len(sample.reply_tokens) for sample in samples)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(vision_model_directory)
    expected = 0
    for sample in samples:
        inputs = learner.model.encoder.build_model_inputs(sample)
        labels = inputs["input_ids"].masked_fill(torch.from_numpy(sample.roles == 0), -100)
        expected += stock(**inputs, labels=labels).loss * len(sample.reply_tokens) / count
    expected.backward()
    for _ in range(2):
        loss, _ = learner.backward(samples, compute_negative_sum, count)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    for name, weight in learner.master_weights.items():
        assert_close(weight.grad, stock.get_parameter(name).grad, atol=1e-5, rtol=1e-3)


def test_a_step_with_no_weight_is_refused(text_model_directory, make_samples):
    learner = create_learner(text_model_directory)
    with pytest.raises(TrainingError, match="would train nothing"):
        learner.step(make_samples(learner.model.encoder), compute_negative_sum, 0)


def test_a_step_that_is_not_finite_changes_no_weight(text_model_directory, make_samples):
    learner = create_learner(text_model_directory)
    before = {name: weight.clone() for name, weight in learner.weights.iter_trained_weights()}
    with pytest.raises(TrainingError, match="was not applied"):
        learner.step(make_samples(learner.model.encoder), lambda _, x: x.sum() * torch.nan, 1)
    assert_close(dict(learner.weights.iter_trained_weights()), before, atol=0, rtol=0)


def test_updates_below_bfloat16_precision_accumulate(text_model_directory, make_samples):
    optimizer = OptimizerConfig(learning_rate=5e-4, schedule="constant")
    learner = create_learner(text_model_directory, optimizer, dtype="bfloat16")
    samples = make_samples(learner.model.encoder)[:1]
    norm = learner.model.decoder.norm.weight
    take_step(learner, samples)
    assert norm.dtype == torch.bfloat16
    assert (norm == 1).all()
    for _ in range(9):
        take_step(learner, samples)
    assert (norm != 1).any()


def test_learning_rate_warms_up_and_then_decays(text_model_directory, make_samples):
    learner = create_learner(text_model_directory, OptimizerConfig(learning_rate=1e-3, warmup=0.5))
    samples = make_samples(learner.model.encoder)[:1]
    rates = [take_step(learner, samples).learning_rate for _ in range(4)]
    assert rates == pytest.approx([5e-4, 1e-3, 1e-3, 5e-4])


def test_counted_operations_match_torchs_own_count(text_model_directory, make_samples):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    learner = create_learner(text_model_directory)
    sample = make_samples(learner.model.encoder)[0]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        _, stats = learner.backward([sample], compute_negative_sum, 1)
    # Torch counts the masked half of attention too: 2 layers, 4 heads of 16.
    masked = 12 * 2 * 64 * stats.token_count * (stats.token_count - 1) // 2
    assert stats.flops == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)


@pytest.mark.parametrize("lora", [None, LORA])
def test_exported_model_equals_the_trained_model(
    vision_model_directory, make_samples, tmp_path, lora
):
    learner = create_learner(vision_model_directory, lora=lora)
    samples = make_samples(learner.model.encoder)
    before = learner.model.compute_logprobs(samples)
    take_step(learner, samples)
    trained = learner.model.compute_logprobs(samples)
    assert torch.cat(trained).sum() > torch.cat(before).sum() + 1
    sight = ObservationConfig(screenshot=True, coordinates="thousandths")
    for _ in range(2):
        learner.weights.export(tmp_path / "model", sight, PAPER)
    exported = load_model(ModelConfig(name=str(tmp_path / "model")))
    assert_close(
        exported.compute_logprobs(make_samples(exported.encoder)), trained, atol=1e-4, rtol=0
    )
    record = json.loads((tmp_path / "model" / "atmem.json").read_text())
    assert record["format"] == 1
    assert (ObservationConfig(**record["sight"]), EpisodeSettings(**record["settings"])) == (
        sight,
        PAPER,
    )
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_export_adds_the_end_of_turn_token_to_the_base_generation_config(
    text_model_directory, tmp_path
):
    """Base models often end a text with another token than their template ends a turn with."""
    base = shutil.copytree(text_model_directory, tmp_path / "base")
    # transformers loads a temperature without `do_sample`, and then refuses to save it.
    (base / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.5}')
    learner = create_learner(base)
    learner.weights.export(tmp_path / "model", ObservationConfig(), PAPER)
    served = transformers.GenerationConfig.from_pretrained(tmp_path / "model")
    assert served.eos_token_id == [0, learner.model.encoder.tokenizer.vocab["<|im_end|>"]]
    assert served.temperature == 0.5


def test_merging_an_adapter_below_bfloat16_precision_is_unbiased(text_model_directory):
    learner = create_learner(text_model_directory, lora=LORA, dtype="bfloat16")
    quarter_step = 2**-9
    with torch.no_grad():
        for name, weight in learner.model.named_parameters():
            if "base_layer" in name:
                weight.fill_(-1.5)
        for name, weight in learner.master_weights.items():
            weight.fill_(quarter_step / LORA.alpha if "lora_B" in name else 1)
    merged, remerged = (
        torch.cat([w.flatten() for _, w in learner.weights.iter_trained_weights()])
        for _ in range(2)
    )
    assert merged.dtype == torch.bfloat16
    assert merged.double().mean().item() + 1.5 == pytest.approx(quarter_step, rel=0.05)
    assert merged.equal(remerged)


def test_peft_reads_the_saved_adapter(vision_model_directory, make_samples, tmp_path):
    learner = create_learner(vision_model_directory, lora=LORA)
    samples = make_samples(learner.model.encoder)
    take_step(learner, samples)
    learner.weights.save_adapter(tmp_path / "adapter")
    base = load_model(ModelConfig(name=str(vision_model_directory)))
    peft.PeftModel.from_pretrained(base.network, tmp_path / "adapter")
    assert_close(base.compute_logprobs(samples), learner.model.compute_logprobs(samples))


def train_on_unequal_shards(directory, samples, lora, rank, world_size):
    """Take two steps. In the second, rank 0 has no samples."""
    learner = create_learner(directory, lora=lora, pack_tokens=90, recompute="always")
    results = []
    for split_index in (2, 0):
        shard = samples if world_size == 1 else (samples[:split_index], samples[split_index:])[rank]
        report = take_step(learner, shard)
        learner.model.compute_logprobs(shard)
        replica = learner.weights.get_rollout_model()
        replica_logprobs = torch.cat(replica.compute_logprobs(samples)) if rank == 0 else None
        results.append((torch.tensor([report.loss, report.grad_norm]), replica_logprobs))
    return results


def test_two_ranks_with_unequal_shards_match_one_process(
    vision_model_directory, make_samples, run_script, tmp_path
):
    samples = make_samples(load_model(ModelConfig(name=str(vision_model_directory))).encoder)
    torch.save(samples, tmp_path / "samples")
    assert run_script(__file__, vision_model_directory, tmp_path, ranks=2) == [0, 0]
    expected = [
        train_on_unequal_shards(vision_model_directory, samples, lora, 0, 1)
        for lora in (None, LORA)
    ]
    assert_close(torch.load(tmp_path / "0"), expected, atol=2e-3, rtol=0)


if __name__ == "__main__":
    from atmem_trainers import distributed

    directory, scratch_directory = sys.argv[1:]
    loaded_samples = torch.load(f"{scratch_directory}/samples", weights_only=False)
    rank_results = [
        train_on_unequal_shards(directory, loaded_samples, lora, distributed.get_rank(), 2)
        for lora in (None, LORA)
    ]
    torch.save(rank_results, f"{scratch_directory}/{distributed.get_rank()}")
