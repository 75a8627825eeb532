"""Compiling C files for this very CPU, once, where the machine has a compiler."""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
from pathlib import Path

from filelock import FileLock

from longrein.system.cache import cache_folder

log = logging.getLogger(__name__)
_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC"]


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
