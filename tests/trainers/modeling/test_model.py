import io

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from atmem_trainers.config import LoraConfig, ModelConfig
from atmem_trainers.data import prefix_tree
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling import layers
from atmem_trainers.modeling import model as model_module
from atmem_trainers.modeling.model import PolicyModel, load_model

QWEN_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
SHAPE = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}


def load_test_model(directory, **settings):
    return load_model(ModelConfig(name=str(directory), **settings))


def compute_reference_logprobs(model, sample, temperature=1.0, banned_ids=()):
    """Run `sample` through transformers' own forward pass, which computes its own positions."""
    logits = model.network(**model.encoder.build_model_inputs(sample)).logits[0] / temperature
    logits[:, list(banned_ids)] = -torch.inf
    rows = torch.arange(sample.prompt_length - 1, len(sample) - 1)
    return logits.log_softmax(-1)[rows, torch.from_numpy(sample.reply_tokens)]


def pop_gradients(model):
    gradients = {n: p.grad for n, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    return gradients


def assert_matches_reference(model, samples):
    """Compare logprobs and gradients. Distinct sample weights expose a misrouted gradient."""
    expected = [compute_reference_logprobs(model, sample) for sample in samples]
    sum((index + 1) * row.sum() for index, row in enumerate(expected)).div(100).backward()
    expected_gradients = pop_gradients(model)
    for pack, logprobs in model.iter_forward_passes(samples, 1.0, ()):
        assert_close(logprobs, torch.cat([expected[i] for i in pack.indices]), atol=1e-4, rtol=0)
        weights = [i + 1.0 for i in pack.indices for _ in samples[i].reply_tokens]
        (logprobs @ torch.tensor(weights) / 100).backward()
    assert_close(pop_gradients(model), expected_gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("directory", ["text_model_directory", "vision_model_directory"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"tree": False}, {"pack_tokens": 90}, {"recompute": "always"}, {"lora": LoraConfig()}],
    ids=str,
)
def test_packs_give_the_reference_logprobs_and_gradients(
    request, make_samples, directory, settings
):
    model = load_test_model(request.getfixturevalue(directory), **settings)
    assert model.supports_packing
    assert_matches_reference(model, make_samples(model.encoder))


@pytest.mark.parametrize("directory", ["text_model_directory", "vision_model_directory"])
@pytest.mark.parametrize(
    "settings",
    [{"pack_tokens": 1}, {"pack_tokens": 20, "recompute": "always"}, {"lora": LoraConfig()}],
    ids=str,
)
def test_packs_with_shared_prefixes_give_the_reference_logprobs_and_gradients(
    request, make_samples, monkeypatch, directory, settings
):
    monkeypatch.setattr(prefix_tree, "_MIN_SHARED_PREFIX_LENGTH", 2)
    model = load_test_model(request.getfixturevalue(directory), **{"pack_tokens": 30} | settings)
    samples = make_samples(model.encoder)
    assert (
        sum(
            len(pack.shared_prefixes)
            for pack in prefix_tree.pack_with_shared_prefixes(samples, model.pack_tokens)
        )
        > 1
    )
    assert_matches_reference(model, samples)
    expected = [compute_reference_logprobs(model, sample) for sample in samples]
    assert_close(model.compute_logprobs(samples), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings", "supports_packing"),
    [
        ("llama", {}, True),
        ("qwen2", {}, True),
        ("mistral", {"sliding_window": None}, True),
        ("mistral", {"sliding_window": 8}, False),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, False),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}, False),
        ("gpt2", {}, False),
    ],
)
def test_other_architectures_train_exactly(
    text_model_directory, make_samples, model_type, settings, supports_packing
):
    config = transformers.AutoConfig.for_model(model_type, **SHAPE, **settings)
    network = transformers.AutoModelForCausalLM.from_config(config)
    encoder = SampleEncoder.load(str(text_model_directory))
    model = PolicyModel(network, encoder, ModelConfig(name=model_type, recompute="always"))
    assert model.supports_packing == supports_packing
    assert_matches_reference(model, make_samples(encoder))


@pytest.mark.parametrize("window", [None, 8])
def test_a_model_that_tiles_screenshots_trains_exactly(text_model_directory, make_samples, window):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model_directory)
    template = tokenizer.chat_template.replace(QWEN_PLACEHOLDER, "<image>")
    tiles = Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(tiles, tokenizer, 4, chat_template=template)
    vision_options = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "patch_size": 8,
    }
    config = transformers.Idefics3Config(
        text_config=SHAPE | {"model_type": "mistral", "sliding_window": window},
        vision_config=vision_options | {"num_attention_heads": 2, "image_size": 32},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    network = transformers.Idefics3ForConditionalGeneration(config)
    model = PolicyModel(network, SampleEncoder(tokenizer, processor), ModelConfig(name="tiles"))
    assert model.supports_packing == (window is None)
    assert_matches_reference(model, make_samples(model.encoder))


def test_a_model_that_marks_its_image_tokens_gets_its_processors_inputs(
    text_model_directory, screenshot
):
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        text_model_directory, extra_special_tokens=names
    )
    template = tokenizer.chat_template.replace(QWEN_PLACEHOLDER, "<boi>")
    images = Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)
    encoder, png = SampleEncoder(tokenizer, processor), screenshot(0)
    parts = [{"type": "text", "text": "pay"}, {"type": "image", "image": png}]
    messages = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    expected = processor(text=text, images=[Image.open(io.BytesIO(png))], return_tensors="pt")
    del expected["attention_mask"]
    assert_close(encoder.build_model_inputs(encoder.encode_prompt(messages)), dict(expected))
    assert tokenizer.image_token_id in encoder.banned_ids


