"""Playing many episodes: groups, concurrency, retries, and giving up when most are void."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from longrein.core.blame import with_lowest_rewards
from longrein.core.chat import Rules
from longrein.core.episode import Episode, Group
from longrein.core.errors import JobError
from longrein.core.session import GatewaySession, SessionFactory
from longrein.core.timeline import Phase, phases
from longrein.core.world import Split
from longrein.rollout.config import RolloutConfig
from longrein.rollout.grading import GroupGraders
from longrein.rollout.mix import TaskRef
from longrein.rollout.play import Result
from longrein.rollout.playback import Playback, PlaybackResponder, episode_seed
from longrein.system.running import Progress

log = logging.getLogger(__name__)

Play = Callable[[TaskRef, Split, GatewaySession], Awaitable[Result]]

_MAX_LOST_NODES = 3
"""An episode that has lost more machines than this may be what crashes them, so it is not retried."""
_RECENT = 64
"""The share of void episodes is judged on the latest round, or on this many episodes if the round is smaller."""


@dataclass(frozen=True)
class Round:
    """Episodes that are played together: a step's, or a validation's."""

    split: Split
    step: int
    tasks: Sequence[TaskRef]
    group_size: int
    rules: Rules
    """Each episode gets a seed of its own, derived from this one."""
    playbacks: Callable[[TaskRef], Awaitable[Sequence[Playback]]] | None = None
    """What each episode of a task's group starts from. If that is empty, the group starts from the beginning."""


RoundCheck = Callable[[Round, Sequence[tuple[TaskRef, Group]]], Awaitable[None]]
"""A check sees each round's tasks with their groups, and may raise JobError."""


