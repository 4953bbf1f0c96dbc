"""The engine for models that the slot cache does not support. It uses transformers' `generate`."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.rl.engines.protocol import Completion, GenerateFunction, GenerationRequest
from atmem_trainers.rl.engines.sampling import (
    compute_sampling_logprobs,
    draw_uniforms,
    sample_tokens,
)
from atmem_trainers.training.learner import Learner

_PER_TOKEN_INPUTS = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
# cuDNN is excluded, because it builds a new plan for each length, and so for each token.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class PaddedEngine:
    """Computes every prompt in full at every step. It samples the same tokens as `LocalEngine`."""

    temperature: float

    @contextmanager
    def serve_weights(self, learner: Learner) -> Iterator[GenerateFunction]:
        model = learner.weights.get_rollout_model()
        # A model's own settings, such as a repetition penalty, would change the distribution.
        original_config, model.network.generation_config = (
            model.network.generation_config,
            GenerationConfig(),
        )
        try:
            with sdpa_kernel(_SDPA_BACKENDS):
                yield partial(_generate_completions, model, self.temperature)
        finally:
            model.network.generation_config = original_config


class _SamplingProcessor:
    """A logits processor that samples each token itself and masks all others."""

    def __init__(
        self, model: PolicyModel, temperature: float, requests: Sequence[GenerationRequest]
    ) -> None:
        self._temperature = temperature
        self._banned_ids = torch.tensor(model.encoder.banned_ids, device=model.device).long()
        self._uniform = pad_sequence(
            [draw_uniforms(request.seed, request.max_tokens) for request in requests]
        )
        self._uniform = self._uniform.to(model.device)
        self.logprobs: list[Tensor] = []

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        logprobs = compute_sampling_logprobs(scores, self._temperature, self._banned_ids)
        token, logprob = sample_tokens(logprobs, self._uniform[len(self.logprobs)])
        self.logprobs.append(logprob)
        return torch.full_like(scores, -math.inf).scatter_(1, token[:, None], 0)


@torch.no_grad()
def _generate_completions(
    model: PolicyModel, temperature: float, requests: Sequence[GenerationRequest]
) -> list[Completion]:
    inputs = _build_padded_inputs(model, requests)
    prompt_length, stop_ids = inputs["input_ids"].shape[1], model.encoder.stop_ids
    sampler = _SamplingProcessor(model, temperature, requests)
    max_lengths = torch.tensor(
        [prompt_length + request.max_tokens for request in requests], device=model.device
    )

    def is_at_limit(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return tokens.shape[1] >= max_lengths

    sequences = model.network.generate(
        **inputs,
        logits_processor=[sampler],
        stopping_criteria=[is_at_limit],
        max_new_tokens=max(request.max_tokens for request in requests),
        eos_token_id=list(stop_ids),
        pad_token_id=stop_ids[0],
        use_cache=True,
    )
    rows = sequences[:, prompt_length:].tolist(), torch.stack(sampler.logprobs, dim=1).tolist()
    completions = []
    for request, tokens, logprobs in zip(requests, *rows, strict=True):
        reply_length = min(
            [
                request.max_tokens,
                *(tokens.index(stop_id) + 1 for stop_id in stop_ids if stop_id in tokens),
            ]
        )
        completions.append(Completion(tokens[:reply_length], logprobs[:reply_length]))
    return completions


def _build_padded_inputs(
    model: PolicyModel, requests: Sequence[GenerationRequest]
) -> dict[str, Tensor]:
    with ThreadPoolExecutor() as pool:
        rows = list(
            pool.map(model.encoder.build_model_inputs, [request.prompt for request in requests])
        )
    for row in rows:
        row["attention_mask"] = torch.ones_like(row["input_ids"])
    inputs = {}
    for name in rows[0]:
        values = [row[name].to(model.device) for row in rows]
        if name in _PER_TOKEN_INPUTS:
            padding = model.encoder.stop_ids[0] if name == "input_ids" else 0
            inputs[name] = pad_sequence([value[0] for value in values], True, padding, "left")
        else:
            inputs[name] = torch.cat(values)
    return inputs
