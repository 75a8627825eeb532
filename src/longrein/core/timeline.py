"""Where time goes: the phases of an episode, and a step's share of each. Times are those of `time.monotonic`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

Activity = Literal["setup", "sampling", "tools", "grading", "waiting", "learning", "transfer"]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)


class Phase(NamedTuple):
    activity: Activity
    start: float
    stop: float


def phases(start: float, calls: Iterable[tuple[float, float]], grading: float, stop: float) -> Iterator[Phase]:
    """Split one attempt into phases. It is setup until its first model call, and its last seconds are `grading`."""
    between: Activity = "setup"
    for asked, answered in sorted(calls):
        if asked > start:
            yield Phase(between, start, asked)
        if answered > start:  # subagents' calls overlap
            yield Phase("sampling", max(asked, start), answered)
        between, start = "tools", max(start, answered)
    graded = max(start, stop - grading)
    yield Phase(between, start, graded)
    yield Phase("grading", graded, stop)


def shares(all_phases: Iterable[Phase], start: float, stop: float) -> dict[Activity, float]:
    """Seconds that add up to the whole. A moment is divided among the phases under way, and is waiting if none is."""
    inside = [phase for phase in all_phases if phase.stop > start and phase.start < stop]
    changes = [(max(phase.start, start), 1, phase.activity) for phase in inside]
    changes += [(min(phase.stop, stop), -1, phase.activity) for phase in inside]
    seconds, under_way = dict.fromkeys(ACTIVITIES, 0.0), Counter[Activity]()
    for moment, change, activity in sorted(changes):
        if total := under_way.total():
            for name, count in under_way.items():
                seconds[name] += (moment - start) * count / total
        else:
            seconds["waiting"] += moment - start
        under_way[activity] += change
        start = moment
    seconds["waiting"] += stop - start
    return seconds
