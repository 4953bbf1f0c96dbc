import torch

from atmem_trainers.rl.engines.sampling import (
    compute_sampling_logprobs,
    draw_uniforms,
    sample_tokens,
)


def test_token_frequencies_match_their_probabilities():
    logits = torch.randn(23, generator=torch.Generator().manual_seed(0))
    logprobs = compute_sampling_logprobs(logits, 0.5, torch.tensor([3, 22]))
    tokens, actual = sample_tokens(logprobs.expand(40_000, -1), draw_uniforms(1, 40_000))
    expected = (logits / 0.5).exp().index_fill(0, torch.tensor([3, 22]), 0)
    frequencies = tokens.bincount(minlength=23) / 40_000
    torch.testing.assert_close(frequencies, expected / expected.sum(), atol=0.01, rtol=0)
    torch.testing.assert_close(actual, (expected / expected.sum()).log()[tokens])


def test_extreme_uniforms_never_select_banned_tokens():
    logprobs = compute_sampling_logprobs(torch.zeros(2, 10), 1, torch.tensor([0, 1, 2, 3, 8, 9]))
    tokens, _ = sample_tokens(logprobs, torch.tensor([[0.0, 0.0], [1 - 2**-24, 1 - 2**-24]]))
    assert tokens.tolist() == [4, 7]
