"""A small disk that only one thread sees, and what it starts."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.sandboxes.machine import require_root

CLONE_NEWNS = 0x20000


def with_small_disk(folder, megabytes, work):
    require_root("make a mount namespace")

    def inside():
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "small", folder], check=True)
        return work()

    folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(inside).result()
