"""A preallocated KV cache with one slot per sequence, and attention over it.

The tokens of all sequences pass through the model as one row without padding. The cache has a fixed
address and lengths are tensors, so that a CUDA graph can replay a step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._triton import has_triton
from transformers import AttentionInterface, PreTrainedConfig

from atmem_trainers.modeling.attention import attend_per_sequence
from atmem_trainers.modeling.layers import compile_function, mark_dynamic_lengths, override_forward
from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.rl.engines.fused_layers import FusedWeights, run_fused_layer

_SLOT_ATTENTION = "atmem_slots"
# The pass and the layer index bypass the compiled code, so that one graph serves every layer and
# every batch.
_current_pass: ContextVar[tuple["CachePass", int, bool]] = ContextVar("cache_pass")


def get_token_kv_shape(config: PreTrainedConfig) -> tuple[int, int, int, int]:
    """Return the shape of one token's cache entry: layers, key and value, heads, head size."""
    head_count = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // head_count
    return config.num_hidden_layers, 2, config.num_key_value_heads, head_size


@dataclass(frozen=True)
class CachePass:
    """The sequences in one forward pass. Cache indices count tokens from the first slot."""

    storage: Tensor  # [layers, key or value, tokens, heads, head size]
    slot_length: int
    write_indices: Tensor  # The cache index of each new token.
    query_starts: Tensor  # The index of each sequence's first new token, then the total.
    key_starts: Tensor  # The cache index of each sequence's start, then one unused entry.
    key_lengths: Tensor  # Each sequence's length, including its new tokens.
    max_query_length: int


class SlotKvCache:
    """A KV cache with `slot_count` slots of `slot_length` tokens."""

    def __init__(
        self, config: PreTrainedConfig, slot_count: int, slot_length: int, template_tensor: Tensor
    ) -> None:
        layer_count, pair, head_count, head_size = get_token_kv_shape(config)
        self.slot_count, self.slot_length = slot_count, slot_length
        self._storage = template_tensor.new_empty(
            layer_count, pair, slot_count * slot_length, head_count, head_size
        )

    def copy_tokens(self, source_slot: int, target_slot: int, start: int, end: int) -> None:
        """Copy the tokens from `start` to `end` of `source_slot` to `target_slot`."""
        slots = self._storage.unflatten(2, (self.slot_count, self.slot_length))
        slots[:, :, target_slot, start:end] = slots[:, :, source_slot, start:end]

    def build_prefill_pass(self, spans: list[tuple[int, int, int]]) -> CachePass:
        """Return a pass that fills each `(slot, start, end)` of `spans`."""
        slots, starts, ends = torch.tensor(spans).T
        write_indices = [
            torch.arange(start, end) + slot * self.slot_length for slot, start, end in spans
        ]
        device = self._storage.device
        return self._build_pass(
            torch.cat(write_indices).to(device),
            functional.pad((ends - starts).cumsum(0), (1, 0)).to(device),
            slots.to(device),
            ends.to(device),
            int((ends - starts).max()),
        )

    def build_decode_pass(self, slots: Tensor, lengths: Tensor, is_active: Tensor) -> CachePass:
        """Return a pass that adds one token to each slot. An inactive slot reads only one key."""
        query_starts = torch.arange(len(slots) + 1, device=slots.device)
        return self._build_pass(
            slots * self.slot_length + lengths, query_starts, slots, lengths * is_active + 1, 1
        )

    def _build_pass(
        self,
        write_indices: Tensor,
        query_starts: Tensor,
        slots: Tensor,
        lengths: Tensor,
        max_query_length: int,
    ) -> CachePass:
        starts = functional.pad(slots, (0, 1), value=self.slot_count) * self.slot_length
        return CachePass(
            self._storage,
            self.slot_length,
            write_indices,
            query_starts.int(),
            starts.int(),
            lengths.int(),
            max_query_length,
        )


