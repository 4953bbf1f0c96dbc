"""The in-process engine, which batches all active episodes and caches their prefixes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod

import numpy as np
import torch
from torch import nn

from atmem_trainers.data.samples import Sample, TokenArray
from atmem_trainers.errors import TrainingError
from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.rl.engines.decoding import BatchDecoder, DecodeStats
from atmem_trainers.rl.engines.fused_layers import FusedWeights, fuse_weights
from atmem_trainers.rl.engines.prefill_plan import SlotPrefill, plan_prefill
from atmem_trainers.rl.engines.protocol import Completion, GenerateFunction, GenerationRequest
from atmem_trainers.rl.engines.slot_cache import SlotKvCache, get_token_kv_shape, use_slot_attention
from atmem_trainers.training.learner import Learner

# Prompts grow during an episode, and reallocating the slots empties them.
_SLOT_GROWTH_FACTOR = 1.25
# The rest of the GPU's free memory is for activations and encoded screenshots.
_MAX_CACHE_MEMORY_SHARE = 0.7
# Fused weights are a second copy, which must not take the memory that the KV cache needs.
_MAX_FUSED_MEMORY_SHARE = 0.3


@dataclass(frozen=True)
class LocalEngine:
    """Samples from the model that is being trained, on its own device."""

    temperature: float
    stats: DecodeStats = field(default_factory=DecodeStats)

    @contextmanager
    def serve_weights(self, learner: Learner) -> Iterator[GenerateFunction]:
        model = learner.weights.get_rollout_model()
        generator = BatchGenerator(model, self.temperature, self.stats)
        try:
            yield generator.generate
        finally:
            generator.release_cache()
            generator.fused_weights.clear()


class BatchGenerator:
    """Samples from one version of the weights, and tracks the prefix in each cache slot."""

    def __init__(
        self, model: PolicyModel, temperature: float, stats: DecodeStats | None = None
    ) -> None:
        self._model, self._temperature = model, temperature
        self._stats = stats or DecodeStats()
        self.fused_weights: list[FusedWeights] = []
        if _can_fuse_weights(model):
            with torch.no_grad():
                self.fused_weights = [fuse_weights(layer) for layer in model.layers]
        self.release_cache()

    def release_cache(self) -> None:
        """Free the KV cache."""
        self._decoder: BatchDecoder | None = None
        self._requested_slot_count = 0
        self._slot_by_episode: dict[int, int] = {}
        self._cached_keys: dict[int, TokenArray] = {}

    @torch.no_grad()
    def generate(self, requests: Sequence[GenerationRequest]) -> list[Completion]:
        """Return one completion per request, using several batches if the cache is too small."""
        max_length = max(len(request.prompt) + request.max_tokens for request in requests)
        if (
            self._decoder is None
            or max_length > self._decoder.cache.slot_length
            or len(requests) > self._requested_slot_count
        ):
            self.release_cache()
            cache = self._allocate_cache(len(requests), int(max_length * _SLOT_GROWTH_FACTOR))
            self._decoder = BatchDecoder(self._model, cache, self._temperature, self._stats)
            self._requested_slot_count = len(requests)
        completions, cache = [], self._decoder.cache
        with use_slot_attention(self._model, self.fused_weights):
            for start in range(0, len(requests), cache.slot_count):
                requests_by_slot = self._assign_slots(
                    requests[start : start + cache.slot_count], cache.slot_count
                )
                cached_lengths = self._prefill_slots(
                    cache, {slot: request.prompt for slot, request in requests_by_slot.items()}
                )
                replies = self._decoder.decode_replies(requests_by_slot)
                completions += [
                    Completion(*replies[slot], cached_lengths[slot]) for slot in requests_by_slot
                ]
        return completions

    def _allocate_cache(self, slot_count: int, slot_length: int) -> SlotKvCache:
        config, template_tensor = self._model.text_config, self._model.decoder.norm.weight
        if template_tensor.is_cuda:
            available_bytes = _get_free_gpu_bytes() * _MAX_CACHE_MEMORY_SHARE
            slot_bytes = slot_length * prod(get_token_kv_shape(config)) * template_tensor.itemsize
            slot_count = min(slot_count, int(available_bytes / slot_bytes))
            if not slot_count:
                raise TrainingError(
                    "The GPU has too little free memory to sample after a prompt of about "
                    f"{slot_length} tokens. Use LoRA, more GPUs or vLLM servers."
                )
        return SlotKvCache(config, slot_count, slot_length, template_tensor)

    def _assign_slots(
        self, requests: Sequence[GenerationRequest], slot_count: int
    ) -> dict[int, GenerationRequest]:
        """Keep each episode in its slot. A new episode gets a free slot and its cached tokens."""
        retained_slots = {
            request.episode_index: self._slot_by_episode[request.episode_index]
            for request in requests
            if request.episode_index in self._slot_by_episode
        }
        free_slots = iter(sorted(set(range(slot_count)) - set(retained_slots.values())))
        requests_by_slot = {}
        for request in requests:
            slot = retained_slots.pop(request.episode_index, None)
            requests_by_slot[next(free_slots) if slot is None else slot] = request
        self._slot_by_episode = {
            request.episode_index: slot for slot, request in requests_by_slot.items()
        }
        return requests_by_slot

    def _prefill_slots(self, cache: SlotKvCache, prompts: Mapping[int, Sample]) -> dict[int, int]:
        """Cache all but the last token of each prompt, and return each slot's reused length."""
        prompt_keys = {slot: prompt.prefix_keys[:-1] for slot, prompt in prompts.items()}
        rounds = plan_prefill(prompt_keys, self._cached_keys)
        starts = {prefill.slot: prefill.start for prefills in rounds for prefill in prefills}
        self._model.vision_cache.prefetch(
            [
                image
                for slot, start in starts.items()
                for image in prompts[slot].images
                if image.end > start
            ]
        )
        for prefills in rounds:
            for prefill in prefills:
                if prefill.source:
                    cache.copy_tokens(
                        prefill.source.slot, prefill.slot, prefill.retained_length, prefill.start
                    )
            for pass_prefills in _split_into_passes(prefills, prompt_keys, self._model.pack_tokens):
                spans = [
                    (prefill.slot, prefill.start, len(prompt_keys[prefill.slot]))
                    for prefill in pass_prefills
                ]
                self._run_prefill_pass(cache, spans, prompts)
        self._cached_keys = prompt_keys
        return starts

    def _run_prefill_pass(
        self, cache: SlotKvCache, spans: list[tuple[int, int, int]], prompts: Mapping[int, Sample]
    ) -> None:
        self._model.compute_hidden_states(
            np.concatenate([prompts[slot].tokens[start:end] for slot, start, end in spans]),
            [
                image
                for slot, start, _ in spans
                for image in prompts[slot].images
                if image.end > start
            ],
            np.hstack([prompts[slot].positions[:, start:end] for slot, start, end in spans]),
            cache_pass=cache.build_prefill_pass(spans),
        )


