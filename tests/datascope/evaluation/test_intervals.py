from math import comb

import pytest

from atmem_datascope.evaluation.intervals import compute_difference_interval, compute_mean_interval


def test_binary_scores_give_the_plus_four_interval():
    interval = compute_mean_interval([1.0] * 8 + [0.0] * 8)
    half_width = 1.959964 * (0.5 * 0.5 / 20) ** 0.5
    assert (interval.mean, interval.low, interval.high) == pytest.approx(
        (0.5, 0.5 - half_width, 0.5 + half_width)
    )


def test_equal_scores_give_an_interval_of_nonzero_width():
    mean = compute_mean_interval([1.0] * 5)
    difference = compute_difference_interval([(1.0, 1.0)] * 5)
    assert mean.low < 0.6 and mean.high == 1
    assert difference.low < -0.3 and difference.high > 0.3


def test_paired_interval_detects_a_gain_when_unpaired_intervals_overlap():
    pairs = [(1.0, 1.0)] * 43 + [(0.0, 0.0)] * 43 + [(1.0, 0.0)] * 10
    first_interval, second_interval = (
        compute_mean_interval(scores) for scores in zip(*pairs, strict=True)
    )
    assert first_interval.low < second_interval.high and compute_difference_interval(pairs).low > 0


def compute_binomial_pmf(sample_size, probability):
    return [
        comb(sample_size, k) * probability**k * (1 - probability) ** (sample_size - k)
        for k in range(sample_size + 1)
    ]


@pytest.mark.parametrize("sample_size", [10, 32, 96])
@pytest.mark.parametrize("rate", [0.03, 0.2, 0.5, 0.95])
def test_mean_interval_has_near_nominal_coverage(sample_size, rate):
    coverage = 0
    for passes, probability in enumerate(compute_binomial_pmf(sample_size, rate)):
        interval = compute_mean_interval([1.0] * passes + [0.0] * (sample_size - passes))
        coverage += probability * (interval.low <= rate <= interval.high)
    assert coverage > 0.92


@pytest.mark.parametrize(("gain", "loss"), [(0.02, 0.0), (0.2, 0.05), (0.3, 0.3), (0.7, 0.01)])
def test_difference_interval_has_near_nominal_coverage(gain, loss):
    coverage = 0
    for gains, gain_probability in enumerate(compute_binomial_pmf(32, gain)):
        for losses, loss_probability in enumerate(
            compute_binomial_pmf(32 - gains, loss / (1 - gain))
        ):
            interval = compute_difference_interval(
                [(1, 0)] * gains + [(0, 1)] * losses + [(0, 0)] * (32 - gains - losses)
            )
            coverage += (
                gain_probability * loss_probability * (interval.low <= gain - loss <= interval.high)
            )
    assert coverage > 0.93
