"""Confidence intervals and paired tests. The unit is the task, since a task's episodes are not independent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean

import numpy as np

Interval = tuple[float, float]
"""A 95% confidence interval."""

_Z, _DRAWS = 1.959964, 4000


def mean_interval(rewards: Sequence[Sequence[float]]) -> Interval | None:
    """The mean reward's interval: Wilson's for rewards of 0 and 1, or else a bootstrap's. None for one task."""
    if len(rewards) < 2:
        return None
    sums, counts = np.array([sum(values) for values in rewards]), np.array([len(values) for values in rewards])
    if any(reward not in (0, 1) for values in rewards for reward in values):
        return _bootstrap(sums, counts)
    share, tasks, episodes = float(sums.sum() / counts.sum()), len(rewards), int(counts.sum())
    variance = float(((sums - share * counts) ** 2).sum()) / episodes**2 * tasks / (tasks - 1)
    # As many independent episodes as would give this variance.
    size = min(max(share * (1 - share) / variance, tasks), episodes) if variance else tasks
    centre, half = share + _Z**2 / (2 * size), _Z * sqrt(share * (1 - share) / size + (_Z / (2 * size)) ** 2)
    return max(0.0, (centre - half) / (1 + _Z**2 / size)), min(1.0, (centre + half) / (1 + _Z**2 / size))


def _bootstrap(sums: np.ndarray, counts: np.ndarray) -> Interval:
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(sums), size=len(sums)) for _ in range(_DRAWS))
    low, high = np.percentile([sums[draw].sum() / counts[draw].sum() for draw in draws], [2.5, 97.5])
    return float(low), float(high)


@dataclass(frozen=True)
class Comparison:
    """A comparison of two runs' mean rewards, on the tasks that both have."""

    first: float
    second: float
    difference: float
    """The second mean reward minus the first."""
    interval: Interval | None
    p_value: float
    """The chance of a difference this large, either way, if the two were alike."""
    better: int
    worse: int
    unmatched: int
    """Tasks that only one of them has a reward for."""
    tasks: dict[str, tuple[float, float]]


def compare(first: Mapping[str, float], second: Mapping[str, float]) -> Comparison:
    """A paired bootstrap, and a test that flips the differences' signs at random. Some task must be in both."""
    tasks = {task: (first[task], second[task]) for task in first if task in second}
    gains, rng = np.array([b - a for a, b in tasks.values()]), np.random.default_rng(0)
    flipped = (abs(gains @ rng.choice([-1, 1], len(gains))) for _ in range(_DRAWS))
    return Comparison(
        first=fmean(a for a, _ in tasks.values()),
        second=fmean(b for _, b in tasks.values()),
        difference=float(gains.mean()),
        interval=_bootstrap(gains, np.ones(len(gains))) if len(gains) > 1 else None,
        p_value=(1 + sum(bool(each >= abs(gains.sum()) - 1e-9) for each in flipped)) / (1 + _DRAWS),
        better=int((gains > 0).sum()),
        worse=int((gains < 0).sum()),
        unmatched=len(first.keys() ^ second.keys()),
        tasks=tasks,
    )
