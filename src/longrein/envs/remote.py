"""Tasks that the user's own app runs and grades elsewhere. Each row of a file is one task."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Annotated, Any

import orjson
from pydantic import BeforeValidator

from longrein.core.errors import InputError
from longrein.core.sandbox import Runtime
from longrein.core.settings import LocalPath, as_list
from longrein.core.world import Broken, Environment, Split, Task, World
from longrein.envs.rows import Row, read_rows

_IDS = ("id", "task_id", "instance_id")
_ELSEWHERE = "env.kind: only an app can play or check remote tasks, through rollout.runner.kind: agentcore"


@dataclass(frozen=True)
class Payload(Task):
    fields: Mapping[str, Any]


class Remote(Environment[Any]):
    kind: str = "remote"
    train: Annotated[tuple[LocalPath, ...], BeforeValidator(as_list)] = ()
    """The rows to train on: one or more Parquet, JSON(L) or CSV files. Each row is sent to the app as it is."""
    val: Annotated[tuple[LocalPath, ...], BeforeValidator(as_list)] = ()
    """The held-out rows, in the same forms."""

    def load(self, split: Split) -> Sequence[Task | Broken]:
        try:
            files = self.train if split == "train" else self.val
            rows = [(row, f"{file.stem}/{n}") for file in files for n, row in enumerate(read_rows(file, ()), 1)]
        except InputError as error:
            raise InputError(f"env.{split}: {error}") from None
        own = [next((str(row.cells[key]) for key in _IDS if key in row.cells), None) for row, _ in rows]
        counts = Counter(own)
        return [_task(row, id if id and counts[id] == 1 else at) for id, (row, at) in zip(own, rows, strict=True)]

    def payload(self, task: Payload) -> Mapping[str, Any]:
        return task.fields

    async def prepare(self, task: Payload, runtime: Runtime) -> None:
        raise InputError(_ELSEWHERE)

    def open(self, task: Payload, runtime: Runtime) -> AbstractAsyncContextManager[World]:
        raise InputError(_ELSEWHERE)


def _task(row: Row, name: str) -> Task | Broken:
    try:
        orjson.dumps(row.record)
    except TypeError as error:
        return Broken(name, f"{row.place}: it cannot be sent as JSON: {error}")
    return Payload(name, row.record)
