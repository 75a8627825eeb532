"""How much CPU this process may use, and how much other work takes."""

import os
import time
from dataclasses import dataclass
from typing import Self

import loky
import psutil


def usable_cores() -> int:
    """The cores that this process may use, by its CPU affinity and its container's CPU quota."""
    return int(loky.cpu_count())


@dataclass(frozen=True)
class CpuTimes:
    """A reading in seconds: of the clock, of this process's work, and of the idle time of the cores it may run on."""

    wall: float
    own: float
    idle: float

    @classmethod
    def now(cls) -> Self:
        """Work at a lower priority gives way, so it counts as idle time."""
        cores = psutil.cpu_times(percpu=True)
        if hasattr(os, "sched_getaffinity"):
            cores = [cores[number] for number in os.sched_getaffinity(0) if number < len(cores)] or cores
        spare = ["idle", "iowait", "steal", *([] if psutil.Process().nice() > 0 else ["nice"])]
        return cls(time.monotonic(), time.process_time(), sum(getattr(c, name, 0) for c in cores for name in spare))

    def cores_since(self, earlier: Self) -> tuple[float, float]:
        """The mean number of cores that this process has used, and of those that were idle."""
        seconds = self.wall - earlier.wall
        return (self.own - earlier.own) / seconds, (self.idle - earlier.idle) / seconds
