"""A round is the set of episodes for one step or one validation. This module chooses its tasks and its sampling."""

import random
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from math import ceil

from longrein.config.schema import Config
from longrein.core.chat import Rules
from longrein.core.session import derive_seed
from longrein.rollout.scheduler import Round
from longrein.rollout.task_ref import TaskRef


def training_round(config: Config, step: int, tasks: Sequence[TaskRef], group_size: int) -> Round:
    rollout = config.rollout
    rules = Rules(config.seed, rollout.temperature, rollout.max_reply_tokens)
    return Round("train", step, tasks_of_step(tasks, config.seed, step, rollout.tasks_per_step), group_size, rules)


def validation_round(config: Config, step: int, tasks: Sequence[TaskRef]) -> Round:
    val = config.validation
    rules = Rules(config.seed, val.temperature, config.rollout.max_reply_tokens, top_p=val.top_p)
    return Round("val", step, tasks, val.group_size, rules)


def tasks_of_step(tasks: Sequence[TaskRef], seed: int, step: int, count: int) -> list[TaskRef]:
    """Each epoch takes every task once, in an order of its own. It needs no state, so a resumed run skips none.

    Each part of a mix has epochs of its own, and of any run of positions it gets its weight's share.
    """
    parts: dict[tuple[str, float], list[TaskRef]] = {}
    for task in tasks:
        parts.setdefault((task.part, task.weight), []).append(task)
    taken, start, stop = [], (step - 1) * count, step * count
    left = sum(Fraction(str(weight)) for _, weight in parts)
    for (_, weight), members in parts.items():
        share, left = Fraction(str(weight)) / (left or 1), left - Fraction(str(weight))
        first, last = ceil(start * share), ceil(stop * share)
        positions = [divmod(position, len(members)) for position in range(first, last)]
        taken += [members[_shuffled(len(members), seed, epoch)[index]] for epoch, index in positions]
        start, stop = start - first, stop - last
    return taken


@lru_cache(maxsize=16)
def _shuffled(length: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "epoch", epoch)).sample(range(length), length)
