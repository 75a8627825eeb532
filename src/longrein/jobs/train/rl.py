"""The RL stage: choosing each step's tasks, playing their groups, and turning the rewards into a batch."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Self

from longrein.algorithms.config import Algorithm
from longrein.algorithms.examples import Example, examples, marked
from longrein.config.schema import Config
from longrein.core.algorithm import PlayedGroup
from longrein.core.episode import Episode, Group
from longrein.core.session import derive_seed
from longrein.jobs.rounds import training_round
from longrein.jobs.train.branching import Branching
from longrein.jobs.train.overlap import HeadStart
from longrein.jobs.train.recipe import Batch, Update
from longrein.jobs.train.records import last_sft_step
from longrein.learner import LearnerProtocol
from longrein.rollout.mix import START, Bookmark, TaskRef, bookmark_after, tasks_of_step
from longrein.rollout.scheduler import Scheduler
from longrein.runs.database import Database

if TYPE_CHECKING:
    from longrein.jobs.train.teacher import TeacherServers

log = logging.getLogger(__name__)


@dataclass
class RlStage:
    """With `rollout.max_staleness`, the episodes of later steps are played while the learner works on an earlier one.

    Each step has its own tasks, as in synchronous training, and they start once the weights are new enough. So no token
    can be too old, no episode is dropped for being slow, and a resumed run has no queue to restore.
    """

    config: Config
    algorithm: Algorithm
    tasks: Sequence[TaskRef]
    scheduler: Scheduler
    database: Database
    learner: LearnerProtocol
    teacher_servers: "TeacherServers | None" = None
    since: Bookmark = START
    branching: Branching | None = None
    _playing: dict[int, asyncio.Task[Batch]] = field(default_factory=dict, init=False)
    _finished: dict[int, list[Group]] = field(default_factory=dict, init=False)
    """For each step under way, the groups that have ended and will not be replaced."""
    _history: dict[str, list[PlayedGroup]] = field(default_factory=dict, init=False)
    _history_end: int = field(default=0, init=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._playing.values():
            task.cancel()
        await asyncio.gather(*self._playing.values(), return_exceptions=True)

    async def batch(self, step: int) -> Batch:
        if not self._overlaps:
            return await self._take(step)
        head_start = HeadStart(self.learner)
        batch = await head_start.during(self._take(step), partial(self._so_far, step), self.algorithm.loss)
        return replace(batch, head_start=head_start)

    def bookmark(self, step: int) -> Bookmark:
        return bookmark_after(self.tasks, self.config.seed, step, self.config.rollout.tasks_per_step, self.since)

    @property
    def _overlaps(self) -> bool:
        """Whether learning may begin during the rollout. A GPU's memory is the engine's until that ends."""
        is_one_pass = self.algorithm.is_additive and self.config.learner.minibatches == 1
        return is_one_pass and self.learner.device_type == "cpu" and not self.config.rollout.is_reproducible

    async def _take(self, step: int) -> Batch:
        """Start the steps that are now allowed, and await this one."""
        last = min(step + self.config.rollout.max_staleness, self.config.learner.steps)
        for later in range(step, last + 1):
            if later not in self._playing:
                self._playing[later] = asyncio.create_task(self._play(later))
        batch = await self._playing[step]
        del self._playing[step]
        return batch

    async def _play(self, step: int) -> Batch:
        """Sample a group of episodes for each task, and compute their advantages."""
        rollout, learner = self.config.rollout, self.config.learner
        tasks, *spares = self._draws(step)
        finished = self._finished[step] = []

        def replacement(group: Group) -> TaskRef | None:
            kept = self._kept(group)
            attempt, index = divmod(group[0].group, rollout.tasks_per_step)
            if attempt < len(spares) and self.algorithm.filter.should_replace(kept):
                return spares[attempt][index]
            finished.append(marked(group, kept))
            return None

        round = training_round(self.config, step, tasks, rollout.group_size)
        if self.branching:
            round = self.branching.applied_to(round, self._last_known(step))
        played = await self.scheduler.play(round, replacement)
        self.scheduler.check_voids(played)
        final = {group[0].group: group for group in self._finished.pop(step)}
        groups = [final.get(group[0].group) or marked(group, ()) for group in played]
        if not (batch := self._examples(groups)):
            if all(episode.grade and episode.grade.passed for group in groups for episode in group):
                log.info("Step %d has nothing to train on: all its episodes passed.", step)
            else:
                log.warning("Step %d has nothing to train on: %s.", step, why_no_signal(groups, rollout.max_staleness))
        if self.teacher_servers:
            batch = await self.teacher_servers.scored(batch)
        update = Update(step, self.algorithm.loss, learner.lr_of(step), learner.minibatches, learner.max_gap)
        metrics = {"replaced": len(groups) - rollout.tasks_per_step} if spares else {}
        return Batch(self._with_signals(groups, batch), batch, update, metrics)

    def _so_far(self, step: int) -> list[Example]:
        return self._examples(self._finished.get(step, ()))

    def _examples(self, groups: Sequence[Group]) -> list[Example]:
        trained = [[episode for episode in group if episode.trained] for group in groups]
        return examples(trained, self.algorithm.advantage, self.algorithm.loss)

    def _with_signals(self, groups: Sequence[Group], batch: Sequence[Example]) -> list[Group]:
        """Give each episode its advantage, or the reason why it is not in the batch."""
        values, numbers = defaultdict[int, list[float]](list), count()
        for example in batch:
            values[example.episode].append(example.advantage)

        def explained(episode: Episode, group: Group) -> Episode:
            if episode.trained and (own := values[next(numbers)]):
                return replace(episode, advantage=sum(own) / len(episode.own_calls))
            return replace(episode, advantage=0.0 if episode.trained else None, no_signal=self._why_out(episode, group))

        return [[explained(episode, group) for episode in group] for group in groups]

    def _why_out(self, episode: Episode, group: Group) -> str:
        if episode.reward is None:
            return "it has no reward"
        if not episode.calls:
            return "its agent hung up before a reply was whole"
        if not episode.own_calls:
            return "it ended before its fork"
        if staleness(episode) > self.config.rollout.max_staleness:
            return "its weights are older than rollout.max_staleness allows"
        if not self._is_trainable(episode):
            return "algorithm.filter.ignore leaves it out"
        if len({member.reward for member in group if self._is_trainable(member)}) == 1:
            return "all rewards of its group are equal"
        return "its reward equals its baseline" if episode.trained else "algorithm.filter leaves it out"

    def _draws(self, step: int) -> list[list[TaskRef]]:
        """The step's tasks, and spare ones for each replacement. Those have seeds of their own, so no epoch changes."""
        seed, rollout, selector = self.config.seed, self.config.rollout, self.algorithm.selector
        self._read_history(self._last_known(step))
        draw = partial(
            tasks_of_step, self.tasks, step=step, count=rollout.tasks_per_step, selector=selector, history=self._history
        )
        spare_seeds = (derive_seed(seed, "spare", attempt) for attempt in range(self.algorithm.filter.replacements))
        return [draw(seed, since=self.since), *map(draw, spare_seeds)]

    def _last_known(self, step: int) -> int:
        """Later steps may have ended when this one begins, but a resumed run would not know them."""
        return step - self.config.rollout.max_staleness - 1

    def _read_history(self, last: int) -> None:
        """The history comes from the run folder, so a resumed run has it. The warm start's steps are left out."""
        first = (self._history_end or last_sft_step(self.database)) + 1
        for task, step, rewards in self.database.groups(first, last):
            self._history.setdefault(task, []).append(PlayedGroup(step, rewards))
        self._history_end = max(first - 1, last)

    def _kept(self, group: Group) -> Group:
        trainable = list(filter(self._is_trainable, group))
        return trainable and list(self.algorithm.filter.keep(trainable))

    def _is_trainable(self, episode: Episode) -> bool:
        is_fresh = staleness(episode) <= self.config.rollout.max_staleness
        is_own = not episode.parent or bool(episode.own_calls)
        return episode.reward is not None and is_fresh and is_own and not self.algorithm.ignores(episode)


def staleness(episode: Episode) -> int:
    """Count the steps by which the weights of its oldest token lag behind those that its step begins with."""
    return max(
        (episode.step - 1 - int(call.reply.versions.min(initial=episode.step)) for call in episode.own_calls), default=0
    )


def why_no_signal(groups: Sequence[Group], max_staleness: int = 0) -> str:
    episodes = [episode for group in groups for episode in group]
    if not any(episode.grade for episode in episodes):
        return "all its episodes were void"
    if all(episode.reward is None for episode in episodes):
        return "the environment skips grading"
    if not any(episode.calls for episode in episodes):
        return "the agent hung up before any reply was whole, so give its client a longer time-out"
    if all(staleness(episode) > max_staleness for episode in episodes if episode.grade):
        return "the engine sampled from weights that are older than rollout.max_staleness allows"
    if not any(episode.trained for episode in episodes):
        return "algorithm.filter leaves out all its graded episodes"
    return "within each group, all rewards were equal"
