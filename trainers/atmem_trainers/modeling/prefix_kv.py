"""The keys and values of shared prefixes, and the gradients that packs accumulate for them.

The prefix tree is traversed depth first, so the prefixes with a pending backward pass lie on one
path. Each pass appends its keys and values to one buffer, and no prefix is copied.
"""

from typing import Any

import torch
from torch import Tensor


class PrefixKvStack:
    """The shared prefixes of one path, with per-layer buffers for `max_length` tokens."""

    def __init__(self, max_length: int) -> None:
        self.entries: list[tuple[int, Tensor]] = []
        self._max_length = max_length
        self._buffers: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def push_prefix(self, end: int, hidden: Tensor) -> None:
        """Retain the autograd graph of a prefix that ends at `end`, through its output `hidden`."""
        self.entries.append((end, hidden))

    def pop_to(self, start: int) -> None:
        """Pop each prefix that ends after `start` and run its backward pass, deepest first."""
        while self.entries and self.entries[-1][0] > start:
            _, hidden = self.entries.pop()
            if hidden.requires_grad:
                # The output is unused. The gradient comes from the key and value buffers.
                torch.autograd.backward(hidden, torch.zeros_like(hidden))

    def append_states(self, layer_index: int, start: int, *states: Tensor) -> list[Tensor]:
        """Return each [1, heads, tokens, head size] tensor appended to `start` prefix tokens."""
        extended = []
        for state_index, new_states in enumerate(states):
            buffer_key = layer_index, state_index
            if buffer_key not in self._buffers:
                shape = *new_states.shape[:2], self._max_length, new_states.shape[3]
                buffer = new_states.new_empty(shape)
                self._buffers[buffer_key] = buffer, torch.zeros_like(buffer, dtype=torch.float32)
            extended.append(_AppendToBuffer.apply(new_states, start, self._buffers[buffer_key]))  # type: ignore[no-untyped-call]
        return extended


class _AppendToBuffer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, new_states: Tensor, start: int, buffers: tuple[Tensor, Tensor]) -> Tensor:
        buffer, ctx.grad_buffer = buffers
        ctx.start, end = start, start + new_states.shape[2]
        buffer[:, :, start:end] = new_states
        # `.data` bypasses autograd's version check, which a write past `end` would fail.
        return buffer.data[:, :, :end]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad_buffer = ctx.grad_buffer[:, :, : grad.shape[2]].add_(grad)[:, :, ctx.start :]
        input_grad = grad_buffer.to(grad.dtype, copy=True)
        grad_buffer.zero_()
        return input_grad, None, None
