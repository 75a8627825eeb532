"""Statistics over seeds. A curve is a list of points, and each figure takes one curve for each seed."""

from itertools import pairwise, product
from math import inf, sqrt
from statistics import fmean, stdev

import numpy as np

_T = dict(enumerate([12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262], 2))
"""Student's t for a 95% interval, by the number of values."""


def interval(values):
    """The mean, and half the width of its 95% interval."""
    return fmean(values), _T[len(values)] * stdev(values) / sqrt(len(values)) if len(values) > 1 else inf


def cost_of(reward, curves, unit):
    """The `episodes`, `tokens` or `seconds` at which the mean curve, drawn in straight lines, first has this reward."""
    mean = np.mean([[(point[unit], point["reward"]) for point in curve] for curve in curves], 0).tolist()
    for (start, low), (end, high) in pairwise([mean[0], *mean]):
        if high >= reward - 1e-9:
            return start + (end - start) * (reward - low) / (high - low) if high > low else start
    return inf


def relative_cost(curves, baseline, unit, paired=False):
    """What `curves` take to reach the baseline's final reward, over what the baseline takes to first reach it.

    It comes with a 95% bootstrap interval over the seeds of both, which are drawn together if they are `paired`.
    """

    def ratio(own, others):
        reward = fmean(curve[-1]["reward"] for curve in others)
        needed = cost_of(reward, others, unit)
        return cost_of(reward, own, unit) / needed if needed else inf

    draws = [product(each, repeat=len(each)) for each in (curves, baseline)]
    pairs = zip(*draws, strict=True) if paired else product(*draws)
    low, high = np.percentile([ratio(*pair) for pair in pairs], [2.5, 97.5], method="nearest")
    return ratio(curves, baseline), float(low), float(high)
