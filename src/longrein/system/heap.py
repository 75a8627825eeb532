"""How glibc treats freed memory. With `MALLOC_MMAP_THRESHOLD_` set, or another C library, all is left as it is."""

import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_SLACK = 1.05


def use_one_arena() -> None:
    """Each thread would get an arena, whose freed memory no other can use. Call it before there are threads."""
    if libc := _glibc():
        libc.mallopt(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors. It would unmap each, and a CPU step would fault all their pages in again."""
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
