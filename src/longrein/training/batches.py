"""Building each step's batch: an RL batch from the policy's rollouts, or an SFT batch from a teacher's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from longrein.algorithms.advantages import Example, examples, sft_examples
from longrein.config.schema import Config
from longrein.core.episode import Episode, Group
from longrein.core.errors import InputError
from longrein.core.filters import matches
from longrein.core.session import derive_seed
from longrein.rollout.scheduler import Scheduler
from longrein.rollout.task_ref import TaskRef
from longrein.tasks.rounds import tasks_of_step, training_round

log = logging.getLogger(__name__)

Batch = tuple[list[Group], list[Example]]
"""All groups of episodes that were played, and the examples that the learner trains on."""


@dataclass(frozen=True)
class Batches:
    config: Config
    tasks: Sequence[TaskRef]
    scheduler: Scheduler
    teacher_scheduler: Scheduler | None
    """It plays the teacher's demonstrations. It is None if no step of the warm start remains."""

    async def rl_batch(self, step: int) -> Batch:
        """Build an RL batch: sample a group of episodes for each task, and compute their advantages."""
        rollout = self.config.rollout
        round = training_round(self.config, step, self.tasks, rollout.group_size)
        groups = await self.scheduler.play(round, partial(self._replacement, step))
        self.scheduler.check_voids(groups)
        numbers = {group[0].group for group in groups}
        kept = {number for number in numbers if number + rollout.tasks_per_step not in numbers}
        groups = [[replace(e, trained=e.group in kept and self._is_trainable(e)) for e in group] for group in groups]
        if not (batch := examples([[e for e in group if e.trained] for group in groups], self.config.learner)):
            log.warning("Step %d has nothing to train on: %s.", step, why_no_signal(groups, rollout.max_staleness))
        return groups, batch

    async def sft_batch(self, step: int) -> Batch:
        """Build an SFT batch from the teacher's successful demonstrations."""
        warm_start = self.config.learner.warm_start
        assert warm_start and self.teacher_scheduler
        round = training_round(self.config, step, warm_start_tasks(self.config, self.tasks), warm_start.group_size)
        groups = await self.teacher_scheduler.play(round)
        self.teacher_scheduler.check_voids(groups)
        groups = [[replace(e, trained=self._is_trainable(e) and e.passed) for e in group] for group in groups]
        if not (batch := sft_examples([episode for group in groups for episode in group if episode.trained])):
            log.warning("Step %d has nothing to train on: the teacher passed no episode that counts.", step)
        return groups, batch

    def _replacement(self, step: int, group: Group) -> TaskRef | None:
        """Dynamic sampling (DAPO). Spare tasks are shuffled separately, so the epoch's order does not change."""
        count = self.config.rollout.tasks_per_step
        attempt, index = divmod(group[0].group, count)
        if attempt >= self.config.rollout.replacements or len({e.reward for e in group if self._is_trainable(e)}) > 1:
            return None
        return tasks_of_step(self.tasks, derive_seed(self.config.seed, "spare", attempt), step, count)[index]

    def _is_trainable(self, episode: Episode) -> bool:
        rollout = self.config.rollout
        wanted = not any(rule.matches(episode) for rule in rollout.ignore)
        return wanted and episode.reward is not None and staleness(episode) <= rollout.max_staleness


def warm_start_tasks(config: Config, tasks: Sequence[TaskRef]) -> list[TaskRef]:
    """Select the tasks that the teacher demonstrates. Raises InputError if there is none."""
    only = config.learner.warm_start.only if config.learner.warm_start else ()
    wanted = set[str]().union(*matches(only, [str(task.id) for task in tasks]).values())
    if not (selected := [task for task in tasks if task.weight and (not only or str(task.id) in wanted)]):
        raise InputError("learner.warm_start.only: it matches no task of env.train that can run")
    return selected


def staleness(episode: Episode) -> int:
    """Count the steps by which the weights of its oldest token lag behind those that its step begins with."""
    return max(
        (episode.step - 1 - int(call.reply.versions.min(initial=episode.step)) for call in episode.calls), default=0
    )


def why_no_signal(groups: Sequence[Group], max_staleness: int = 0) -> str:
    episodes = [episode for group in groups for episode in group]
    if not any(episode.grade for episode in episodes):
        return "all its episodes were void"
    if all(episode.reward is None for episode in episodes):
        return "the environment skips grading"
    if all(staleness(episode) > max_staleness for episode in episodes if episode.grade):
        return "the engine sampled from weights that are older than rollout.max_staleness allows"
    if not any(episode.trained for episode in episodes):
        return "rollout.ignore matches all its graded episodes"
    return "within each group, all rewards were equal"
