"""What needs a look in a run. Each notice has the query that lists its episodes, and says if it is still current."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean

from longrein.runs.database import Database
from longrein.viewer.curves import IDLE
from longrein.viewer.episodes import FLAGS, Flag
from longrein.viewer.queries import LIVE, Json

_ENTROPY_FALL, _GAP_GROWTH, _SMALL_GAP = 0.5, 3, 1e-3
_FLAGGED: Mapping[Flag, str] = {
    "unparsed": "had a tool call that did not parse",
    "refused": "had a request that the gateway refused",
    "tool_error": "had a tool call that raised",
    "cut": "had a reply that was cut at its token limit",
    "departure": "departed from their parent while it was replayed",
    "missed_fork": "did not reach their fork",
}


def notices(database: Database, last: int) -> list[Json]:
    """The recent steps are the last tenth of those up to `last`, the run's latest."""
    recent = range(min(last, last + 1 - math.ceil(last / 10)), last + 1)
    return [*_idle_steps(database, recent), *_shares(database, recent), *_trends(database)]


def _idle_steps(database: Database, recent: range) -> Iterator[Json]:
    if idle := [step for (step,) in database.select(f"SELECT step {IDLE} ORDER BY step")]:
        text = f"{len(idle):,} of {recent[-1]:,} steps had nothing to train on, most recently step {idle[-1]}."
        if lately := sum(step in recent for step in idle):
            text += f" That includes {lately:,} of the last {len(recent):,}." if len(recent) > 1 else ""
        query = {"split": "train", "first": idle[-1], "last": idle[-1]}
        yield {"text": text, "query": query, "current": lately > 0}


def _shares(database: Database, recent: range) -> Iterator[Json]:
    """Give each kind of trouble as a share of the recent episodes, or of all if it has ceased."""
    count = f"SELECT COUNT(*) FILTER (WHERE step >= ?), COUNT(*), MAX(step) {LIVE}"
    [(recent_episodes, all_episodes, _)] = database.select(count, recent[0])
    for test, what, query in _troubles(database):
        [(lately, ever, latest)] = database.select(f"{count} AND {test}", recent[0])
        if lately:
            steps = f"steps {recent[0]} to {recent[-1]}" if len(recent) > 1 else f"step {recent[0]}"
            text = f"In {steps}, " if recent[0] else ""
            text += f"{_share(lately, recent_episodes)} {what}."
            if all_episodes > recent_episodes:
                text += f" Before that, it was {_percent(ever - lately, all_episodes - recent_episodes)}."
            yield {"text": text, "query": query | {"first": recent[0]}, "current": True}
        elif ever:
            text = f"{_share(ever, all_episodes)} {what}, and none since step {latest}."
            yield {"text": text, "query": query, "current": False}


def _troubles(database: Database) -> Iterator[tuple[str, str, Json]]:
    """Yield each kind's test in SQL, its description, and its query."""
    yield "outcome = 'void'", "could not be graded, through no fault of the policy's (void)", {"result": "void"}
    yield "verdict = 'grader_error'", "made the grader fail", {"verdict": "grader_error"}
    yield "verdict = 'tampered'", "tampered with the tests", {"verdict": "tampered"}
    for flag, what in _FLAGGED.items():
        marked = FLAGS[flag]
        if flag == "unparsed" and database.has_metrics():
            # Looking through all calls is slow, so the metrics say at which steps to look.
            steps = "SELECT step FROM metrics WHERE name GLOB '*unparsed_tool_calls' AND value > 0"
            marked += f" AND episode IN (SELECT id {LIVE} AND step IN ({steps}))"
        yield f"id IN ({marked})", what, {"flag": flag}


def _share(part: int, whole: int) -> str:
    return f"{_percent(part, whole)} of the episodes ({part:,} of {whole:,})"


def _percent(part: int, whole: int) -> str:
    percent = 100 * part / whole
    return f"{percent:.0f}%" if percent >= 10 else f"{percent:.2g}%"


def _trends(database: Database) -> Iterator[Json]:
    if (entropy := _ends(database, "entropy")) and entropy[1] < _ENTROPY_FALL * entropy[0]:
        text = "The entropy fell from {:.3g} to {:.3g} nats a token, so the policy explores less."
        yield {"text": text.format(*entropy), "query": entropy[2], "current": True}
    if (gap := _ends(database, "gap")) and gap[1] > max(_GAP_GROWTH * gap[0], _SMALL_GAP):
        text = "The gap between sampler and learner grew from {:.2g} to {:.2g}."
        yield {"text": text.format(*gap), "query": gap[2], "current": True}


def _ends(database: Database, name: str) -> tuple[float, float, Json] | None:
    """Give a metric's mean over the first and the last tenth of its steps, and a query for the latter's episodes."""
    values = list(database.metric(name).items())
    if len(values) < 2:
        return None
    size = math.ceil(len(values) / 10)
    first, last = values[:size], values[-size:]
    return fmean(v for _, v in first), fmean(v for _, v in last), {"split": "train", "first": last[0][0]}
