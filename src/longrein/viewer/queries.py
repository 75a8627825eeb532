"""What the page asks of a run's database. Each query is short, since a reader holds up the trainer's next write."""

import time
from collections import Counter, defaultdict
from typing import Any, Literal

import orjson
from pydantic import BaseModel, NonNegativeInt

from longrein.core.episode import Outcome
from longrein.core.world import Split
from longrein.runs.database import Database

PAGE = 100
_POINTS, _COLUMNS = 1000, 60
"""The most in a curve and in the grid. A longer run's steps are joined."""
_SEARCH_SECONDS, _SEARCH_BATCH = 1.0, 200
_ORDERS = {"newest": "+id DESC", "best": "reward DESC, id DESC", "worst": "reward IS NULL, reward, id DESC"}
_LIVE = "FROM episodes WHERE superseded = 0"
_SCORED = "verdict != 'skipped'"

Json = dict[str, Any]
Status = Literal["solved", "forgotten", "never solved"]


def state(database: Database) -> Json:
    """Return a summary that changes whenever the run does, so that the page knows when to reload."""
    [(episodes,)] = database.select("SELECT MAX(id) FROM episodes")
    return {"episodes": episodes or 0, "step": max(database.metric("seconds"), default=0)}


def curves(database: Database) -> Json:
    """Steps and values, by the metric's name. Outcomes are shares of the training episodes, or else of all."""
    [(width,)] = database.select("SELECT IFNULL(MAX(step), 0) / ? + 1 FROM metrics", _POINTS)
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    query = "SELECT name, MAX(step), AVG(value) FROM metrics GROUP BY name, step / ? ORDER BY 1, 2"
    for name, step, value in database.select(query, width):
        points[name].append((step, value))
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    query = f"SELECT step, outcome, COUNT(*) {_LIVE} AND split = ? GROUP BY step, outcome"
    for step, outcome, count in database.select(query, "train") or database.select(query, "val"):
        counts[step // width * width][outcome] += count
    for outcome in sorted({outcome for each in counts.values() for outcome in each}):
        points[f"outcome:{outcome}"] = [(step, each[outcome] / each.total()) for step, each in counts.items()]
    return {name: dict(zip("xy", zip(*values, strict=True), strict=True)) for name, values in points.items()}


class GridQuery(BaseModel):
    split: Split = "val"
    status: Status | None = None
    task: str = ""
    offset: NonNegativeInt = 0


def grid(database: Database, wanted: GridQuery) -> Json:
    """A task is solved if an episode passed the last time that it was played, and forgotten if only an earlier one."""
    query = f"SELECT task, step, SUM(passed), COUNT(*) {_LIVE} AND split = ? AND {_SCORED} GROUP BY step, task"
    played: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for task, step, passed, count in database.select(f"{query} ORDER BY step", wanted.split):
        played[task].append((step, passed, count))
    steps = sorted({step for values in played.values() for step, _, _ in values})
    width = -(-len(steps) // _COLUMNS) or 1
    column = {step: place // width for place, step in enumerate(steps)}
    statuses = {task: _status(values) for task, values in sorted(played.items()) if wanted.task.lower() in task.lower()}
    tasks = [task for task, status in statuses.items() if wanted.status in (None, status)]
    rows = []
    for task in tasks[wanted.offset : wanted.offset + PAGE]:
        cells = [[0, 0] for _ in steps[::width]]
        for step, passed, count in played[task]:
            cells[column[step]][0] += passed
            cells[column[step]][1] += count
        rows.append({"task": task, "status": statuses[task], "cells": cells})
    columns = [(steps[first], steps[first : first + width][-1]) for first in range(0, len(steps), width)]
    return {"columns": columns, "rows": rows, "total": len(tasks), "counts": Counter(statuses.values())}


def _status(played: list[tuple[int, int, int]]) -> Status:
    return "solved" if played[-1][1] else "forgotten" if any(passed for _, passed, _ in played) else "never solved"


class EpisodeQuery(BaseModel):
    split: Split | None = None
    outcome: Outcome | None = None
    passed: bool | None = None
    task: str | None = None
    """An id, or with * and ? a glob."""
    first: int | None = None
    last: int | None = None
    text: str = ""
    order: Literal["newest", "best", "worst"] = "newest"
    offset: NonNegativeInt = 0


def episodes(database: Database, wanted: EpisodeQuery) -> Json:
    """Return a page of episodes. `next` is the offset to continue from, also if a search ran out of time."""
    tests = {
        "split = ?": wanted.split,
        "outcome = ?": wanted.outcome,
        "passed = ?": wanted.passed,
        "task GLOB ?": wanted.task and wanted.task.replace("[", "[[]"),
        "step >= ?": wanted.first,
        "step <= ?": wanted.last,
    }
    given = {test: value for test, value in tests.items() if value is not None}
    query = f"SELECT id {' AND '.join([_LIVE, *given])} ORDER BY {_ORDERS[wanted.order]}"
    ids = [id for (id,) in database.select(query, *given.values())]
    found, place, deadline = list[int](), wanted.offset, time.monotonic() + _SEARCH_SECONDS
    while place < len(ids) and len(found) < PAGE and (place == wanted.offset or time.monotonic() < deadline):
        batch = ids[place : place + (_SEARCH_BATCH if wanted.text else PAGE)]
        found += _containing(database, batch, wanted.text) if wanted.text else batch
        place += len(batch)
    return {"rows": summaries(database, found), "total": len(ids), "next": place if place < len(ids) else None}


def _containing(database: Database, ids: list[int], text: str) -> list[int]:
    """Messages are stored as JSON, so there the text is looked for as JSON writes it."""
    plain, quoted = (f"%{_escaped(each)}%" for each in (text, orjson.dumps(text).decode()[1:-1]))
    columns = " OR ".join(f"{column} LIKE ?2 ESCAPE '!'" for column in ("task", "detail", "log", "patch", "stderr"))
    said = "EXISTS (SELECT 1 FROM calls WHERE episode = episodes.id AND messages LIKE ?3 ESCAPE '!')"
    query = f"SELECT id FROM episodes WHERE id IN (SELECT value FROM json_each(?1)) AND ({columns} OR {said})"
    matching = {id for (id,) in database.select(query, str(ids), plain, quoted)}
    return [id for id in ids if id in matching]


def _escaped(text: str) -> str:
    return text.replace("!", "!!").replace("%", "!%").replace("_", "!_")


def summaries(database: Database, ids: list[int]) -> list[Json]:
    query = f"""
        SELECT id, task, split, step, sample, outcome, verdict, passed, seconds, trained,
            CASE WHEN {_SCORED} THEN reward END AS reward,
            (SELECT COUNT(*) FROM calls WHERE episode = episodes.id) AS calls,
            (SELECT TOTAL(LENGTH(reply)) / 4 FROM calls WHERE episode = episodes.id) AS tokens
        FROM episodes WHERE id IN (SELECT value FROM json_each(?))"""
    rows = {row["id"]: dict(row) for row in database.select(query, str(ids))}
    return [rows[id] for id in ids if id in rows]


def group(database: Database, id: int) -> list[Json]:
    """Return the episodes of this one's group, from the best reward down."""
    same_group = "(split, step, group_index) = (SELECT split, step, group_index FROM episodes WHERE id = ?)"
    rows = database.select(f"SELECT id {_LIVE} AND {same_group} ORDER BY reward DESC, id", id)
    return summaries(database, [id for (id,) in rows])
