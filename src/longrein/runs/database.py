"""A run's episodes and metrics, in one SQLite file."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from longrein.core.algorithm import PlayedEpisode
from longrein.core.chat import dump_json, load_json
from longrein.core.episode import Call, Departure, Episode, Message, OtherCall, Parent, RefusedRequest
from longrein.core.errors import JobError
from longrein.core.masking import mask, masked
from longrein.core.task import UNGRADED, Grade
from longrein.runs.calls import decode_calls, encode_calls
from longrein.runs.images import ImageFolder
from longrein.runs.migrations import repair_numpy_bytes

_SCHEMA = """
CREATE TABLE IF NOT EXISTS episodes (
    id INTEGER PRIMARY KEY, task TEXT NOT NULL, split TEXT NOT NULL, step INTEGER NOT NULL,
    group_index INTEGER NOT NULL, sample INTEGER NOT NULL, outcome TEXT NOT NULL, detail TEXT NOT NULL,
    seconds REAL NOT NULL, trained INTEGER NOT NULL, superseded INTEGER NOT NULL DEFAULT 0,
    verdict TEXT, passed INTEGER, reward REAL, tests TEXT, log TEXT, stderr TEXT NOT NULL DEFAULT '',
    patch TEXT, usage TEXT
);
CREATE INDEX IF NOT EXISTS episodes_by_step ON episodes (split, step);
CREATE INDEX IF NOT EXISTS episodes_in_brief
    ON episodes (superseded, split, step, task, outcome, verdict, passed, reward);
