"""Token sampling from uniform random numbers that are derived from each request's seed.

A reply then depends only on its own seed, and not on the batch or the number of processes, and a
CUDA graph needs no random state.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional


def draw_uniforms(seed: int, max_tokens: int) -> Tensor:
    """Return the random numbers that `sample_tokens` needs for a reply of `max_tokens` tokens."""
    return torch.rand(max_tokens, 2, generator=torch.Generator().manual_seed(seed))


def compute_sampling_logprobs(logits: Tensor, temperature: float, banned_ids: Tensor) -> Tensor:
    """Return the log of the distribution that is both sampled and trained."""
    return (logits.float() / temperature).index_fill_(-1, banned_ids, -math.inf).log_softmax(-1)


def sample_tokens(logprobs: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Return one token and its logprob for each row of `logprobs`.

    This samples a block of the vocabulary and then a token in it, because two short cumulative sums
    are faster and more accurate than one over 150,000 tokens.
    """
    row_count, vocab_size = logprobs.shape
    block_size = math.isqrt(vocab_size)
    blocks = functional.pad(logprobs.exp(), (0, -vocab_size % block_size)).view(
        row_count, -1, block_size
    )
    block = _sample_index(blocks.sum(-1), uniform[:, 0])
    block_probabilities = blocks.gather(
        1, block.view(row_count, 1, 1).expand(row_count, 1, block_size)
    ).squeeze(1)
    token = block * block_size + _sample_index(block_probabilities, uniform[:, 1])
    return token, logprobs.gather(1, token[:, None]).squeeze(1)


def _sample_index(weights: Tensor, uniform: Tensor) -> Tensor:
    # Rounding can increase a parallel cumulative sum at a zero weight, which must not be sampled.
    cumulative_sums = weights.double().cumsum(-1).masked_fill(weights == 0, -1)
    return (
        (cumulative_sums > uniform[:, None] * cumulative_sums.amax(-1, keepdim=True))
        .byte()
        .argmax(-1)
    )
