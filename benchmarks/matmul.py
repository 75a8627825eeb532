"""Forward and backward on the agent workload, beside large matrix products of as many FLOPs in all.

The two take turns, since a shared host's speed changes from one minute to the next, and a short product sees only its
best moments. Ours counts only the FLOPs that the work needs, and none that it repeats.
"""

import time
from dataclasses import replace

import torch

from benchmarks import learner
from benchmarks.race import Contestant, race
from benchmarks.workload import AGENT, SHAPES, forward_flops, precision
from longrein.system.heap import keep_freed_memory

_SIZE = 2048


def tree(turns):
    """It warms up at full size, which touches all the memory that it needs."""
    learner.tree(replace(turn, seed=turn.seed + 1) for turn in turns)


def products(turns):
    keep_freed_memory()
    (device, dtype), each = precision(), 2 * _SIZE**3
    matrix, count = (
        torch.randn(_SIZE, _SIZE, device=device, dtype=dtype),
        round(3 * forward_flops(SHAPES[AGENT]) / each),
    )
    for turn in turns:
        times = []
        for _ in range(count if turn.seed else 1):
            began = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            times.append(time.perf_counter() - began)
        turn.notes.update({"GFLOP/s": each * len(times) / sum(times) / 1e9, "at best": each / min(times) / 1e9})


def measure(repeats):
    contestants = [Contestant(learner.OURS, tree), Contestant("large products", products)]
    return race(contestants, {AGENT: None}, repeats)[AGENT]