CREATE TABLE IF NOT EXISTS calls (
    episode INTEGER NOT NULL REFERENCES episodes, number INTEGER NOT NULL, base INTEGER,
    shared_tokens INTEGER NOT NULL, prompt BLOB NOT NULL, reply BLOB NOT NULL, logprobs BLOB NOT NULL,
    versions BLOB NOT NULL, temperature REAL NOT NULL, shared_messages INTEGER NOT NULL, messages TEXT NOT NULL,
    tools TEXT, PRIMARY KEY (episode, number)
);
CREATE TABLE IF NOT EXISTS metrics (
    step INTEGER NOT NULL, name TEXT NOT NULL, value REAL NOT NULL, PRIMARY KEY (name, step)
);
"""
_LATER_TABLES = {
    "refused_requests": """episode INTEGER NOT NULL, number INTEGER NOT NULL, after_calls INTEGER NOT NULL,
        route TEXT NOT NULL, code TEXT NOT NULL, cause TEXT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (episode, number)""",
    "reward_parts": "episode INTEGER NOT NULL, name TEXT NOT NULL, value REAL NOT NULL, PRIMARY KEY (episode, name)",
    "turn_rewards": "episode INTEGER NOT NULL, number INTEGER NOT NULL, reward REAL, PRIMARY KEY (episode, number)",
    "cut_replies": "episode INTEGER NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (episode, number)",
    "prompt_images": "episode INTEGER NOT NULL, number INTEGER NOT NULL, places TEXT, PRIMARY KEY (episode, number)",
    "unanswered": "episode INTEGER PRIMARY KEY, messages TEXT NOT NULL",
    "signals": "episode INTEGER PRIMARY KEY, advantage REAL, no_signal TEXT NOT NULL",
    "user_replies": "episode INTEGER PRIMARY KEY, messages TEXT NOT NULL",
    "tool_errors": "episode INTEGER NOT NULL, number INTEGER NOT NULL, traceback TEXT, PRIMARY KEY (episode, number)",
    "other_calls": """episode INTEGER NOT NULL, number INTEGER NOT NULL, after_calls INTEGER NOT NULL,
        model TEXT NOT NULL, kind TEXT NOT NULL, messages TEXT NOT NULL, PRIMARY KEY (episode, number)""",
    "parents": """episode INTEGER PRIMARY KEY, step INTEGER, group_index INTEGER, sample INTEGER,
        calls INTEGER NOT NULL, seed INTEGER NOT NULL, missed_fork INTEGER NOT NULL""",
    "replayed_calls": "episode INTEGER NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (episode, number)",
    "departures": "episode INTEGER PRIMARY KEY, call INTEGER NOT NULL, what TEXT, was TEXT, now TEXT",
}
"""An older run lacks these. Its reader gets empty ones, and writes nothing."""
_PARENT = "parents.step, parents.group_index, parents.sample, parents.calls, parents.seed"
_AS_THEY_ARE = ("task", "split", "step", "sample", "outcome", "detail", "seconds", "stderr")


class Database:
    """A run's database keeps SQLite's rollback journal, since the other modes need shared memory, which NFS lacks."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self._path = path
        self.images = ImageFolder(path.parent)
        with self._explained():
            self._connection = sqlite3.connect(f"{path.as_uri()}?mode={'rwc' if create else 'rw'}", 60, uri=True)
            self._connection.row_factory = sqlite3.Row
            if create:
                self._connection.executescript(_SCHEMA)
            for name, columns in _LATER_TABLES.items():
                if not self.select(f"PRAGMA table_info({name})"):
                    self._connection.execute(f"CREATE {'' if create else 'TEMP'} TABLE {name} ({columns})")
            repair_numpy_bytes(self._connection, in_place=create)

    def close(self) -> None:
        self._connection.close()

    def add(self, step: int, episodes: Sequence[Episode], metrics: Mapping[str, float]) -> None:
        """Store episodes and metrics in one transaction."""
        with self._explained(), self._connection:
            for episode in episodes:
                key = self._insert("episodes", _columns(episode))
                for call in encode_calls(episode.calls, self.images):
                    self._insert("calls", {"episode": key, **call})
                for number in (number for number, call in enumerate(episode.calls) if call.cut):
                    self._insert("cut_replies", {"episode": key, "number": number})
                for number, images in ((n, call.images) for n, call in enumerate(episode.calls) if call.images):
                    places = self.images.dump_places(images)
                    self._insert("prompt_images", {"episode": key, "number": number, "places": places})
                self._insert_descent(key, episode)
                for table in ("user_replies", "unanswered"):
                    if messages := list(getattr(episode, table)):
                        self._insert(table, {"episode": key, "messages": self.images.dump_messages(messages)})
                if episode.advantage is not None or episode.no_signal:
                    signal = {"advantage": episode.advantage, "no_signal": episode.no_signal}
                    self._insert("signals", {"episode": key, **signal})
                for number, request in enumerate(episode.refused):
                    self._insert("refused_requests", {"episode": key, "number": number, **masked(asdict(request))})
                for number, other in enumerate(episode.other_calls):
                    columns = masked(asdict(other))
                    columns["messages"] = self.images.dump_messages(other.messages)
                    self._insert("other_calls", {"episode": key, "number": number, **columns})
                for number, traceback in enumerate(episode.tool_errors):
                    self._insert("tool_errors", {"episode": key, "number": number, "traceback": mask(traceback)})
                for name, value in episode.grade.parts.items() if episode.grade else ():
                    self._insert("reward_parts", {"episode": key, "name": name, "value": value})
                for number, reward in enumerate(episode.grade.turn_rewards if episode.grade else ()):
                    self._insert("turn_rewards", {"episode": key, "number": number, "reward": reward})
            for name, value in metrics.items():
                self._insert("metrics", {"step": step, "name": name, "value": value})

    def supersede_after(self, step: int) -> None:
        """Later steps left no checkpoint and will be taken again. Their episodes stay, marked."""
        with self._explained(), self._connection:
            self._connection.execute("UPDATE episodes SET superseded = 1 WHERE step > ?", [step])
            self._connection.execute("DELETE FROM metrics WHERE step > ?", [step])

    def supersede_except(self, tasks: Sequence[str]) -> None:
        """Leave only the episodes that are not void, and whose group is that of their task in this list."""
        fitting = "(group_index, task) IN (SELECT key, value FROM json_each(?))"
        with self._explained(), self._connection:
            query = f"UPDATE episodes SET superseded = 1 WHERE outcome = 'void' OR NOT {fitting}"
            self._connection.execute(query, [json.dumps(list(tasks))])

    def has_metrics(self) -> bool:
        return bool(self.select("SELECT 1 FROM metrics LIMIT 1"))

    def has_grades(self) -> bool:
        return bool(self.select("SELECT 1 FROM episodes WHERE verdict NOT IN (?, ?) LIMIT 1", *UNGRADED))

    def held_out_scores(self) -> dict[int, float]:
        """Return each validation's mean reward, by which checkpoints are ranked.

        A void episode and a grader error count as failures: as 0, or as the lowest held-out reward if that is less.
        """
        counted = "FROM episodes WHERE superseded = 0 AND split = 'val' AND verdict IS NOT 'skipped'"
        [(lowest,)] = self.select(f"SELECT MIN(0, IFNULL(MIN(reward), 0)) {counted}")
        reward = "CASE WHEN verdict != 'grader_error' THEN reward ELSE ? END"
        rows = self.select(f"SELECT step, AVG({reward}) AS score {counted} GROUP BY step", lowest)
        return {row["step"]: row["score"] for row in rows}

    def metric(self, name: str) -> dict[int, float]:
        """Return a metric's values by step."""
        rows = self.select("SELECT step, value FROM metrics WHERE name = ? ORDER BY step", name)
        return {row["step"]: row["value"] for row in rows}

    def tasks(self, split: str) -> set[str]:
        """Return the ids of the tasks that have been played."""
        rows = self.select("SELECT DISTINCT task FROM episodes WHERE superseded = 0 AND split = ?", split)
        return {task for (task,) in rows}

    def last_step(self, split: str) -> int | None:
        [(step,)] = self.select("SELECT MAX(step) FROM episodes WHERE NOT superseded AND split = ?", split)
        return None if step is None else int(step)

    def episodes(self, split: str | None = None, step: int | None = None) -> Iterator[Episode]:
        """Yield the episodes that are not superseded, in the order of their steps. No lock is held between them."""
        query = "SELECT id FROM episodes WHERE NOT superseded AND split = IFNULL(?, split) AND step = IFNULL(?, step)"
        for (key,) in self.select(f"{query} ORDER BY step, split, group_index, sample, id", split, step):
            yield self.episode(key)

    def episode(self, id: int) -> Episode:
        [row] = self.select("SELECT * FROM episodes WHERE id = ?", id)
        calls = decode_calls(self.select("SELECT * FROM calls WHERE episode = ? ORDER BY number", id), self.images)
        for number, places in self.select("SELECT number, places FROM prompt_images WHERE episode = ?", id):
            calls[number] = replace(calls[number], images=self.images.load_places(places))
        episode = _episode(row, calls)
        refused = self.select("SELECT * FROM refused_requests WHERE episode = ? ORDER BY number", id)
        parts = self.select("SELECT name, value FROM reward_parts WHERE episode = ? ORDER BY rowid", id)
        grade = episode.grade and replace(episode.grade, parts={part["name"]: part["value"] for part in parts})
        turns = self.select("SELECT reward FROM turn_rewards WHERE episode = ? ORDER BY number", id)
        grade = grade and replace(grade, turn_rewards=tuple(reward for (reward,) in turns))
        cut = {number for (number,) in self.select("SELECT number FROM cut_replies WHERE episode = ?", id)}
        tool_errors = self.select("SELECT traceback FROM tool_errors WHERE episode = ? ORDER BY number", id)
        others = self.select("SELECT * FROM other_calls WHERE episode = ? ORDER BY number", id)
        replayed = {number for (number,) in self.select("SELECT number FROM replayed_calls WHERE episode = ?", id)}
        parents = self.select(f"SELECT {_PARENT} FROM parents WHERE episode = ?", id)
        departures = self.select("SELECT call, what, was, now FROM departures WHERE episode = ?", id)
        return replace(
            episode,
            parent=Parent(*parents[0]) if parents else None,
            departure=Departure(episode.task, episode.sample, *departures[0]) if departures else None,
            other_calls=tuple(
                OtherCall(o["after_calls"], o["model"], o["kind"], self.images.load_messages(o[-1])) for o in others
            ),
            tool_errors=tuple(traceback for (traceback,) in tool_errors),
            grade=grade,
            calls=[replace(call, cut=n in cut, replayed=n in replayed) for n, call in enumerate(episode.calls)],
            refused=tuple(RefusedRequest(*each[2:]) for each in refused),
            user_replies=self.messages("user_replies", id),
            unanswered=self.messages("unanswered", id),
            **dict(next(iter(self.select("SELECT advantage, no_signal FROM signals WHERE episode = ?", id)), {})),
        )

    def messages(self, table: Literal["user_replies", "unanswered"], id: int) -> Sequence[Message]:
        rows = self.select(f"SELECT messages FROM {table} WHERE episode = ?", id)
        return self.images.load_messages(rows[0][0]) if rows else ()

    def latest_episodes(self) -> dict[str, list[sqlite3.Row]]:
        """For each task, the episodes with calls of its latest validation, or else of its latest training step."""
        columns, has_calls = "task, split, step, group_index, sample, id", "id IN (SELECT episode FROM calls)"
        query = f"SELECT {columns} FROM episodes WHERE NOT superseded AND {has_calls} ORDER BY {columns}"
        return {task: list(rows) for (task, _, _), rows in groupby(self.select(query), lambda row: row[:3])}

    def rewards(self, split: str, step: int | None) -> dict[str, float]:
        """Return the mean reward of each task that has one."""
        scored = "superseded = 0 AND split = ? AND step = ? AND verdict != 'skipped'"
        rows = self.select(f"SELECT task, AVG(reward) FROM episodes WHERE {scored} GROUP BY task", split, step)
        return {row[0]: row[1] for row in rows}

    def groups(self, first: int, last: int) -> Iterator[tuple[str, int, list[float]]]:
        """Yield the task, the step and the rewards of each training group of these steps that has a reward."""
        scored = "split = 'train' AND step BETWEEN ? AND ? AND NOT superseded AND verdict != 'skipped'"
        query = (
            f"SELECT task, step, group_index, reward FROM episodes WHERE {scored} ORDER BY step, group_index, sample"
        )
        for (task, step, _), rows in groupby(self.select(query, first, last), lambda row: row[:3]):
            yield task, step, [row["reward"] for row in rows]

    def played_groups(self, first: int, last: int) -> Iterator[tuple[str, list[PlayedEpisode]]]:
        """Yield the task and the graded episodes of each training group of these steps, without their calls."""
        query = f"""
            SELECT task, episodes.step, episodes.group_index, episodes.sample, id, reward, passed,
                (SELECT COUNT(*) FROM calls WHERE calls.episode = id) AS length, missed_fork,
                id IN (SELECT episode FROM departures) AS departed, {_PARENT}
            FROM episodes LEFT JOIN parents ON parents.episode = id
            WHERE split = 'train' AND episodes.step BETWEEN ? AND ? AND NOT superseded AND verdict != 'skipped'
            ORDER BY 2, 3, 4"""
        for (task, _, _), rows in groupby(self.select(query, first, last), lambda row: row[:3]):
            yield task, list(map(_played, rows))

    def select(self, query: str, *parameters: Any) -> list[sqlite3.Row]:
        with self._explained():
            return self._connection.execute(query, parameters).fetchall()

    def _insert_descent(self, key: int | None, episode: Episode) -> None:
        if parent := episode.parent:
            place = {"step": parent.step, "group_index": parent.group, "sample": parent.sample}
            fork = {"calls": parent.calls, "seed": parent.seed, "missed_fork": episode.missed_fork}
            self._insert("parents", {"episode": key, **place, **fork})
        for number in (number for number, call in enumerate(episode.calls) if call.replayed):
            self._insert("replayed_calls", {"episode": key, "number": number})
        if departure := episode.departure:
            texts = {"what": departure.what, "was": mask(departure.was), "now": mask(departure.now)}
            self._insert("departures", {"episode": key, "call": departure.call, **texts})

    def _insert(self, table: str, columns: Mapping[str, Any]) -> int | None:
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        # A file's name or an agent's last words may hold half a character, which SQLite refuses.
        values = [v.encode(errors="replace").decode() if isinstance(v, str) else v for v in columns.values()]
        return self._connection.execute(statement, values).lastrowid

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise JobError(f"{self._path}: {error}") from error


