"""Triton kernels for attention with one query token per cache slot.

Flash attention's variable-length kernel runs one thread block per slot and head, which leaves most
of the memory bandwidth unused. Here each slot's keys are split among many blocks, and a second
kernel merges their results by log-sum-exp.
"""

# Triton reads annotations as kernel argument types, and its decorator is untyped.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

_KEYS_PER_BLOCK = 64
_SPLIT_COUNT = 8
_MIN_DOT_SIZE = 16
_WARPS = 4
_STAGES = 3


def store_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    write_indices: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    scale: float,
) -> Tensor:
    """Write each slot's new key and value to `cache`, and return its attention output.

    Args:
        query: [slots, heads, head size].
        key: [slots, key heads, head size].
        value: The same shape as `key`.
        cache: One layer's contiguous [key or value, tokens, key heads, head size].
        write_indices: The cache index of each slot's new token.
        key_starts: The cache index of each slot's first token.
        key_lengths: Each slot's token count, including the new token.
        scale: The factor of the attention scores.
    """
    query, key, value = (
        x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in (query, key, value)
    )
    slot_count, head_count, head_size = query.shape
    key_head_count = key.shape[1]
    partials = query.new_empty(slot_count, head_count, _SPLIT_COUNT, head_size, dtype=torch.float32)
    logsumexps = partials.new_empty(partials.shape[:3])
    output = query.new_empty(query.shape)
    common_arguments = query, query.stride(0), *cache, partials, logsumexps, scale
    sizes = {
        "head_count": head_count,
        "key_head_count": key_head_count,
        "head_size": head_size,
        "padded_size": max(_MIN_DOT_SIZE, triton.next_power_of_2(head_size)),
        "split_count": _SPLIT_COUNT,
    }
    _attend_to_split[key_head_count, _SPLIT_COUNT, slot_count](
        *common_arguments,
        key_starts,
        key_lengths,
        row_count=max(_MIN_DOT_SIZE, triton.next_power_of_2(head_count // key_head_count)),
        block_size=_KEYS_PER_BLOCK,
        num_warps=_WARPS,
        num_stages=_STAGES,
        **sizes,
    )
    _merge_splits[head_count, slot_count](
        *common_arguments,
        key,
        key.stride(0),
        value,
        value.stride(0),
        write_indices,
        output,
        num_warps=1,
        **sizes,
    )
    return output


@triton.jit
def _attend_to_split(
    query,
    query_stride,
    keys,
    values,
    partials,
    logsumexps,
    scale,
    key_starts,
    key_lengths,
    row_count: tl.constexpr,
    block_size: tl.constexpr,
    head_count: tl.constexpr,
    key_head_count: tl.constexpr,
    head_size: tl.constexpr,
    padded_size: tl.constexpr,
    split_count: tl.constexpr,
):
    """Attend to one split of a slot's cached keys, for all query heads of one key head."""
    key_head, split, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    group_size: tl.constexpr = head_count // key_head_count
    cached_count = tl.load(key_lengths + slot) - 1
    split_size = tl.cdiv(cached_count, split_count * block_size) * block_size
    end = tl.minimum((split + 1) * split_size, cached_count)
    slot_offset = (tl.load(key_starts + slot).to(tl.int64) * key_head_count + key_head) * head_size

    rows, features = tl.arange(0, row_count), tl.arange(0, padded_size)[None, :]
    heads = key_head * group_size + rows
    is_query = (rows < group_size)[:, None] & (features < head_size)
    q = tl.load(query + slot * query_stride + heads[:, None] * head_size + features, is_query, 0.0)
    maximum = tl.full([row_count], -float("inf"), tl.float32)
    total = tl.zeros([row_count], tl.float32)
    output = tl.zeros([row_count, padded_size], tl.float32)
    for start in range(split * split_size, end, block_size):
        tokens = start + tl.arange(0, block_size)
        offsets = slot_offset + tokens[:, None] * (key_head_count * head_size) + features
        is_key = (tokens < end)[:, None] & (features < head_size)
        k, v = tl.load(keys + offsets, is_key, 0.0), tl.load(values + offsets, is_key, 0.0)
        scores = tl.where((tokens < end)[None, :], tl.dot(q, tl.trans(k)) * scale, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        total = total * decay + tl.sum(weights, 1)
        output = output * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        maximum = new_maximum

    # A split with no keys has a zero output and a log-sum-exp of minus infinity.
    total = tl.maximum(total, 1.0)
    indices = (slot * head_count + heads) * split_count + split
    tl.store(partials + indices[:, None] * head_size + features, output / total[:, None], is_query)
    tl.store(logsumexps + indices, maximum + tl.log(total), rows < group_size)


@triton.jit
def _merge_splits(
    query,
    query_stride,
    keys,
    values,
    partials,
    logsumexps,
    scale,
    key,
    key_stride,
    value,
    value_stride,
    write_indices,
    output,
    head_count: tl.constexpr,
    key_head_count: tl.constexpr,
    head_size: tl.constexpr,
    padded_size: tl.constexpr,
    split_count: tl.constexpr,
):
    """Merge one head's splits with the new token's term, and store that token in the cache."""
    head, slot = tl.program_id(0), tl.program_id(1)
    group_size: tl.constexpr = head_count // key_head_count
    features = tl.arange(0, padded_size)
    is_feature = features < head_size
    key_offsets = head // group_size * head_size + features
    q = tl.load(query + slot * query_stride + head * head_size + features, is_feature, 0.0)
    k = tl.load(key + slot * key_stride + key_offsets, is_feature, 0.0)
    v = tl.load(value + slot * value_stride + key_offsets, is_feature, 0.0)
    indices = (slot * head_count + head) * split_count + tl.arange(0, split_count)
    parts = tl.load(partials + indices[:, None] * head_size + features, is_feature[None, :], 0.0)
    part_scores = tl.load(logsumexps + indices)
    cache_offsets = tl.load(write_indices + slot) * (key_head_count * head_size) + key_offsets

    score = tl.sum(q.to(tl.float32) * k.to(tl.float32)) * scale
    maximum = tl.maximum(score, tl.max(part_scores))
    weight, part_weights = tl.exp(score - maximum), tl.exp(part_scores - maximum)
    merged = weight * v.to(tl.float32) + tl.sum(parts * part_weights[:, None], 0)
    merged /= weight + tl.sum(part_weights)
    tl.store(output + (slot * head_count + head) * head_size + features, merged, is_feature)
    if head % group_size == 0:
        tl.store(keys + cache_offsets, k, is_feature)
        tl.store(values + cache_offsets, v, is_feature)