def _can_fuse_weights(model: PolicyModel) -> bool:
    if not model.config.fused_decoding or model.device.type != "cuda":
        return False
    linears = (
        module
        for layer in model.layers
        for module in layer.modules()
        if isinstance(module, nn.Linear)
    )
    weight_count = sum(linear.in_features * linear.out_features for linear in linears)
    return weight_count * model.dtype.itemsize <= _get_free_gpu_bytes() * _MAX_FUSED_MEMORY_SHARE


def _get_free_gpu_bytes() -> float:
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    allowed_bytes = torch.cuda.get_per_process_memory_fraction() * total_bytes
    return max(0, min(free_bytes, allowed_bytes - torch.cuda.memory_reserved()))


def _split_into_passes(
    prefills: list[SlotPrefill], prompt_keys: Mapping[int, TokenArray], max_tokens: int
) -> Iterator[list[SlotPrefill]]:
    """Group the prefills that have tokens to compute into passes of about `max_tokens` tokens."""
    pass_prefills: list[SlotPrefill] = []
    pass_tokens = 0
    for prefill in prefills:
        if token_count := len(prompt_keys[prefill.slot]) - prefill.start:
            if pass_prefills and pass_tokens + token_count > max_tokens:
                yield pass_prefills
                pass_prefills, pass_tokens = [], 0
            pass_prefills.append(prefill)
            pass_tokens += token_count
    if pass_prefills:
        yield pass_prefills
