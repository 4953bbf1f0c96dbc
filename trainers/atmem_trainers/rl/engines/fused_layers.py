"""Decoder layers for sampling, with adapters merged and projections of one input concatenated.

A decoding step is bound by memory bandwidth and kernel count. A fused layer runs 4 matrix products
where a layer with adapters runs 21, at the cost of a second copy of its weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from atmem_trainers.modeling.lora import merge_adapter

AttendFunction = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class LinearWeights(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class FusedWeights(NamedTuple):
    query_key_value: LinearWeights
    output: LinearWeights
    gate_up: LinearWeights
    down: LinearWeights


def fuse_weights(layer: Any) -> FusedWeights:
    """Return the current weights of a decoder layer, with any adapters merged."""
    attention, mlp = layer.self_attn, layer.mlp

    def concatenate_projections(parent: Any, *names: str) -> LinearWeights:
        parts = {name: getattr(parent, f"{name}_proj") for name in names}
        weights = [
            merge_adapter(part, f"{attention.layer_idx}.{name}")
            if hasattr(part, "lora_A")
            else part.weight
            for name, part in parts.items()
        ]
        biases = [part.bias for part in parts.values() if part.bias is not None]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].detach()
        return LinearWeights(weight, torch.cat(biases) if biases else None)

    return FusedWeights(
        concatenate_projections(attention, "q", "k", "v"),
        concatenate_projections(attention, "o"),
        concatenate_projections(mlp, "gate", "up"),
        concatenate_projections(mlp, "down"),
    )


def run_fused_layer(
    layer: Any,
    weights: FusedWeights,
    hidden: Tensor,
    position_embeddings: Any,
    attend: AttendFunction,
) -> Tensor:
    """Compute `layer` for `hidden` of [1, tokens, width]. `attend` takes [tokens, heads, size]."""
    attention, config = layer.self_attn, layer.self_attn.config
    head_counts = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
    states = linear(layer.input_layernorm(hidden), *weights.query_key_value)
    query, key, value = states.unflatten(2, (-1, attention.head_dim)).split(head_counts, 2)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = apply_rotary_pos_emb(query, key, *position_embeddings, unsqueeze_dim=2)
    attended = attend(query[0], key[0], value[0], attention.scaling)
    hidden = hidden + linear(attended.flatten(1)[None], *weights.output)
    gate, up = linear(layer.post_attention_layernorm(hidden), *weights.gate_up).chunk(2, 2)
    return hidden + linear(layer.mlp.act_fn(gate) * up, *weights.down)
