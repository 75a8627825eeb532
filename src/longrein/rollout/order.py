"""Which tasks a step takes."""

import random
from collections.abc import Sequence
from functools import lru_cache

from longrein.core.line import derive_seed
from longrein.core.world import Task


def tasks_of_step(tasks: Sequence[Task], seed: int, step: int, count: int) -> list[Task]:
    """Each epoch takes every task once, in an order of its own. It needs no state, so a resumed run skips none."""
    places = [divmod(place, len(tasks)) for place in range((step - 1) * count, step * count)]
    return [tasks[_shuffled(len(tasks), seed, epoch)[index]] for epoch, index in places]


@lru_cache(maxsize=2)
def _shuffled(length: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "epoch", epoch)).sample(range(length), length)
