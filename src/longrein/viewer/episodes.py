"""Lists of episodes: those that match a query, and those of a group."""

import json
import time
from typing import Literal

from pydantic import BaseModel, NonNegativeInt

from longrein.core.episode import Outcome
from longrein.core.world import Split
from longrein.runs.database import Database
from longrein.viewer.queries import AMONG, LIVE, PAGE, SCORED, Int64, Json, tasks_named
from longrein.viewer.results import IS_UNPARSED, Result, result_expression
from longrein.viewer.search import snippets

_SEARCH_SECONDS, _SEARCH_BATCH = 1.0, 200
_ORDERS = {"newest": "+id DESC", "best": "reward DESC, id DESC", "worst": "reward IS NULL, reward, id DESC"}

Flag = Literal["cut", "unparsed", "refused", "tool_error", "branch", "departure", "missed_fork"]
FLAGS: dict[Flag, str] = {
    "cut": "SELECT episode FROM cut_replies WHERE TRUE",
    "unparsed": f"SELECT episode FROM calls WHERE {IS_UNPARSED}",
    "refused": "SELECT episode FROM refused_requests WHERE TRUE",
    "tool_error": "SELECT episode FROM tool_errors WHERE TRUE",
    "branch": "SELECT episode FROM parents WHERE TRUE",
    "departure": "SELECT episode FROM departures WHERE TRUE",
    "missed_fork": "SELECT episode FROM parents JOIN episodes ON id = episode WHERE missed_fork AND split = 'train'",
}


class EpisodeQuery(BaseModel):
    split: Split | None = None
    result: Literal[Result, "failed"] | None = None
    """`failed` stands for every cause of failure."""
    outcome: Outcome | None = None
    verdict: str | None = None
    flag: Flag | None = None
    task: str | None = None
    first: Int64 | None = None
    last: Int64 | None = None
    after: Int64 | None = None
    until: Int64 | None = None
    """With `after`, these bound the episodes' ids, so that a list stays as it is while the run goes on."""
    text: str = ""
    order: Literal["newest", "best", "worst"] = "newest"
    offset: NonNegativeInt = 0


def episodes(database: Database, wanted: EpisodeQuery) -> Json:
    """Return a page of episodes. `next` is the offset to continue from, also if a search ran out of time."""
    ids = _filtered(database, wanted)
    found, matches = list[int](), dict[int, Json]()
    place = wanted.offset
    deadline = time.monotonic() + _SEARCH_SECONDS
    while place < len(ids) and len(found) < PAGE and (place == wanted.offset or time.monotonic() < deadline):
        batch = ids[place : place + (_SEARCH_BATCH if wanted.text or wanted.flag else PAGE)]
        place += len(batch)
        if wanted.flag:
            flagged = {id for (id,) in database.select(f"{FLAGS[wanted.flag]} AND episode {AMONG}", str(batch))}
            batch = [id for id in batch if id in flagged]
        if wanted.text:
            matches |= snippets(database, batch, wanted.text)
            batch = [id for id in batch if id in matches]
        found += batch
    rows = [row | {"snippet": matches.get(row["id"])} for row in summaries(database, found)]
    return {"rows": rows, "total": len(ids), "next": place if place < len(ids) else None}


def _filtered(database: Database, wanted: EpisodeQuery) -> list[int]:
    """Apply the filters that are quick."""
    tests: dict[str, object] = {
        "split = ?": wanted.split,
        "outcome = ?": wanted.outcome,
        "verdict = ?": wanted.verdict,
        "step >= ?": wanted.first,
        "step <= ?": wanted.last,
        "+id > ?": wanted.after,
        "+id <= ?": wanted.until,
    }
    if wanted.task:
        tasks = [task for (task,) in database.select(f"SELECT DISTINCT task {LIVE}")]
        tests[f"task {AMONG}"] = json.dumps(tasks_named(wanted.task, tasks))
    if wanted.result == "failed":
        tests[f"{SCORED} AND passed = ?"] = False
    elif wanted.result:
        tests[f"{result_expression(database)} = ?"] = wanted.result
    given = {test: value for test, value in tests.items() if value is not None}
    query = f"SELECT id {' AND '.join([LIVE, *given])} ORDER BY {_ORDERS[wanted.order]}"
    return [id for (id,) in database.select(query, *given.values())]


def summaries(database: Database, ids: list[int]) -> list[Json]:
    query = f"""
        SELECT id, task, split, step, sample, outcome, verdict, seconds, trained, superseded,
            {result_expression(database)} AS result,
            CASE WHEN {SCORED} THEN reward END AS reward,
            (SELECT COUNT(*) FROM calls WHERE episode = episodes.id) AS calls,
            (SELECT TOTAL(LENGTH(reply)) / 4 FROM calls WHERE episode = episodes.id) AS tokens,
            EXISTS (SELECT 1 FROM calls WHERE episode = episodes.id AND LENGTH(logprobs)) AS sampled
        FROM episodes WHERE id {AMONG}"""
    rows = {row["id"]: dict(row) for row in database.select(query, str(ids))}
    return [rows[id] for id in ids if id in rows]


def group(database: Database, id: int) -> list[Json]:
    """Return the episodes of this one's group, from the best reward down.

    Resumes may have discarded a step several times. Each of those groups was stored in one go, by its samples' order.
    """
    columns = "superseded, split, step, group_index, superseded * (id - sample)"
    query = f"SELECT id FROM episodes WHERE ({columns}) = (SELECT {columns} FROM episodes WHERE id = ?)"
    return summaries(database, [id for (id,) in database.select(f"{query} ORDER BY reward DESC, id", id)])
