"""Cutting a batch into PPO's mini-batches."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from longrein.algorithms.examples import Example
from longrein.learner.config import LearnerConfig


def minibatches(batch: Sequence[Example], config: LearnerConfig, version: int) -> list[list[Example]]:
    """Runs of whole episodes, which so keep their shared prefixes. Each stands for the batch, so its weights grow."""
    episodes = [list(calls) for _, calls in groupby(batch, lambda example: example.episode)]
    count = min(1 if version < config.warm_steps else config.minibatches, len(episodes))
    bounds = pairwise(len(episodes) * number // count for number in range(count + 1)) if count else ()
    return [[replace(e, weight=e.weight * count) for calls in episodes[a:b] for e in calls] for a, b in bounds]
