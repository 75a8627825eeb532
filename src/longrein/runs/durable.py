"""Writing so that a crash, a power cut or a full disk leaves no half of a file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from longrein.core.errors import JobError
from longrein.system.running import first_error

_FULL = re.compile("No space left on device|disk is full|quota exceeded")
"""SQLite, safetensors and tokenizers each have errors of their own, so only the words are common to all."""


def sync(*paths: Path) -> None:
    """Some systems cannot sync a folder."""
    for path in paths:
        with suppress(OSError) if path.is_dir() else nullcontext():
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(data)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def explain_full_disk(run: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _FULL.search(str(cause := first_error(error))):
            raise
        raise JobError(f"a disk is full: {cause}. Make room, and the same command resumes {run}") from error
