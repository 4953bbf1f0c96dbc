import math
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atmem_trainers.rl.advantages import group_advantages

ON_OFF = [True, True, False, False]


def test_rewards_are_normalised_over_both_halves_together():
    # The rewards are 0.9, -0.05, 1 and 0.
    deviation = math.sqrt((0.4375**2 + 0.5125**2 + 0.5375**2 + 0.4625**2) / 4)
    expected = [gap / deviation for gap in (0.4375, -0.5125, 0.5375, -0.4625)]
    assert group_advantages([1, 0, 1, 0], ON_OFF, [1, 0.5, 0, 0]) == pytest.approx(expected)


def test_unnecessary_memory_has_a_negative_advantage():
    assert group_advantages([1] * 4, ON_OFF, [1, 1, 0, 0]) == pytest.approx([-1, -1, 1, 1])


def test_necessary_memory_has_a_positive_advantage():
    assert group_advantages([1, 1, 0, 0], ON_OFF, [1, 1, 0, 0]) == pytest.approx([1, 1, -1, -1])


def test_episode_without_memory_has_no_penalty():
    assert group_advantages([1, 1], [False, False], [1, 0]) == [0, 0]


def test_all_failed_group_is_penalized_only_with_the_paper_formula():
    group = [0] * 4, ON_OFF, [1, 1, 0, 0]
    assert group_advantages(*group) == [0] * 4
    assert group_advantages(*group, paper=True) == pytest.approx([-1, -1, 1, 1])


def test_alpha_zero_is_plain_grpo():
    assert group_advantages([1] * 4, ON_OFF, [1, 0.5, 0, 0], alpha=0) == [0] * 4


@pytest.mark.parametrize("scores", [[], [1], [0.1] * 3, [0.1 + 0.2, 0.3]])
def test_equal_rewards_give_zeros_and_never_nan(scores):
    size = len(scores)
    assert group_advantages(scores, [True] * size, [0.7] * size) == [0] * size


def test_arrays_give_plain_floats():
    actual = group_advantages(np.array([True, False]), np.array([True, False]), np.zeros(2, "f4"))
    assert actual == [1, -1]
    assert {type(value) for value in actual} == {float}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, 0], [True], [0, 0]), "2, 1 and 2"),
        (([1, math.nan], [True, False], [0, 0]), r"success\[1\]"),
        (([1, 0], [True, False], [3, 0]), r"active_fraction\[0\]"),
        (([1, 0], [True, False], [0, 0], -0.1), "alpha"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        group_advantages(*arguments)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 1), st.booleans(), st.floats(0, 1)), min_size=2))
def test_advantages_are_centred_and_of_unit_size_or_all_zero(group):
    actual = group_advantages(*zip(*group, strict=True))
    assert statistics.fmean(actual) == pytest.approx(0, abs=1e-5)
    assert statistics.pstdev(actual) == pytest.approx(1 if any(actual) else 0)
