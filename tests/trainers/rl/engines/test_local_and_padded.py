from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, Gemma2Config, GPT2Config, LlamaConfig, Qwen2Config

from atmem_trainers.config import LoraConfig
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.random_models import randomize_adapters
from atmem_trainers.rl.engines import local
from atmem_trainers.rl.engines.decoding import BatchDecoder
from atmem_trainers.rl.engines.local import BatchGenerator, LocalEngine
from atmem_trainers.rl.engines.padded import PaddedEngine


@pytest.fixture(params=["text", "vision"])
def learner(request, make_learner):
    return make_learner(
        request.getfixturevalue(f"{request.param}_model_directory"), pack_tokens=200
    )


def compute_reference_logprobs(model, request, tokens, temperature):
    """Use the network's own forward pass, without the trainer's or the engine's code."""
    inputs = model.encoder.build_model_inputs(
        model.encoder.append_reply_tokens(request.prompt, tokens)
    )
    with torch.no_grad():
        logits = model.network(**inputs).logits[0, -len(tokens) - 1 : -1] / temperature
    logits[:, list(model.encoder.banned_ids)] = -torch.inf
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()


def assert_sampled_from(model, requests, completions, temperature=1.0):
    for request, completion in zip(requests, completions, strict=True):
        expected = compute_reference_logprobs(model, request, completion.tokens, temperature)
        assert completion.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("engine", [LocalEngine, PaddedEngine])
def test_logprobs_are_the_models_own_at_the_sampling_temperature(learner, make_requests, engine):
    model = learner.model
    steps = [make_requests(model.encoder, step) for step in (0, 1, 2, 1)]
    with engine(0.7).serve_weights(learner) as generate:
        replies = [generate(requests) for requests in steps]
    for requests, completions in zip(steps, replies, strict=True):
        assert_sampled_from(model, requests, completions, 0.7)


def test_sampled_and_recomputed_logprobs_agree(learner, make_requests):
    encoder = learner.model.encoder
    requests = make_requests(encoder, 2)
    with LocalEngine(1.3).serve_weights(learner) as generate:
        completions = generate(requests)
    samples = [
        encoder.append_reply_tokens(r.prompt, c.tokens)
        for r, c in zip(requests, completions, strict=True)
    ]
    recomputed = learner.model.compute_logprobs(
        samples, temperature=1.3, banned_ids=encoder.banned_ids
    )
    for completion, logprobs in zip(completions, recomputed, strict=True):
        assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_a_reply_depends_on_its_seed_and_not_on_the_engine_or_the_batch(
    learner, make_requests, monkeypatch
):
    requests = make_requests(learner.model.encoder, 1)
    with PaddedEngine(1).serve_weights(learner) as generate:
        expected = [completion.tokens for completion in generate(requests)]
    assert len({tuple(tokens[:5]) for tokens in expected}) == 6
    allocate = BatchGenerator._allocate_cache
    # With only two slots, the second call needs three batches.
    monkeypatch.setattr(
        BatchGenerator, "_allocate_cache", lambda self, _, width: allocate(self, 2, width)
    )
    with LocalEngine(1).serve_weights(learner) as generate:
        assert [completion.tokens for completion in generate(requests[:2])] == expected[:2]
        assert [completion.tokens for completion in generate(requests[::-1])] == expected[::-1]


def test_later_episodes_get_their_own_cache_slots(learner, make_requests, monkeypatch):
    batch_sizes, run = [], BatchDecoder.decode_replies
    monkeypatch.setattr(
        BatchDecoder,
        "decode_replies",
        lambda *arguments: batch_sizes.append(len(arguments[1])) or run(*arguments),
    )
    requests = make_requests(learner.model.encoder, 1)
    with LocalEngine(1).serve_weights(learner) as generate:
        generate(requests[:2])
        generate(requests)
    assert batch_sizes == [2, 6]


def test_shared_tokens_are_computed_once_and_kept_between_steps(learner, make_requests):
    model, computed = learner.model, []
    model.layers[0].register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].shape[1]))
    first, second = (make_requests(model.encoder, step, max_tokens=6) for step in (3, 4))
    with LocalEngine(1).serve_weights(learner) as generate:
        for requests, max_fraction in ((first, 0.55), (second, 0.3)):
            computed.clear()
            completions = generate(requests)
            total_tokens = sum(len(request.prompt) for request in requests)
            cached = sum(completion.cached_tokens for completion in completions)
            replies = sum(len(completion.tokens) - 1 for completion in completions)
            assert sum(computed) == total_tokens - cached + replies
            assert total_tokens - cached < max_fraction * total_tokens


def test_each_screenshot_is_encoded_once(make_learner, vision_model_directory, make_requests):
    learner = make_learner(vision_model_directory)
    with LocalEngine(1).serve_weights(learner) as generate:
        for step in range(3):
            generate(make_requests(learner.model.encoder, step))
    assert learner.model.vision_cache.encoded_count == 4


@pytest.mark.parametrize("engine", [LocalEngine, PaddedEngine])
def test_a_vision_placeholder_is_never_sampled(
    make_learner, vision_model_directory, make_requests, engine
):
    learner = make_learner(vision_model_directory)
    banned_ids = list(learner.model.encoder.banned_ids)

    def boost_banned_logits(_, __, logits):
        logits[..., banned_ids] += 100

    learner.model.network.lm_head.register_forward_hook(boost_banned_logits)
    with engine(1).serve_weights(learner) as generate:
        completions = generate(make_requests(learner.model.encoder, 0))
    assert not {token for completion in completions for token in completion.tokens} & set(
        banned_ids
    )


