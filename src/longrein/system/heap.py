"""How freed memory is treated. With `MALLOC_MMAP_THRESHOLD_` set, or without glibc, `malloc` is left as it is."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_SLACK = 1.05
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

    Handing all freed pages back is slow, since the next step faults them in again. But that step then shows what one
    needs, and so they go back only when the process holds more than that.
    """

    def __init__(self) -> None:
        self._needed, self._is_fresh = 0, True

    def after_step(self) -> None:
        if not (libc := _glibc()):
            return
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        if self._is_fresh:
            self._needed = max(self._needed, pages)
        self._is_fresh = pages > _SLACK * self._needed
        if self._is_fresh:
            libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    is_ours = platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ
    return ctypes.CDLL(None) if is_ours else None
