"""Files for a sandbox's machine, as tar archives, since it may not see our disk."""

import asyncio
import os
import tarfile
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

from longrein.core.errors import Fault


def members_of(source: Path, target: str) -> list[tuple[Path, str]]:
    """List what to pack for a source.

    A folder itself is left out unless it is empty: the one that is there keeps its mode, and may be a link.
    """
    children = [(child, f"{target}/{child.name}") for child in sorted(source.iterdir())] if source.is_dir() else []
    return children or [(source.resolve(), target)]


@asynccontextmanager
async def pack(members: Iterable[tuple[Path, str]], *, keep_owners: bool = False) -> AsyncIterator[IO[bytes]]:
    """Yield an archive of files and folders under new names. It has no name itself, so it cannot be left behind."""

    def write(file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for source, name in members:
                archive.add(source, os.path.normpath(name), filter=None if keep_owners else _give_to_root)
        file.seek(0)

    with tempfile.TemporaryFile() as file:
        try:
            await asyncio.to_thread(write, file)
        except OSError as error:
            raise Fault(f"cannot read {error.filename}: {error.strerror}") from error
        yield file


def _give_to_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = 0
    member.gid = 0
    member.uname = ""
    member.gname = ""
    if os.name == "nt":  # Windows does not say what is executable.
        member.mode = 0o755
    return member
