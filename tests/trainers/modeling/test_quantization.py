import sys

import pytest
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from atmem_sdk import MissingExtra
from atmem_sdk.agent import EpisodeSettings, ObservationConfig
from atmem_trainers.config import LoraConfig, ModelConfig, OptimizerConfig
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.model import load_model
from atmem_trainers.modeling.quantization import find_quantized_layers
from atmem_trainers.sft import run_sft_step
from atmem_trainers.training.learner import Learner
from atmem_trainers.training.weights import compute_model_fingerprint


@pytest.fixture(scope="module")
def checkpoint_directory(vision_model_directory, tmp_path_factory):
    """A checkpoint with double quantization, in which the vision encoder is also 4-bit."""
    directory = tmp_path_factory.mktemp("4bit")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    network = AutoModelForImageTextToText.from_pretrained(
        vision_model_directory, quantization_config=config
    )
    network.save_pretrained(directory)
    SampleEncoder.load(str(vision_model_directory)).save(directory)
    return directory


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (
            "vision_model_directory",
            {"quantization": "nf4", "lora": LoraConfig(targets=("q_proj",))},
        ),
        ("checkpoint_directory", {"lora": LoraConfig(), "recompute": "always"}),
    ],
)
def test_qlora_lowers_the_loss_and_exports_the_trained_model_unquantized(
    request, make_samples, tmp_path, source, settings
):
    model = load_model(ModelConfig(name=str(request.getfixturevalue(source)), **settings))
    assert len(list(find_quantized_layers(model))) == 7 * len(model.layers)
    samples = make_samples(model.encoder)
    learner = Learner(model, OptimizerConfig(learning_rate=1e-2), 100)
    losses = [run_sft_step(learner, samples).loss for _ in range(4)]
    assert losses[-1] < losses[0] - 0.05

    learner.weights.export(tmp_path / "model", ObservationConfig(), EpisodeSettings())
    exported = load_model(ModelConfig(name=str(tmp_path / "model")))
    assert not any(find_quantized_layers(exported))
    assert_close(
        exported.compute_logprobs(samples), model.compute_logprobs(samples), atol=1e-3, rtol=0
    )


def test_a_4bit_checkpoint_gives_the_logprobs_of_bitsandbytes(checkpoint_directory, make_samples):
    model = load_model(ModelConfig(name=str(checkpoint_directory)))
    sample = make_samples(model.encoder)[0]
    reference = AutoModelForImageTextToText.from_pretrained(checkpoint_directory)
    logits = reference(**model.encoder.build_model_inputs(sample)).logits[
        0, sample.prompt_length - 1 : -1
    ]
    expected = logits.log_softmax(-1)[range(len(logits)), sample.reply_tokens]
    assert_close(model.compute_logprobs([sample])[0], expected, atol=1e-3, rtol=0)


def test_the_fingerprint_covers_quantized_weights(text_model_directory):
    model = load_model(ModelConfig(name=str(text_model_directory), quantization="nf4"))
    original = compute_model_fingerprint(model)
    model.layers[0].mlp.up_proj.codes.zero_()
    assert compute_model_fingerprint(model) != original


def test_4bit_weights_without_lora_are_rejected(checkpoint_directory):
    model = load_model(ModelConfig(name=str(checkpoint_directory)))
    with pytest.raises(TrainingError, match="4-bit weights, which cannot be trained"):
        Learner(model, OptimizerConfig(), 1)


def test_a_missing_bitsandbytes_names_the_extra(text_model_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(MissingExtra, match="qlora"):
        load_model(ModelConfig(name=str(text_model_directory), quantization="nf4"))
