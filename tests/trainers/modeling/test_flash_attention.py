"""The GPU attention path, with CPU reference implementations of its two kernels."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

from atmem_trainers.config import ModelConfig
from atmem_trainers.data.prefix_tree import pack_samples
from atmem_trainers.data.samples import Sample
from atmem_trainers.modeling import attention, layers
from atmem_trainers.modeling.attention import (
    AttentionPaths,
    attend_per_sequence,
    compute_tree_attention,
)
from atmem_trainers.modeling.model import load_model

QUERY_HEADS_PER_KEY = 2


def compute_scores(q, k, scale, causal):
    scores = q @ k.repeat_interleave(QUERY_HEADS_PER_KEY, -3).mT * scale
    rows, columns = scores.shape[-2:]
    is_future = torch.ones(rows, columns, dtype=torch.bool).triu(columns - rows + 1)
    return scores.masked_fill(is_future & causal, -torch.inf)


def attend_forward(q, k, v, scale, causal):
    scores = compute_scores(q, k, scale, causal)
    return scores.softmax(-1) @ v.repeat_interleave(QUERY_HEADS_PER_KEY, -3), scores.logsumexp(
        -1, keepdim=True
    )


def attend_backward(grad, q, k, v, output, logsumexp, scale, causal):
    """Compute gradients from the given `output` and `logsumexp`, as the kernels do."""
    weights = (compute_scores(q, k, scale, causal) - logsumexp).exp()
    k, v = (x.repeat_interleave(QUERY_HEADS_PER_KEY, -3) for x in (k, v))
    grad_scores = weights * (grad @ v.mT - (grad * output).sum(-1, keepdim=True)) * scale
    grouped = (
        x.unflatten(-3, (-1, QUERY_HEADS_PER_KEY)).sum(-3)
        for x in (grad_scores.mT @ q, weights.mT @ grad)
    )
    return grad_scores @ k, *grouped


def apply_per_sequence(kernel, tensors, offsets, scale):
    slices = [
        [x[start:end].transpose(0, 1) for start, end in itertools.pairwise(edges.tolist())]
        for x, edges in zip(tensors, offsets, strict=True)
    ]
    results = [kernel(*parts, scale, True) for parts in zip(*slices, strict=True)]
    return [torch.cat(x, 1).transpose(0, 1).contiguous() for x in zip(*results, strict=True)]


def fake_flash_forward(q, k, v, query_offsets, key_offsets, *_, scale):
    output, logsumexp = apply_per_sequence(
        attend_forward, (q, k, v), (query_offsets, key_offsets, key_offsets), scale
    )
    return output, logsumexp[..., 0].T.contiguous(), *[torch.empty(0)] * 3


def fake_flash_backward(grad, q, k, v, output, logsumexp, query_offsets, key_offsets, *_, scale):
    tensors = grad, q, k, v, output, logsumexp.T[..., None]
    return tuple(
        apply_per_sequence(
            attend_backward,
            tensors,
            (query_offsets, query_offsets, key_offsets, key_offsets, query_offsets, query_offsets),
            scale,
        )
    )


def fake_cudnn_forward(q, k, v, *_, scale):
    empty = torch.empty(0)
    return *attend_forward(q, k, v, scale, False), empty, empty, 0, 0, empty, empty, empty


@pytest.fixture(scope="module", autouse=True)
def cpu_kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in {
            "_flash_attention_forward": fake_flash_forward,
            "_flash_attention_backward": fake_flash_backward,
            "_scaled_dot_product_cudnn_attention": fake_cudnn_forward,
            "_scaled_dot_product_cudnn_attention_backward": (
                lambda *arguments, scale: attend_backward(*arguments[:6], scale, False)
            ),
        }.items():
            library.impl(name, kernel, "CPU")
        yield


def compute_output_and_gradients(pack, tensors):
    paths = AttentionPaths.from_pack(pack, tensors[0])
    output, _ = compute_tree_attention(None, *tensors, None, scaling=0.4, paths=paths)
    return paths, [output, *torch.autograd.grad(output.sin().sum(), tensors)]


@settings(max_examples=60)
@given(st.integers(0, 9), st.lists(st.lists(st.integers(1, 2), max_size=6), min_size=1, max_size=5))
def test_root_prefix_and_branches_merge_into_plain_attention(shared_length, suffixes):
    rows = [np.array([0] * shared_length + [*suffix, 3, 3]) for suffix in suffixes]
    (pack,) = pack_samples([Sample(row, 0 * row, (), 1) for row in rows], 1000)
    torch.manual_seed(0)
    tensors = [torch.randn(1, heads, len(pack.tokens), 8).requires_grad_() for heads in (4, 2, 2)]
    _, expected = compute_output_and_gradients(pack, tensors)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "supports_flash_attention", lambda _: True)
        patch.setattr(attention, "_should_split_root", lambda _: True)
        patch.setattr(attention, "_ROOT_LENGTH_MULTIPLE", 2)
        patch.setattr(attention, "_MIN_ROOT_LENGTH", 4)
        paths, actual = compute_output_and_gradients(pack, tensors)
    if shared_length >= 4 and len(set(map(tuple, suffixes))) > 1:
        assert paths.host_offsets[2, 0] >= shared_length - 1
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_one_graph_serves_every_layer_and_pack(text_model_directory, make_samples, monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(layers, "compile_function", lambda run: torch.compile(run, backend=counter))
    model = load_model(ModelConfig(name=str(text_model_directory)))
    samples = make_samples(model.encoder)
    expected = model.compute_logprobs(samples)
    for module in (attention, layers):
        monkeypatch.setattr(module, "supports_flash_attention", lambda _: True)
    monkeypatch.setattr(attention, "_should_split_root", lambda _: False)
    for count in (1, 4, 8):
        [(pack, logprobs)] = model.iter_forward_passes(samples[:count], 1.0, ())
        assert_close(logprobs, torch.cat([expected[index] for index in pack.indices]))
    assert counter.frame_count == 1


def test_gpu_masks_start_at_an_aligned_address(monkeypatch):
    offsets = []

    def kernel(query, key, value, mask, **_):
        offsets.append(mask.storage_offset())
        return query

    monkeypatch.setattr(attention, "scaled_dot_product_attention", kernel)
    queries, keys = ([torch.empty(1, 2, n, 8, device="meta") for n in x] for x in ((3, 2), (16, 7)))
    attend_per_sequence(queries, keys, keys, 1.0)
    assert [offset % 8 for offset in offsets] == [0, 0]
