"""A run's timeline in the Trace Event Format, which Perfetto opens."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from longrein.core.episode import Episode
from longrein.core.timeline import Phase

_END = b"\n]\n"
_PROCESSES = ((1, "trainer"), (2, "episodes"))


class Trace:
    """The file is whole after each addition. An episode takes the first row that is free for all its time."""

    def __init__(self, path: Path) -> None:
        self._path, self._origin = path, time.monotonic()
        self._busy_until: list[float] = []
        names = [{"ph": "M", "name": "process_name", "pid": n, "args": {"name": name}} for n, name in _PROCESSES]
        path.write_bytes(orjson.dumps(names)[:-1] + _END)

    def add(self, step: int, trainer: Sequence[Phase], episodes: Sequence[Episode]) -> None:
        events = [self._event(phase, 1, 1, step=step) for phase in trainer]
        for episode in sorted((e for e in episodes if e.phases), key=lambda episode: episode.phases[0].start):
            row = self._row(episode.phases[0].start, episode.phases[-1].stop)
            facts = {"step": step, "split": episode.split, "task": episode.task, "reward": episode.reward}
            events += [self._event(phase, 2, row, **facts) for phase in episode.phases]
        with self._path.open("r+b") as file:
            file.seek(-len(_END), os.SEEK_END)
            file.write(b"".join(b",\n" + orjson.dumps(event) for event in events) + _END)

    def _row(self, start: float, stop: float) -> int:
        row = next((row for row, until in enumerate(self._busy_until) if until <= start), len(self._busy_until))
        self._busy_until[row : row + 1] = [stop]
        return 2 + row

    def _event(self, phase: Phase, process: int, row: int, **facts: Any) -> dict[str, Any]:
        start, stop = (round(1e6 * (moment - self._origin)) for moment in (phase.start, phase.stop))
        span = {"ph": "X", "name": phase.activity, "ts": start, "dur": stop - start}
        return {**span, "pid": process, "tid": row, "args": facts}