def test_positions_are_those_of_qwens_own_rope_index(vision_model_directory, make_samples):
    model = load_test_model(vision_model_directory)
    for sample in make_samples(model.encoder):
        inputs = model.encoder.build_model_inputs(sample)
        del inputs["pixel_values"]
        expected, _ = model.network.model.get_rope_index(**inputs)
        np.testing.assert_array_equal(sample.positions, expected[:, 0])


def test_logprobs_follow_temperature_and_banned_tokens(
    vision_model_directory, make_samples, monkeypatch
):
    monkeypatch.setattr(model_module, "LOGITS_PER_CHUNK", 5 * 1024)
    model = load_test_model(vision_model_directory)
    samples, banned_ids = make_samples(model.encoder), model.encoder.banned_ids
    expected = [compute_reference_logprobs(model, sample, 0.7, banned_ids) for sample in samples]
    actual = model.compute_logprobs(samples, temperature=0.7, banned_ids=banned_ids)
    assert_close(actual, expected, atol=1e-4, rtol=0)
    assert_matches_reference(model, samples)


def test_each_distinct_screenshot_is_encoded_once(vision_model_directory, make_samples):
    model = load_test_model(vision_model_directory, pack_tokens=1)
    samples = make_samples(model.encoder)
    first = model.compute_logprobs(samples)
    model.compute_logprobs(samples)
    assert model.vision_cache.encoded_count == 5
    model.vision_cache.reset_capacity(0)
    assert_close(model.compute_logprobs(samples), first)
    assert model.vision_cache.encoded_count == 5 + 9


def test_oversized_sample_is_rejected(vision_model_directory, make_samples):
    model = load_test_model(vision_model_directory, max_length=30)
    with pytest.raises(TrainingError, match=r"over model.max_length \(30\)"):
        model.compute_logprobs(make_samples(model.encoder))


def test_a_sample_without_a_reply_is_refused(text_model_directory):
    model = load_test_model(text_model_directory)
    with pytest.raises(TrainingError, match="would train nothing"):
        model.compute_logprobs([model.encoder.encode_prompt([{"role": "user", "content": "pay"}])])


@pytest.mark.parametrize("lora", [None, LoraConfig()])
def test_the_vision_encoder_is_frozen(vision_model_directory, lora):
    trained = [
        n
        for n, p in load_test_model(vision_model_directory, lora=lora).named_parameters()
        if p.requires_grad
    ]
    assert trained
    assert all("language_model" in name and ("lora_" in name) == bool(lora) for name in trained)


def test_a_lora_target_that_matches_nothing_is_refused(text_model_directory):
    with pytest.raises(TrainingError, match="no layer is called query. The decoder has down_proj"):
        load_test_model(text_model_directory, lora=LoraConfig(targets=("q_proj", "query")))


def test_cpu_uses_float32_for_a_bfloat16_checkpoint(text_model_directory, tmp_path):
    model = load_test_model(text_model_directory, dtype="bfloat16")
    model.network.save_pretrained(tmp_path)
    model.encoder.save(tmp_path)
    assert load_test_model(tmp_path).dtype == (
        torch.bfloat16 if torch.cuda.is_available() else torch.float32
    )


def test_load_error_names_the_directory(tmp_path):
    with pytest.raises(TrainingError, match=f"Cannot load the model {tmp_path}"):
        load_test_model(tmp_path)


def test_forward_override_is_removed_after_an_exception(text_model_directory):
    model = load_test_model(text_model_directory)
    with pytest.raises(KeyError), layers.override_forward(model.layers, print):
        raise KeyError
    assert not any("forward" in vars(layer) for layer in model.layers)


@pytest.mark.parametrize(("fitting_layer_count", "expected_call_count"), [(2, 2), (1, 3), (0, 4)])
def test_only_the_layers_that_do_not_fit_are_recomputed(
    text_model_directory, make_samples, monkeypatch, fitting_layer_count, expected_call_count
):
    readings = iter([2**40] * fitting_layer_count + [0] * 2)
    monkeypatch.setattr(layers, "_get_free_host_bytes", lambda: next(readings))
    model, calls = load_test_model(text_model_directory), []
    for layer in model.layers:
        layer.mlp.register_forward_pre_hook(lambda module, _: calls.append(module))
    for _, logprobs in model.iter_forward_passes(make_samples(model.encoder), 1.0, ()):
        logprobs.sum().backward()
    assert len(calls) == expected_call_count


def test_the_fused_lora_layer_has_pefts_gradients(text_model_directory, make_samples):
    network = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SHAPE))
    config = ModelConfig(name="biased", lora=LoraConfig())
    model = PolicyModel(network, SampleEncoder.load(str(text_model_directory)), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name or "bias" in name:
            torch.nn.init.normal_(weight, std=0.2)
    sample = make_samples(model.encoder)[0]
    compute_reference_logprobs(model, sample).sum().backward()
    fused = pop_gradients(model)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.Linear):
            module.__class__ = peft.tuners.lora.Linear
    compute_reference_logprobs(model, sample).sum().backward()
    assert_close(fused, pop_gradients(model), atol=1e-4, rtol=1e-3)
