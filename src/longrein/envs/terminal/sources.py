"""Finding task folders: one, a folder of them, or a list of them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from longrein.core.errors import InputError
from longrein.core.world import Broken, Task
from longrein.envs.rows import Row, read_rows

_DESCRIPTIONS = ("task.toml", "task.yaml")
_OTHER_PARTS = ("instruction.md", "run-tests.sh", "solution.sh", "tests/test.sh")
_MAX_DEPTH = 3


@dataclass(frozen=True)
class Listed(Task):
    """A task that has been found but not read."""

    folder: Path
    instruction: str | None = None
    """A list's own wording, which replaces the folder's."""

    @property
    def place(self) -> str:
        return str(self.folder)


def find_tasks(source: Path, root: Path | None) -> list[Listed | Broken]:
    """The paths in a list are relative to `root`, or else to the list's folder."""
    if source.is_dir():
        if not (folders := list(_task_folders(source, _MAX_DEPTH))):
            raise InputError(f"{source}: found no task there; a task is a folder with a task.toml or a task.yaml")
        return [Listed(folder.name, folder) for folder in folders]
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    if source.name in _DESCRIPTIONS:
        return [Listed(source.parent.name, source.parent)]
    return [_listed(row, root or source.parent) for row in read_rows(source, ("task_path", "task_name"))]


def _task_folders(folder: Path, depth: int) -> Iterator[Path]:
    if any(os.path.exists(folder / name) for name in _DESCRIPTIONS):
        yield folder
        return
    try:
        children = sorted(child for child in folder.iterdir() if child.is_dir() and not child.name.startswith("."))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    below = [task for child in children for task in _task_folders(child, depth - 1)] if depth else []
    yield from below
    if not below and any(os.path.exists(folder / name) for name in _OTHER_PARTS):
        yield folder  # It has lost its description. Reading it says so, where passing over it would hide that.


def _listed(row: Row, root: Path) -> Listed | Broken:
    name, path = (str(row.cells.get(key, "")).strip() for key in ("task_name", "task_path"))
    if not name and not path:
        return Broken(row.place, "the row has neither task_path nor task_name")
    folder = Path(os.path.abspath(root / os.path.expanduser((path or name).replace("\\", "/"))))
    if not os.path.isdir(folder):
        return Broken(name or folder.name, f"{row.place}: {folder} is no folder; paths are relative to env.root")
    instruction = row.cells.get("instruction")
    if not isinstance(instruction, str | None):
        return Broken(name or folder.name, f"{row.place}: instruction is not text")
    return Listed(name or folder.name, folder, instruction.strip() if instruction else None)
