"""The STR-GRPO reward, and the advantages that it gives a group of episodes."""

import math
import statistics
from collections.abc import Sequence

# Smaller differences are rounding error, which normalization would amplify to +-1.
_TIE_TOLERANCE = 1e-9


def group_advantages(
    success: Sequence[float],
    memory_on: Sequence[bool],
    active_fraction: Sequence[float],
    alpha: float = 0.1,
    paper: bool = False,
) -> list[float]:
    """Normalize `success - alpha * memory_on * active_fraction` over one group of episodes.

    Args:
        success: Each episode's verifier score, from 0 to 1.
        memory_on: Whether each episode ran with memory.
        active_fraction: The fraction of each episode's steps after which its memory was not empty.
        alpha: The cost of using memory for a whole episode. With 0, this is plain GRPO.
        paper: Whether to apply that cost even when every score is 0, as the paper's formula does.
            Dividing by the standard deviation then cancels `alpha`, so such a group penalizes
            memory at full strength.

    Returns:
        One advantage per episode, with mean 0 and population standard deviation 1, or all zeros if
        the rewards are equal.

    Raises:
        ValueError: The sequences differ in length, or a value is out of range.
    """
    if not len(success) == len(memory_on) == len(active_fraction):
        raise ValueError(
            "success, memory_on and active_fraction need one entry per episode, but have "
            f"{len(success)}, {len(memory_on)} and {len(active_fraction)}"
        )
    if not 0 <= alpha < math.inf:
        raise ValueError(f"alpha must be finite and at least 0, not {alpha}")
    scores = _validate_fractions("success", success)
    fractions = _validate_fractions("active_fraction", active_fraction)
    cost = alpha if paper or any(scores) else 0.0
    rewards = [
        score - cost * fraction if is_memory_on else score
        for score, is_memory_on, fraction in zip(scores, memory_on, fractions, strict=True)
    ]
    if not rewards or max(rewards) - min(rewards) < _TIE_TOLERANCE:
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.pstdev(rewards)
    return [(reward - mean) / deviation for reward in rewards]


def _validate_fractions(name: str, values: Sequence[float]) -> list[float]:
    for index, value in enumerate(values):
        if not 0 <= value <= 1:
            raise ValueError(f"{name}[{index}] must be from 0 to 1, not {value}")
    return [float(value) for value in values]
