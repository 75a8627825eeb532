"""A job's scratch folder, and the sweep of those that dead jobs left.

A job holds a lock on its folder for as long as it lives. The kernel drops the lock however the job ends, so a folder
that can be locked belongs to nobody.
"""

import asyncio
import fcntl
import logging
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from longrein.core.errors import JobError

log = logging.getLogger(__name__)

Release = Callable[[Path], Awaitable[None]]
"""Frees what a job holds outside its scratch folder, such as the containers that carry the folder's name."""


@asynccontextmanager
async def open_scratch(parent: Path | None, kind: str, release: Release | None = None) -> AsyncIterator[Path]:
    """A private folder with a unique name. `release` is called before it, or a dead job's of this kind, is removed."""
    parent = parent or Path(tempfile.gettempdir())
    prefix = f"longrein-{kind}-"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        lock = None
        while lock is None:  # Another job's sweep may take the folder before we have locked it.
            folder = Path(tempfile.mkdtemp(prefix=prefix, suffix="-run", dir=parent))
            lock = _lock(folder)
    except OSError as error:
        raise JobError(f"sandbox.scratch: cannot make a folder in {parent}: {error.strerror}") from error
    try:
        for other in parent.glob(f"{prefix}*-run"):
            if (abandoned := _lock(other)) is not None:
                log.info("Removing what a dead job left: %s", other)
                await _clear(other, abandoned, release)
        yield folder
    finally:
        await _clear(folder, lock, release)


async def remove(folder: Path) -> None:
    """Remove a folder, however deep it is and whatever modes a sandbox has left in it."""
    script = 'rm -rf -- "$0" 2>/dev/null || { chmod -R u+rwX -- "$0"; rm -rf -- "$0"; }'
    ended = await asyncio.to_thread(
        subprocess.run, ["/bin/sh", "-c", script, folder], capture_output=True, start_new_session=True
    )
    if ended.returncode:
        log.warning("Cannot remove %s: %s", folder, ended.stderr.decode(errors="replace")[-300:])


def _lock(folder: Path) -> int | None:
    """A descriptor that holds the folder's lock, or None if the folder is gone, in use or another user's."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if folder.stat().st_uid == os.geteuid():
            return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    os.close(descriptor)
    return None


async def _clear(folder: Path, lock: int, release: Release | None) -> None:
    try:
        if release:
            await release(folder)
        await remove(folder)
    finally:
        os.close(lock)
