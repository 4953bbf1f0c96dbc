"""Token-by-token decoding of all cache slots in one batch.

A step consists of hundreds of small kernels, which a GPU runs faster than Python launches them. All
step state is therefore in tensors at fixed addresses, and a GPU replays the step as a CUDA graph.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from atmem_trainers.modeling.model import PolicyModel
from atmem_trainers.rl.engines.protocol import GenerationRequest
from atmem_trainers.rl.engines.sampling import (
    compute_sampling_logprobs,
    draw_uniforms,
    sample_tokens,
)
from atmem_trainers.rl.engines.slot_cache import SlotKvCache

# Checking which replies have ended synchronizes the GPU.
_GPU_POLL_INTERVAL_STEPS = 4
_MIN_GRAPH_BATCH_SIZE = 4


@dataclass
class DecodeStats:
    """Wall time spent decoding. A step adds one token to every unfinished reply of a batch."""

    seconds: float = 0.0
    step_count: int = 0


class BatchDecoder:
    """Decodes replies in slots that contain all but the last token of a prompt."""

    def __init__(
        self, model: PolicyModel, cache: SlotKvCache, temperature: float, stats: DecodeStats
    ) -> None:
        self._stats = stats
        self._model, self.cache, self._temperature = model, cache, temperature
        self._is_gpu = model.device.type == "cuda"
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        with model.device:
            self._stop_ids = torch.tensor(model.encoder.stop_ids)
            self._banned_ids = torch.tensor(model.encoder.banned_ids, dtype=torch.long)
            self._slot_order = torch.arange(cache.slot_count)
            # The rows are each slot's next input token, its position, the slot's length, and the
            # number of tokens remaining.
            self._state = torch.zeros(4, cache.slot_count, dtype=torch.long)
            self._uniform = torch.zeros(cache.slot_count, 2)
            self._logprob = torch.zeros(cache.slot_count)

    def decode_replies(
        self, requests: Mapping[int, GenerationRequest]
    ) -> dict[int, tuple[list[int], list[float]]]:
        """Return the tokens and logprobs of each reply. `requests` is keyed by slot."""
        uniform = self._load_requests(requests)
        start_time = time.perf_counter()  # `_load_requests` has waited for the prefill.
        tokens, logprobs = [], []
        for step_index, step_uniform in enumerate(uniform):
            if not self._is_gpu or step_index % _GPU_POLL_INTERVAL_STEPS == 0:
                active_count = self._sort_active_slots_first()
            if not active_count:
                break
            self._uniform.copy_(step_uniform)
            self._replay_graph(active_count) if self._is_gpu else self._decode_step(active_count)
            tokens.append(self._state[0].clone())
            logprobs.append(self._logprob.clone())
        lengths = self._state[2].tolist()
        outputs_by_slot = [torch.stack(values, dim=1).cpu() for values in (tokens, logprobs)]
        replies = {}
        for slot, request in requests.items():
            reply_length = lengths[slot] + 1 - len(request.prompt)
            replies[slot] = (
                outputs_by_slot[0][slot, :reply_length].tolist(),
                outputs_by_slot[1][slot, :reply_length].tolist(),
            )
        self._stats.seconds += time.perf_counter() - start_time
        self._stats.step_count += max(len(reply) for reply, _ in replies.values())
        return replies

    def _load_requests(self, requests: Mapping[int, GenerationRequest]) -> Tensor:
        state = self._state.cpu()
        state[3] = 0
        uniform = [torch.empty(0, 2)] * self.cache.slot_count
        for slot, request in requests.items():
            prompt = request.prompt
            state[:, slot] = torch.tensor(
                [prompt.tokens[-1], prompt.positions[0, -1], len(prompt) - 1, request.max_tokens]
            )
            uniform[slot] = draw_uniforms(request.seed, request.max_tokens)
        self._state.copy_(state)
        return pad_sequence(uniform).to(self._model.device)

    def _sort_active_slots_first(self) -> int:
        has_ended = self._state[3] == 0
        self._slot_order.copy_(has_ended.byte().argsort(stable=True))
        return self.cache.slot_count - int(has_ended.sum())

    def _replay_graph(self, active_count: int) -> None:
        batch_size = min(
            max(1 << (active_count - 1).bit_length(), _MIN_GRAPH_BATCH_SIZE), self.cache.slot_count
        )
        if batch_size in self._graphs:
            self._graphs[batch_size].replay()
            return
        # The first step at a batch size runs eagerly, as the warm-up. Capturing executes nothing.
        self._decode_step(batch_size)
        self._graphs[batch_size] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graphs[batch_size], capture_error_mode="thread_local"):
            self._decode_step(batch_size)

    def _decode_step(self, batch_size: int) -> None:
        """Advance the first `batch_size` slots. A finished slot only writes past its end."""
        slots = self._slot_order[:batch_size]
        token, position, length, remaining_tokens = self._state[:, slots]
        is_active = remaining_tokens.sign()
        hidden = self._model.network.get_input_embeddings()(token[None])
        hidden = self._model.run_decoder_layers(
            hidden,
            position.expand(3, -1),
            cache_pass=self.cache.build_decode_pass(slots, length, is_active),
        )
        logprobs = compute_sampling_logprobs(
            self._model.compute_logits(hidden), self._temperature, self._banned_ids
        )
        token, self._logprob[slots] = sample_tokens(logprobs, self._uniform[slots])
        is_unfinished = (token[:, None] != self._stop_ids).all(dim=1)
        self._state[:, slots] = torch.stack(
            [
                token,
                position + is_active,
                length + is_active,
                (remaining_tokens - is_active) * is_unfinished,
            ]
        )