@contextmanager
def use_slot_attention(model: PolicyModel, fused_weights: Sequence[FusedWeights]) -> Iterator[None]:
    """Make the decoder layers accept a `cache_pass` argument. On a GPU, also compile them.

    `fused_weights` has one entry per layer, or is empty to run the layers' own modules.
    """
    prefill, decode = _run_layer, _run_decoding_step
    if model.config.compile and model.device.type == "cuda":
        prefill, decode = compile_function(prefill), compile_function(decode)

    def forward(
        layer: Any, hidden: Tensor, position_embeddings: Any, cache_pass: CachePass
    ) -> Tensor:
        mark_dynamic_lengths(hidden, *position_embeddings)
        index, run = (
            layer.self_attn.layer_idx,
            prefill if cache_pass.max_query_length > 1 else decode,
        )
        token = _current_pass.set((cache_pass, index, model.config.fused_decoding))
        try:
            return run(
                layer, fused_weights[index] if fused_weights else None, hidden, position_embeddings
            )
        finally:
            _current_pass.reset(token)

    with model.use_attention(_SLOT_ATTENTION), override_forward(model.layers, forward):
        yield


def _run_decoding_step(
    layer: Any, weights: FusedWeights | None, hidden: Tensor, position_embeddings: Any
) -> Tensor:
    """A separate function gets its own graph, with kernels that are tuned for a few tokens."""
    return _run_layer(layer, weights, hidden, position_embeddings)


def _run_layer(
    layer: Any, weights: FusedWeights | None, hidden: Tensor, position_embeddings: Any
) -> Tensor:
    if weights:
        return run_fused_layer(layer, weights, hidden, position_embeddings, _store_and_attend)
    output: Tensor = type(layer).forward(layer, hidden, position_embeddings=position_embeddings)
    return output


def _compute_slot_attention(
    _: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return _store_and_attend(query, key, value, scaling)[None], None


@torch.library.custom_op("atmem::slot_attention", mutates_args=())
def _store_and_attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    cache_pass, layer_index, is_fused = _current_pass.get()
    if is_fused and query.is_cuda and cache_pass.max_query_length == 1 and has_triton():
        from atmem_trainers.rl.engines.decode_attention import store_and_attend

        indices = cache_pass.write_indices, cache_pass.key_starts, cache_pass.key_lengths
        return store_and_attend(query, key, value, cache_pass.storage[layer_index], *indices, scale)
    keys, values = cache_pass.storage[layer_index]
    keys.index_copy_(0, cache_pass.write_indices, key)
    values.index_copy_(0, cache_pass.write_indices, value)
    attend = _attend_with_flash if query.is_cuda else _attend_per_slot
    return attend(query, keys, values, cache_pass, scale).contiguous()


@_store_and_attend.register_fake
def _infer_output_shape(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


def _attend_with_flash(
    query: Tensor, keys: Tensor, values: Tensor, cache_pass: CachePass, scale: float
) -> Tensor:
    # torch's public wrapper of this operator takes `seqused_k` only in releases after 2.11.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query,
        keys,
        values,
        cache_pass.query_starts,
        cache_pass.key_starts,
        cache_pass.max_query_length,
        cache_pass.slot_length,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        seqused_k=cache_pass.key_lengths,
    )[0]
    return output


def _attend_per_slot(
    query: Tensor, keys: Tensor, values: Tensor, cache_pass: CachePass, scale: float
) -> Tensor:
    queries = query.transpose(0, 1)[None].split(cache_pass.query_starts.diff().tolist(), dim=2)
    spans = list(
        zip(cache_pass.key_starts[:-1].tolist(), cache_pass.key_lengths.tolist(), strict=True)
    )

    def split_by_slot(states: Tensor) -> list[Tensor]:
        by_head = states.transpose(0, 1)[None]
        return [by_head.narrow(2, *span) for span in spans]

    return attend_per_sequence(queries, split_by_slot(keys), split_by_slot(values), scale)[0]


AttentionInterface.register(_SLOT_ATTENTION, _compute_slot_attention)
