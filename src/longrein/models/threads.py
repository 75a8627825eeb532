"""Fitting the number of torch's CPU threads to the cores that other work leaves free.

A parallel operation ends when its last thread does. So one thread that shares its core with another process makes each
operation wait for a time slice, and a step is then ten times as slow as with one thread fewer.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from longrein.system.cpu import CpuTimes, usable_cores

_WINDOW = 0.2
"""The seconds over which the load is measured."""
_TOLERATED = 0.45
"""The share of a core that other work may take without costing a thread. A busy process gets at least half of one."""


class Threads:
    def __init__(self, most: int) -> None:
        self._most = self._free = most
        self._reading, self._least = CpuTimes.now(), 1

    def fit(self) -> None:
        if time.monotonic() - self._reading.wall >= _WINDOW:
            earlier, self._reading = self._reading, CpuTimes.now()
            free = sum(self._reading.cores_since(earlier))
            self._free = int(free + _TOLERATED)
        wanted = min(max(self._free, self._least), self._most)
        if torch.get_num_threads() != wanted:  # each calling thread has a number of its own
            torch.set_num_threads(wanted)

    @contextmanager
    def fixed(self) -> Iterator[None]:
        """Use them all whatever the load, since their number changes how sums are rounded."""
        self._least = self._most
        try:
            yield
        finally:
            self._least = 1


def fit_threads(device: torch.device) -> None:
    """Call it between operations, about once a layer. It leaves a number that `OMP_NUM_THREADS` has fixed."""
    if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        process_threads().fit()


@cache
def process_threads() -> Threads:
    return Threads(min(torch.get_num_threads(), usable_cores()))
