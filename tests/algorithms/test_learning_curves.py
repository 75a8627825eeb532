"""The statistics of `make learning`."""

from math import inf

import pytest

from benchmarks.learning.curves import cost_of, interval, relative_cost


def curves(*rewards):
    return [[{"episodes": 100 * step, "reward": reward} for step, reward in enumerate(rewards)]] * 3


def test_the_cost_of_a_reward_is_read_off_the_straight_lines_between_points():
    assert [cost_of(reward, curves(0.2, 0.4, 0.8), "episodes") for reward in (0.1, 0.6, 0.9)] == pytest.approx(
        [0, 150, inf]
    )
    assert relative_cost(curves(0, 0.8, 0.9), curves(0, 0.2, 0.4), "episodes") == pytest.approx((0.25, 0.25, 0.25))


def test_an_interval_over_three_seeds_is_students():
    assert interval([1, 2, 3]) == pytest.approx((2, 2.484), abs=1e-3)
