"""Which tasks a step takes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from math import ceil

from longrein.core.session import derive_seed
from longrein.core.world import Task


@dataclass(frozen=True)
class TaskRef(Task):
    """A task of one part of a mix."""

    part: str
    weight: float
    task: Task


def tasks_of_step(tasks: Sequence[Task], seed: int, step: int, count: int) -> list[Task]:
    """Each epoch takes every task once, in an order of its own. It needs no state, so a resumed run skips none.

    Each part of a mix has epochs of its own, and of any run of places it gets its weight's share.
    """
    parts: dict[tuple[str, float], list[Task]] = {}
    for task in tasks:
        parts.setdefault((task.part, task.weight) if isinstance(task, TaskRef) else ("", 1), []).append(task)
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
