"""Attention over a pack, in which each branch attends only to its own path.

The cost therefore depends on the samples' lengths, and not on the square of the pack's length. Keys
and values are gathered along the paths. A branch is the suffix of its path, so this is ordinary
causal attention aligned at the last token.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from atmem_trainers.data.prefix_tree import SamplePack
from atmem_trainers.distributed import copy_to_device
from atmem_trainers.modeling.flash_attention import compute_tree_flash_attention
from atmem_trainers.modeling.prefix_kv import PrefixKvStack

TREE_ATTENTION = "atmem_tree"
_ROOT_LENGTH_MULTIPLE = 128
_MIN_ROOT_LENGTH = 512


class AttentionPaths(NamedTuple):
    """The index tensors that describe a pack's paths to an attention kernel.

    Attributes:
        key_indices: The concatenated paths, as token indices in the pack.
        offsets: Row 0 has the start of each branch, and row 1 the start of each path. Row 2 repeats
            the length of the root prefix, which is omitted from the other paths and is a path
            itself.
        host_offsets: A copy of `offsets` in host memory.
    """

    key_indices: Tensor
    offsets: Tensor
    host_offsets: Tensor

    @classmethod
    def from_pack(cls, pack: SamplePack, template_tensor: Tensor) -> "AttentionPaths":
        """Build the index tensors of `pack`, for the device and dtype of `template_tensor`."""
        branches = zip(pack.branches, pack.paths, strict=True)
        paths = [(len(branch), path) for branch, path in branches if len(branch)]
        shared_length = min(
            (len(path) - query_length for query_length, path in paths[1:]), default=0
        )
        root_length = (
            shared_length - shared_length % _ROOT_LENGTH_MULTIPLE
            if shared_length >= _MIN_ROOT_LENGTH and _should_split_root(template_tensor)
            else 0
        )
        if root_length:
            remainders = [
                (min(query_length, len(path) - root_length), path[root_length:])
                for query_length, path in paths
            ]
            paths = [
                (root_length, np.arange(root_length)),
                *(pair for pair in remainders if pair[0]),
            ]
        lengths = np.array([(0, 0), *((query_length, len(path)) for query_length, path in paths)])
        offsets = np.array([*lengths.T.cumsum(1), [root_length] * len(lengths)], np.int32)
        key_indices = np.concatenate([path for _, path in paths])
        return cls(
            copy_to_device(key_indices, template_tensor.device),
            copy_to_device(offsets, template_tensor.device),
            torch.from_numpy(offsets),
        )


def compute_tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    paths: AttentionPaths,
    prefix_state: tuple[PrefixKvStack, int] | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute attention for transformers, on tensors of [1, heads, tokens, head size].

    `prefix_state` is the stack that stores the pack's shared prefixes, and their total length.
    """
    if prefix_state:
        prefix_stack, start = prefix_state
        key, value = prefix_stack.append_states(module.layer_idx, start, key, value)
    if supports_flash_attention(query):
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return compute_tree_flash_attention(query, key, value, *paths, scaling)[0][None], None
    branch_lengths, path_lengths = paths.host_offsets[:2].diff().tolist()
    if len(branch_lengths) > 1:
        key, value = (tensor.index_select(2, paths.key_indices) for tensor in (key, value))
    parts = query.split(branch_lengths, 2), key.split(path_lengths, 2), value.split(path_lengths, 2)
    return attend_per_sequence(*parts, scaling), None


def attend_per_sequence(
    queries: Sequence[Tensor], keys: Sequence[Tensor], values: Sequence[Tensor], scale: float
) -> Tensor:
    """Compute causal attention for sequences whose queries are their last tokens.

    Each input is [1, heads, tokens, head size]. The result is [1, all queries, heads, head size].
    """
    sizes = [(query.shape[2], key.shape[2]) for query, key in zip(queries, keys, strict=True)]
    mask_row_count = max(
        (query_length for query_length, key_length in sizes if 1 < query_length < key_length),
        default=0,
    )
    mask = _build_causal_mask(
        mask_row_count, max(key_length for _, key_length in sizes), keys[0].dtype, keys[0].device
    )
    attend = partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
    outputs = []
    for query, key, value, (query_length, key_length) in zip(
        queries, keys, values, sizes, strict=True
    ):
        if query_length == 1:
            # Heads that share keys become rows, because a single bfloat16 row is slow on a CPU.
            output = attend(query.reshape(1, key.shape[1], -1, key.shape[3]), key, value)
        elif query_length == key_length:
            output = attend(query, key, value, is_causal=True)
        else:
            mask_slice = mask[-query_length:, -key_length:]
            # The GPU kernel rejects a mask that starts at an unaligned address.
            output = attend(
                query, key, value, mask_slice if mask_slice.is_cpu else mask_slice.clone()
            )
        outputs.append(output.reshape(query.shape).transpose(1, 2))
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


@lru_cache(maxsize=1)
def _build_causal_mask(
    row_count: int, column_count: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Build a mask that all layers share. Each sequence uses its bottom-right corner."""
    mask = torch.full((row_count, column_count), -torch.inf, dtype=dtype, device=device)
    return mask.triu_(column_count - row_count + 1)


def supports_flash_attention(template_tensor: Tensor) -> bool:
    """Return whether the flash kernel supports the device and dtype of `template_tensor`."""
    return template_tensor.is_cuda and template_tensor.dtype == torch.bfloat16


def _should_split_root(template_tensor: Tensor) -> bool:
    """Return whether the GPU is a Hopper, where cuDNN's speed outweighs the cost of a merge."""
    if not supports_flash_attention(template_tensor):
        return False
    return torch.cuda.get_device_capability(template_tensor.device) == (9, 0)


AttentionInterface.register(TREE_ATTENTION, compute_tree_attention)
