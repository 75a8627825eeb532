"""How freed memory is treated. With `MALLOC_MMAP_THRESHOLD_` set, or without glibc, `malloc` is left as it is."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_SLACK, _FRESH_STEPS, _LEAST_STEPS = 1.05, 2, 10
"""The process may hold this much more than in the first steps after a trim. The last is the fewest between two."""
_YOUNG_OBJECTS = 50_000


@contextmanager
def fewer_collections() -> Iterator[None]:
    """At Python's default threshold, the garbage collector takes a fifth of the time under thousands of episodes."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def use_one_arena() -> None:
    """Each thread would get an arena, whose freed memory no other can use. Those that exist already stay in use.

    Threads that allocate much then wait for each other, as the gateway's do at hundreds of calls a second.
    """
    if libc := _glibc():
        libc.mallopt(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors. It would unmap each, and a CPU step would fault all their pages in again."""
    use_one_arena()
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class Trimmer:
    """Keeps resident memory flat. Small blocks split the freed tensors, so each step may touch some new pages.

    Handing all freed pages back is slow, since the next step faults them in again. But the next steps then show what
    one needs, and so they go back only when the process holds more than that.
    """

    def __init__(self) -> None:
        self._needed = self._steps = 0

    def after_step(self) -> None:
        if not (libc := _glibc()):
            return
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        self._steps += 1
        if self._steps <= _FRESH_STEPS:
            self._needed = max(self._needed, pages)
        elif self._steps >= _LEAST_STEPS and pages > _SLACK * self._needed:
            libc.malloc_trim(0)
            self._steps = 0


def _glibc() -> ctypes.CDLL | None:
    is_ours = platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ
    return ctypes.CDLL(None) if is_ours else None