class Scheduler:
    def __init__(
        self,
        config: RolloutConfig,
        sessions: SessionFactory,
        play: Play,
        progress: Progress,
        check: RoundCheck | None = None,
        graders: GroupGraders | None = None,
    ) -> None:
        self._config, self._sessions, self._play, self._progress = config, sessions, play, progress
        self._check = check
        self._graders = graders or GroupGraders()
        self._slots = asyncio.Semaphore(config.concurrency)
        self._recent: deque[str | None] = deque(maxlen=_RECENT)
        self._counts: dict[Split, tuple[int, int]] = {}

    async def play(
        self,
        round: Round,
        replacement: Callable[[Group], TaskRef | None] = lambda group: None,
        finished: Sequence[Episode] = (),
        on_episode: Callable[[Episode], None] = lambda episode: None,
    ) -> list[Group]:
        """Play a group for each task, but for the episodes that are already `finished`. Return them in the tasks'
        order, followed by their replacements, each of which is numbered one round later than the group it replaces."""
        groups: dict[int, tuple[TaskRef, Group]] = {}
        episodes = {(episode.group, episode.sample): episode for episode in finished}
        waiting: set[tuple[int, int]] = set()

        async def play_episode(task: TaskRef, number: int, sample: int, playback: Playback | None) -> None:
            if (number, sample) not in episodes:
                async with self._slots:  # Slots go to those that asked first, and so to the earliest step.
                    episodes[number, sample] = await self._episode(
                        self._sessions, round, task, number, sample, playback
                    )
                if _depends_on_group(episodes[number, sample]):
                    waiting.add((number, sample))
                else:
                    on_episode(episodes[number, sample])
            self._count(round.split, 1, 0)

        async def play_group(task: TaskRef | None, number: int) -> None:
            while task is not None:
                playbacks: Sequence[Playback | None] = await round.playbacks(task) if round.playbacks else ()
                playbacks = playbacks or [None] * round.group_size
                self._count(round.split, 0, size := len(playbacks))
                async with asyncio.TaskGroup() as members:
                    for sample, playback in enumerate(playbacks):
                        members.create_task(play_episode(task, number, sample, playback))
                group = await self._graded(task, [episodes[number, sample] for sample in range(size)])
                for episode in (episode for episode in group if (number, episode.sample) in waiting):
                    on_episode(episode)
                groups[number] = task, group
                task, number = replacement(group), number + len(round.tasks)

        async with asyncio.TaskGroup() as playing:
            for number, task in enumerate(round.tasks):
                playing.create_task(play_group(task, number))
        played = [groups[number] for number in sorted(groups)]
        if self._check:
            await self._check(round, played)
        _log_errors([episode for _, group in played for episode in group])
        return [group for _, group in played]

    async def play_alone(self, round: Round, task: TaskRef, sessions: SessionFactory) -> Episode:
        """Play and grade one episode that is no part of its round, and whose calls other sessions answer."""
        async with self._slots:
            episode = await self._episode(sessions, round, task, 0, 0, None)
        [graded] = await self._graded(task, [episode])
        return graded

    def check_voids(self, groups: Sequence[Group]) -> None:
        """Log the void episodes by task. Raises JobError if most of the recent episodes are void."""
        episodes = [episode for group in groups for episode in group]
        latest = [episode.detail if episode.outcome == "void" else None for episode in episodes]
        self._recent.extend(latest)
        judged = max(latest, self._recent, key=len)
        causes = Counter(cause for cause in judged if cause is not None)
        if 2 * causes.total() > len(judged):
            [(commonest, _)] = causes.most_common(1)
            raise JobError(f"{causes.total()} of the last {len(judged)} episodes were void: {commonest}")
        for (task, cause), count in Counter((e.task, e.detail) for e in episodes if e.outcome == "void").items():
            log.warning("%s: %d void: %s", task, count, cause)

    async def _graded(self, task: TaskRef, group: Group) -> Group:
        began = time.monotonic()
        graded = await self._graders.grade(task, group, self._config.retries)
        phase = Phase("grading", began, time.monotonic())
        pairs = zip(group, graded, strict=True)
        timed = [new if new is old else replace(new, phases=[*new.phases, phase]) for old, new in pairs]
        return with_lowest_rewards(timed)

    def _count(self, split: Split, ended: int, begun: int) -> None:
        """Report progress over all rounds that overlap in time."""
        done, total = self._counts.get(split, (0, 0))
        done, total = self._counts[split] = (done + ended, total + begun) if done < total else (0, begun)
        if ended:
            self._progress.count(f"{split} episodes", done, total)

    async def _episode(
        self, sessions: SessionFactory, round: Round, task: TaskRef, group: int, sample: int, playback: Playback | None
    ) -> Episode:
        started = time.monotonic()
        seed = episode_seed(round.rules.seed, round.split, round.step, task.id, group, sample)
        rules = replace(playback.rules if playback else replace(round.rules, seed=seed), part=task.part)
        usage: Counter[str] = Counter()
        timeline: list[Phase] = []
        voids = losses = 0
        while voids <= self._config.retries and losses <= _MAX_LOST_NODES:
            began = time.monotonic()
            responder = playback and PlaybackResponder(playback, sessions.responder, seed)
            with (sessions.answered_by(responder) if responder else sessions).open(rules) as session:
                result = await self._play(task, round.split, session)
            timeline += phases(began, (call.times for call in session.calls), result.grading, time.monotonic())
            usage.update(result.usage)
            if result.outcome != "void":
                break
            log.debug("An episode of %s is void: %s", task.id, result.detail)
            voids, losses = voids + (not result.lost), losses + result.lost
        episode = Episode(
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
            refused=tuple(session.refused),
            unanswered=session.unanswered,
            user_replies=result.user_replies,
            tool_errors=result.tool_errors,
            other_calls=tuple(session.other_calls),
            parent=playback.parent if playback else None,
        )
        return replace(episode, departure=responder.departure(episode)) if responder else episode


def _depends_on_group(episode: Episode) -> bool:
    return episode.grade is not None and episode.grade.verdict in ("grader_error", "skipped")


def _log_errors(episodes: Sequence[Episode]) -> None:
    """Give each round's count and one example. The episodes keep all the tracebacks."""
    of_tools = [traceback for episode in episodes for traceback in episode.tool_errors]
    of_graders = [episode.grade.log for episode in episodes if episode.grade and episode.is_grader_error]
    for name, tracebacks in (("Tool errors", of_tools), ("Grader errors", of_graders)):
        if tracebacks:
            last_line = tracebacks[0].strip().rpartition("\n")[2]
            log.warning("%s, which count against the policy: %d. The first: %.300s", name, len(tracebacks), last_line)
