"""Copying the agent's work to the container of the tests. Only plain files go, and only to where they were."""

import posixpath
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from longrein.core.sandbox import Sandbox, SandboxLost
from longrein.envs.terminal.task import TESTS, Artifact

MAX_BYTES, MAX_FILES = 2**30, 20_000
_LIST = r'find -H "$0" -type f \( -perm -100 -exec printf "x%s\0" {} + -o -exec printf "r%s\0" {} + \)'
_TIMEOUT = 120


async def copy_artifacts(artifacts: Sequence[Artifact], source: Sandbox, target: Sandbox) -> None:
    """A folder replaces the one that the tests' image has. An artifact that is missing is left to the tests."""
    room = MAX_BYTES
    for artifact in artifacts:
        root = PurePosixPath(posixpath.normpath(posixpath.join(source.workdir, artifact.source)))
        with tempfile.TemporaryDirectory(prefix="longrein-artifacts-") as scratch:
            copy = Path(scratch, "copy")
            for path, executable in (await _files(root, artifact.exclude, source)).items():
                if (data := await source.get(str(path), max_bytes=room)) is None:
                    raise SandboxLost(f"{path} cannot be read, or takes the artifacts past {MAX_BYTES >> 20} MiB")
                room -= len(data)
                try:
                    (file := copy.joinpath(path.relative_to(root))).parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(data)
                except OSError as error:  # A name that the host cannot take must not earn a void episode.
                    raise SandboxLost(f"{path} cannot be copied to the tests: {error.strerror}") from error
                file.chmod(0o755 if executable else 0o644)
            if copy.is_dir() and root != root.parent:
                await target.clear([str(root)], make=[str(root)])
            if copy.exists():
                await target.put(copy, str(root))


async def _files(root: PurePosixPath, exclude: Sequence[str], sandbox: Sandbox) -> dict[PurePosixPath, bool]:
    """The agent may have replaced `find`, so what it lists is checked."""
    done = await sandbox.run(["sh", "-c", _LIST, str(root)], user="0", timeout=_TIMEOUT, max_output=2**25)
    files = {}
    for entry in done.stdout.split("\0")[:-1]:
        path = PurePosixPath(entry[1:])
        if (
            path.is_relative_to(root)
            and not path.is_relative_to(TESTS)
            and ".." not in path.parts
            and "\\" not in entry
        ):
            inside = f"/{path.relative_to(root)}/"
            if not any(fnmatchcase(inside, f"*/{pattern.removeprefix('./').rstrip('/')}/*") for pattern in exclude):
                files[path] = entry[0] == "x"
    if len(files) > MAX_FILES:
        raise SandboxLost(f"{root} holds more than {MAX_FILES:,} files to copy to the tests")
    return files
