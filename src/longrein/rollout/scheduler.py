"""Playing many episodes: groups, concurrency, retries, and giving up when most are void."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from longrein.core.chat import Rules
from longrein.core.episode import Episode, Group
from longrein.core.errors import JobError
from longrein.core.session import GatewaySession, SessionFactory, derive_seed
from longrein.core.timeline import Phase, phases
from longrein.core.world import Split
from longrein.rollout.config import RolloutConfig
from longrein.rollout.play import Result
from longrein.rollout.task_ref import TaskRef
from longrein.system.progress import Progress

log = logging.getLogger(__name__)

Play = Callable[[TaskRef, Split, GatewaySession], Awaitable[Result]]

_MOST_LOSSES = 3
"""An episode that has seen more machines go may be what ends them."""
_RECENT = 64
"""Whether most episodes are void is judged on the latest round, and on at least this many where there have been."""


@dataclass(frozen=True)
class Round:
    """Episodes that are played together: a step's, or a validation's."""

    split: Split
    step: int
    tasks: Sequence[TaskRef]
    group_size: int
    rules: Rules
    """Each episode gets a seed of its own, derived from this one."""


class Scheduler:
    def __init__(self, config: RolloutConfig, sessions: SessionFactory, play: Play, progress: Progress) -> None:
        self._config, self._sessions, self._play, self._progress = config, sessions, play, progress
        self._places = asyncio.Semaphore(config.concurrency)
        self._recent: deque[str | None] = deque(maxlen=_RECENT)
        self._counts: dict[Split, tuple[int, int]] = {}

    async def play(self, round: Round, replacement: Callable[[Group], TaskRef | None] | None = None) -> list[Group]:
        """A group for each task, in the tasks' order. Then come their replacements, numbered a whole round later."""
        groups: dict[int, Group] = {}

        async def play_group(task: TaskRef | None, number: int) -> None:
            while task is not None:
                self._count(round.split, 0, round.group_size)
                async with asyncio.TaskGroup() as members:
                    group = [
                        members.create_task(self._in_turn(round, task, number, n)) for n in range(round.group_size)
                    ]
                groups[number] = [episode.result() for episode in group]
                task, number = replacement(groups[number]) if replacement else None, number + len(round.tasks)

        async with asyncio.TaskGroup() as playing:
            for number, task in enumerate(round.tasks):
                playing.create_task(play_group(task, number))
        return [groups[number] for number in sorted(groups)]

    async def finish(self, round: Round, played: Sequence[Episode], keep: Callable[[Episode], None]) -> list[Group]:
        """Play what a round lacks, and hand over each episode as it ends."""
        episodes = {(episode.group, episode.sample): episode for episode in played}
        places = [(group, sample) for group in range(len(round.tasks)) for sample in range(round.group_size)]

        async def play_one(group: int, sample: int) -> None:
            episodes[group, sample] = await self._in_turn(round, round.tasks[group], group, sample)
            keep(episodes[group, sample])

        self._counts[round.split] = len(episodes), len(places)
        async with asyncio.TaskGroup() as playing:
            for place in (place for place in places if place not in episodes):
                playing.create_task(play_one(*place))
        return [[episodes[group, n] for n in range(round.group_size)] for group in range(len(round.tasks))]

    def account_for_voids(self, groups: Sequence[Group]) -> None:
        """Name the void episodes by task. Raises JobError if they are the most."""
        episodes = [episode for group in groups for episode in group]
        latest = [episode.detail if episode.outcome == "void" else None for episode in episodes]
        self._recent.extend(latest)
        judged = max(latest, self._recent, key=len)
        causes = Counter(cause for cause in judged if cause is not None)
        if 2 * causes.total() > len(judged):
            raise JobError(
                f"{causes.total()} of the last {len(judged)} episodes were void: {causes.most_common(1)[0][0]}"
            )
        for (task, cause), count in Counter((e.task, e.detail) for e in episodes if e.outcome == "void").items():
            log.warning("%s: %d void: %s", task, count, cause)

    async def _in_turn(self, round: Round, task: TaskRef, group: int, sample: int) -> Episode:
        """Places go to those that asked first, and so to the earliest step."""
        async with self._places:
            episode = await self._episode(round, task, group, sample)
        self._count(round.split, 1, 0)
        return episode

    def _count(self, split: Split, ended: int, begun: int) -> None:
        """Over all rounds since there was last none under way."""
        done, total = self._counts.get(split, (0, 0))
        done, total = self._counts[split] = (done + ended, total + begun) if done < total else (0, begun)
        if ended:
            self._progress.count(f"{split} episodes", done, total)

    async def _episode(self, round: Round, task: TaskRef, group: int, sample: int) -> Episode:
        started = time.monotonic()
        seed = derive_seed(round.rules.seed, round.split, round.step, task.id, group, sample)
        usage: Counter[str] = Counter()
        timeline: list[Phase] = []
        voids = losses = 0
        while voids <= self._config.retries and losses <= _MOST_LOSSES:
            began = time.monotonic()
            with self._sessions.open(replace(round.rules, seed=seed)) as session:
                result = await self._play(task, round.split, session)
            timeline += phases(began, (call.times for call in session.calls), result.grading, time.monotonic())
            usage.update(result.usage)
            if result.outcome != "void":
                break
            log.debug("%s: void: %s", task.id, result.detail)
            voids, losses = voids + (not result.lost), losses + result.lost
        return Episode(
            task=str(task.id),  # a user's own may be a number
            split=round.split,
            step=round.step,
            outcome=result.outcome,
            grade=result.grade,
            calls=session.calls,
            detail=result.detail,
            seconds=time.monotonic() - started,
            group=group,
            sample=sample,
            stderr=session.endpoint.stderr.text(),
            usage=dict(usage),
            phases=timeline,
        )
