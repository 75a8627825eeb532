"""Which tasks a step takes."""

import random
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from math import ceil

from longrein.core.session import derive_seed
from longrein.rollout.task_ref import TaskRef


def tasks_of_step(tasks: Sequence[TaskRef], seed: int, step: int, count: int) -> list[TaskRef]:
    """Each epoch takes every task once, in an order of its own. It needs no state, so a resumed run skips none.

    Each part of a mix has epochs of its own, and of any run of places it gets its weight's share.
    """
    parts: dict[tuple[str, float], list[TaskRef]] = {}
    for task in tasks:
        parts.setdefault((task.part, task.weight), []).append(task)
    taken, start, stop = [], (step - 1) * count, step * count
    left = sum(Fraction(str(weight)) for _, weight in parts)
    for (_, weight), own in parts.items():
        share, left = Fraction(str(weight)) / (left or 1), left - Fraction(str(weight))
        first, last = ceil(start * share), ceil(stop * share)
        places = [divmod(place, len(own)) for place in range(first, last)]
        taken += [own[_shuffled(len(own), seed, epoch)[index]] for epoch, index in places]
        start, stop = start - first, stop - last
    return taken


@lru_cache(maxsize=16)
def _shuffled(length: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "epoch", epoch)).sample(range(length), length)
