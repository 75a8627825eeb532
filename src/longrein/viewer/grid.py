"""The grid of tasks by steps."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, NonNegativeInt

from longrein.core.world import Split
from longrein.runs.database import Database
from longrein.viewer.queries import LIVE, PAGE, SCORED, Json, tasks_named

_COLUMNS = 60
"""The grid has at most so many columns. A longer run's steps are joined."""

Status = Literal["solved", "forgotten", "never solved", "never graded"]


class GridQuery(BaseModel):
    split: Split | None = None
    """The default is the held-out tasks, if some have been played."""
    status: Status | None = None
    task: str = ""
    offset: NonNegativeInt = 0


class _Played(NamedTuple):
    """A task's episodes at one step."""

    step: int
    passed: int
    graded: int
    episodes: int


def grid(database: Database, wanted: GridQuery) -> Json:
    split = wanted.split or ("train" if database.last_step("val") is None else "val")
    counts = f"COUNT(*) FILTER (WHERE passed AND {SCORED}), COUNT(*) FILTER (WHERE {SCORED}), COUNT(*)"
    whole = (
        "(split = 'val' OR id NOT IN (SELECT episode FROM parents))"  # A branch that passes has not solved its task.
    )
    query = f"SELECT task, step, {counts} {LIVE} AND split = ? AND {whole} GROUP BY step, task ORDER BY step"
    played = defaultdict[str, list[_Played]](list)
    for task, *values in database.select(query, split):
        played[task].append(_Played(*values))
    steps = sorted({each.step for own in played.values() for each in own})
    width = -(-len(steps) // _COLUMNS) or 1
    column = {step: place // width for place, step in enumerate(steps)}
    columns = [(steps[first], steps[first : first + width][-1]) for first in range(0, len(steps), width)]
    statuses = {task: _status(played[task]) for task in sorted(tasks_named(wanted.task, played))}
    tasks = [task for task, status in statuses.items() if wanted.status in (None, status)]
    rows = []
    for task in tasks[wanted.offset : wanted.offset + PAGE]:
        cells = [Counter[str]() for _ in columns]
        for each in played[task]:
            cells[column[each.step]].update(passed=each.passed, graded=each.graded, episodes=each.episodes)
        rows.append({"task": task, "status": statuses[task], "cells": cells})
    return {"split": split, "columns": columns, "rows": rows, "total": len(tasks), "counts": Counter(statuses.values())}


def _status(played: Sequence[_Played]) -> Status:
    """A task is solved if an episode passed the last time that it was graded, and forgotten if only an earlier one."""
    passes = [each.passed for each in played if each.graded]
    if not passes:
        return "never graded"
    return "solved" if passes[-1] else "forgotten" if any(passes) else "never solved"
