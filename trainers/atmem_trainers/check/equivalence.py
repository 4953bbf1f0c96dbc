"""Comparison of packed training with transformers' own forward pass, at real layer widths.

The reference runs in float32. The packed path passes if its error is at most twice that of the
unmodified model in the same dtype.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atmem_trainers.config import ModelConfig
from atmem_trainers.data.samples import Sample
from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.random_models import random_model, randomize_adapters
from atmem_trainers.sft import encode_episodes
from atmem_trainers.synthesis import Demonstration

_LAYER_COUNT = 4
_FLOAT32_TOLERANCE = 1e-4


def check_equivalence(
    config: ModelConfig, texts: Sequence[str], episode: Demonstration
) -> dict[str, Any]:
    """Return the relative errors of the logprobs and gradients on a few steps of `episode`."""
    model = random_model(config.name, texts, config, max_layers=_LAYER_COUNT)
    samples = encode_episodes(model.encoder, [episode])[episode.id][:4]
    randomize_adapters(model)
    tree_outputs = _compute_logprobs_and_gradients(model, samples)
    model.supports_packing = False
    stock_outputs = _compute_logprobs_and_gradients(model, samples)
    dtype, model.dtype = model.dtype, torch.float32
    model.network = copy.deepcopy(model.network).float()
    reference = _compute_logprobs_and_gradients(model, samples)
    errors, stock_errors = (
        _compute_relative_errors(tree_outputs, reference),
        _compute_relative_errors(stock_outputs, reference),
    )
    return {
        "dtype": str(dtype).removeprefix("torch."),
        "tree_error": errors,
        "stock_error": stock_errors,
        "passed": all(
            errors[name] <= 2 * stock_errors[name] + _FLOAT32_TOLERANCE for name in errors
        ),
    }


def _compute_logprobs_and_gradients(
    model: PolicyModel, samples: Sequence[Sample]
) -> dict[str, Tensor]:
    pack_logprobs = []
    for _, logprobs in model.iter_forward_passes(samples, 1.0, ()):
        logprobs.sum().backward()
        pack_logprobs.append(logprobs.detach())
    gradients = [
        weight.grad.flatten().float() for weight in model.parameters() if weight.grad is not None
    ]
    model.zero_grad()
    return {"logprobs": torch.cat(pack_logprobs), "gradients": torch.cat(gradients)}


def _compute_relative_errors(
    actual: dict[str, Tensor], reference: dict[str, Tensor]
) -> dict[str, float]:
    return {
        name: float((actual[name] - expected).norm() / expected.norm())
        for name, expected in reference.items()
    }
