"""95% confidence intervals for scores from 0 to 1, and for paired differences of scores.

Both add pseudo-observations at each extreme before computing the normal interval, so that a small
sample of equal scores does not give an interval of zero width. For binary scores, these are the
plus-four interval of Agresti and Coull and the adjusted interval of Bonett and Price.
"""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean, pvariance

from msgspec import Struct

_Z_SCORE = NormalDist().inv_cdf(0.975)


class ConfidenceInterval(Struct, frozen=True):
    mean: float
    low: float
    high: float

    def format_percent(self, sign: str = "") -> str:
        """Format as "mean [low, high]" in percent. `sign` is a format sign option, such as "+"."""
        return f"{100 * self.mean:{sign}.1f} [{100 * self.low:.0f}, {100 * self.high:.0f}]"


def compute_mean_interval(scores: Sequence[float]) -> ConfidenceInterval:
    """Return the confidence interval of the mean of `scores`."""
    return _compute_adjusted_interval(scores, [0.0, 0.0, 1.0, 1.0])


def compute_difference_interval(pairs: Sequence[tuple[float, float]]) -> ConfidenceInterval:
    """Return the confidence interval of the mean of `first - second` over `pairs`."""
    return _compute_adjusted_interval([first - second for first, second in pairs], [-1.0, 1.0])


def _compute_adjusted_interval(
    values: Sequence[float], pseudo_observations: Sequence[float]
) -> ConfidenceInterval:
    padded, mean = [*values, *pseudo_observations], fmean(values)
    center, half_width = fmean(padded), _Z_SCORE * sqrt(pvariance(padded) / len(padded))
    low = max(center - half_width, min(pseudo_observations))
    high = min(center + half_width, max(pseudo_observations))
    return ConfidenceInterval(mean, min(low, mean), max(high, mean))