@pytest.mark.parametrize("engine", [LocalEngine, PaddedEngine])
def test_a_reply_ends_with_its_stop_token_or_at_its_limit(learner, make_requests, engine):
    encoder = learner.model.encoder
    requests = make_requests(encoder, 0)
    encoder.stop_ids = (0,)
    with engine(1).serve_weights(learner) as generate:
        full = [completion.tokens for completion in generate(requests)]
    assert [len(tokens) for tokens in full] == [12, 11, 10, 9, 8, 7]
    encoder.stop_ids = (full[0][3], full[4][0])
    with engine(1).serve_weights(learner) as generate:
        stopped = [completion.tokens for completion in generate(requests)]
    assert stopped == [full[0][:4], *full[1:4], full[4][:1], full[5]]


def test_finished_slots_can_stay_in_a_fixed_size_batch(learner, make_requests, monkeypatch):
    step = BatchDecoder._decode_step
    monkeypatch.setattr(BatchDecoder, "_decode_step", lambda self, _: step(self, 6))
    steps = [make_requests(learner.model.encoder, index) for index in (3, 3, 2)]
    steps[1] = steps[1][1::2]
    with LocalEngine(1).serve_weights(learner) as generate:
        replies = [generate(requests) for requests in steps]
    for requests, completions in zip(steps, replies, strict=True):
        assert_sampled_from(learner.model, requests, completions)


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=4)])
def test_weight_update_invalidates_the_cache(
    make_learner, text_model_directory, make_requests, lora
):
    learner, engine = make_learner(text_model_directory, lora=lora), LocalEngine(1)
    requests = make_requests(learner.model.encoder, 1)
    with engine.serve_weights(learner) as generate:
        before = generate(requests)
    sample = learner.model.encoder.append_reply_tokens(requests[0].prompt, before[0].tokens)
    learner.step([sample], lambda _, logprobs: logprobs.sum(), 1)
    with engine.serve_weights(learner) as generate:
        after = generate(requests)
    assert after[0].logprobs != pytest.approx(before[0].logprobs, abs=1e-2)
    assert_sampled_from(learner.model, requests, after)


SMALL_SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@pytest.mark.parametrize(
    ("config", "engine"),
    [
        (LlamaConfig(**SMALL_SHAPE, intermediate_size=32, initializer_range=0.2), LocalEngine),
        (GPT2Config(**SMALL_SHAPE, initializer_range=0.2), PaddedEngine),
        (
            Gemma2Config(**SMALL_SHAPE, intermediate_size=32, head_dim=8, sliding_window=8),
            PaddedEngine,
        ),
    ],
    ids=["llama", "gpt2", "gemma2"],
)
def test_other_architectures_sample_from_their_own_distribution(
    make_learner, make_requests, text_model_directory, tmp_path, config, engine
):
    network = AutoModelForCausalLM.from_config(config)
    network.generation_config.update(do_sample=True, repetition_penalty=1.5, top_k=2)
    network.save_pretrained(tmp_path)
    SampleEncoder.load(str(text_model_directory)).save(tmp_path)
    learner = make_learner(tmp_path)
    assert learner.model.supports_packing == (engine is LocalEngine)
    requests = [replace(r, max_tokens=5) for r in make_requests(learner.model.encoder, 1)]
    with engine(1).serve_weights(learner) as generate:
        completions = generate(requests)
    assert_sampled_from(learner.model, requests, completions)
    assert learner.model.network.generation_config.repetition_penalty == 1.5


@pytest.mark.parametrize("lora", [None, LoraConfig(targets=("q_proj", "up_proj", "down_proj"))])
@pytest.mark.parametrize("has_biases", [False, True])
def test_fused_layers_sample_from_the_models_distribution(
    make_learner, make_requests, vision_model_directory, tmp_path, monkeypatch, lora, has_biases
):
    if has_biases:
        network = AutoModelForCausalLM.from_config(
            Qwen2Config(
                **SMALL_SHAPE, intermediate_size=32, num_key_value_heads=2, initializer_range=0.2
            )
        )
        for name, weight in network.named_parameters():
            if "bias" in name:
                torch.nn.init.normal_(weight)
        network.save_pretrained(tmp_path)
        SampleEncoder.load(str(vision_model_directory)).tokenizer.save_pretrained(tmp_path)
    learner = make_learner(tmp_path if has_biases else vision_model_directory, lora=lora)
    model, module_calls = learner.model, []
    randomize_adapters(model)
    model.layers[0].mlp.register_forward_pre_hook(lambda *_: module_calls.append(1))
    monkeypatch.setattr(local, "_can_fuse_weights", lambda _: True)
    requests, engine = make_requests(model.encoder, 1), LocalEngine(1)
    with engine.serve_weights(learner) as generate:
        completions = generate(requests)
    assert not module_calls
    assert engine.stats.step_count == max(len(completion.tokens) for completion in completions)
    assert_sampled_from(model, requests, completions)


def test_decoding_step_has_no_host_synchronization(learner, make_requests, monkeypatch):
    operators, step = set(), BatchDecoder._decode_step

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    def record_step(self, size):
        with OperatorRecorder():
            step(self, size)

    monkeypatch.setattr(BatchDecoder, "_decode_step", record_step)
    with LocalEngine(1).serve_weights(learner) as generate:
        generate(make_requests(learner.model.encoder, 0, max_tokens=6))
    assert "slot_attention" in operators
    assert not operators & {"_local_scalar_dense", "nonzero", "lift_fresh", "equal", "isin"}
