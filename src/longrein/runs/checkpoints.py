"""A run's checkpoints. One that has its final name is whole."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_NAME = re.compile(r"step-(\d+)")
_PARTIAL = "partial"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    folder: Path

    @property
    def model(self) -> Path:
        """A folder that transformers loads."""
        return self.folder / "model"

    @property
    def adapter(self) -> Path:
        """With LoRA, a folder that peft loads."""
        return self.folder / "adapter"

    @property
    def optimizer(self) -> Path:
        return self.folder / "optimizer.safetensors"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def latest(self) -> Checkpoint | None:
        return max(self._all(), key=lambda checkpoint: checkpoint.step, default=None)

    @contextmanager
    def writing(self, step: int, keep: int) -> Iterator[Checkpoint]:
        """A place to write to. Older checkpoints go only once this one is on the disk."""
        partial = self._folder / _PARTIAL
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield Checkpoint(step, partial)
            for path in filter(Path.is_file, partial.rglob("*")):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            partial.rename(self._folder / f"step-{step:06}")
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        for old in sorted(self._all(), key=lambda checkpoint: checkpoint.step)[:-keep]:
            shutil.rmtree(old.folder.rename(partial))

    def _all(self) -> list[Checkpoint]:
        names = [(_NAME.fullmatch(path.name), path) for path in self._folder.glob("step-*")]
        return [Checkpoint(int(name[1]), path) for name, path in names if name]
