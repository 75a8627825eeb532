"""Kernels in C for a CPU. They are compiled at their first use, and without a compiler torch's operations serve."""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from longrein.system.files import cache_folder

log = logging.getLogger(__name__)

_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-mprefer-vector-width=512", "-fPIC"]


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" and _built() is not None


def has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def library() -> ctypes.CDLL:
    built = _built()
    assert built, "ask runs_on first"
    return built


def address(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


@cache
def _built() -> ctypes.CDLL | None:
    return compiled(Path(__file__).parent) if has_avx2() else None


def compiled(folder: Path) -> ctypes.CDLL | None:
    """The folder's C files as one library. None if `$CC`, which by default is `cc`, is missing or cannot build them."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    sources = sorted(folder.glob("*.[ch]"))
    try:
        # The macros name the compiler's version and the CPU's features, since machines may share the cache.
        macros = subprocess.run([*command, "-E", "-dM", "-x", "c", os.devnull], capture_output=True, check=True).stdout
        key = hashlib.sha256(b"".join([macros, *map(Path.read_bytes, sources)])).hexdigest()[:16]
        library = cache_folder("compiled") / f"{folder.name}-{key}.so"
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                partial = library.with_suffix(".partial")
                subprocess.run(
                    [*command, *folder.glob("*.c"), "-shared", "-o", partial, "-lm"], capture_output=True, check=True
                )
                partial.rename(library)
        return ctypes.CDLL(str(library))
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug("Cannot compile %s: %s %r", folder, error, getattr(error, "stderr", b""))
        return None
