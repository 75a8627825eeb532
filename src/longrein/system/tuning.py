"""Environment variables that torch reads only once, so that importing longrein must set them."""

import os
from pathlib import Path


def set_torch_defaults() -> None:
    """A variable that the user has set stays as it is.

    An idle OpenMP thread spins for a fraction of a millisecond, and not for several, before it sleeps. That still
    bridges the gap between two operations. Huge pages save most of the page faults of new tensors. oneDNN would keep
    the code of 1,024 shapes of product, which takes 200 MB, and ours rarely come again.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