def _columns(episode: Episode) -> dict[str, Any]:
    columns = {name: getattr(episode, name) for name in _AS_THEY_ARE}
    columns |= {"detail": mask(episode.detail), "stderr": mask(episode.stderr)}
    columns |= {"group_index": episode.group, "trained": episode.trained}
    columns |= {"usage": dump_json(dict(episode.usage)).decode()}
    if grade := episode.grade:
        columns |= {"verdict": grade.verdict, "passed": grade.passed, "reward": grade.reward, "log": mask(grade.log)}
        columns |= {"tests": json.dumps(masked(dict(grade.tests)), ensure_ascii=False), "patch": masked(grade.patch)}
    return columns


def _played(row: sqlite3.Row) -> PlayedEpisode:
    _, step, group, sample, id, reward, passed, calls, missed_fork, departed, *parent = row
    descent = (Parent(*parent), bool(missed_fork), bool(departed)) if missed_fork is not None else ()
    return PlayedEpisode(id, step, group, sample, reward, bool(passed), calls, *descent)


def _episode(row: sqlite3.Row, calls: Sequence[Call]) -> Episode:
    grade = None
    if row["verdict"]:
        tests = load_json(row["tests"])
        grade = Grade(row["reward"], bool(row["passed"]), row["verdict"], tests, row["log"], row["patch"])
    return Episode(
        **{name: row[name] for name in _AS_THEY_ARE},
        grade=grade,
        calls=calls,
        group=row["group_index"],
        trained=bool(row["trained"]),
        usage=load_json(row["usage"] or "{}"),
    )
