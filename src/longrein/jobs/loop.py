"""The training loop."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from longrein.core.episode import Episode, Group
from longrein.core.progress import Progress
from longrein.core.world import Task
from longrein.jobs.config import Config
from longrein.jobs.stage import Policy, training_round, validation_round
from longrein.jobs.warm_start import warm_round
from longrein.learner.advantages import Example, demonstrations, examples
from longrein.learner.learner import Learner
from longrein.rollout.order import tasks_of_step
from longrein.rollout.scheduler import Round, Scheduler
from longrein.rollout.scores import score
from longrein.runs.checkpoints import Checkpoints
from longrein.runs.database import Database

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    config: Config
    train_tasks: Sequence[Task]
    val_tasks: Sequence[Task]
    scheduler: Scheduler
    teaching: Scheduler | None
    """Plays the warm start's episodes."""
    policy: Policy
    learner: Learner
    database: Database
    checkpoints: Checkpoints
    progress: Progress

    async def run(self, start: int) -> None:
        """Go on from the weights after `start` steps."""
        await self.policy.engine.update(self.learner.weights())
        await self._validate(start)
        for step in range(start + 1, self.config.learner.steps + 1):
            await self._step(step)
            if self._is_due(step, self.config.checkpoint.every):
                await asyncio.to_thread(self._save, step)
            await self._validate(step)

    async def _step(self, step: int) -> None:
        started = time.monotonic()
        groups, batch = await (self._watch(step) if step <= self.config.learner.warm_steps else self._try(step))
        played = time.monotonic()
        metrics = await asyncio.to_thread(self.learner.step, batch)
        await self.policy.engine.update(self.learner.weights())

        seconds = time.monotonic() - started
        tokens = sum(len(call.reply.ids) for group in groups for episode in group for call in episode.calls)
        metrics |= {"seconds": seconds, "rollout_seconds": played - started, "tokens_per_second": tokens / seconds}
        self._record(step, groups, metrics, "teacher_" if step <= self.config.learner.warm_steps else "")

    async def _try(self, step: int) -> tuple[list[Group], list[Example]]:
        """The model plays, and learns from its rewards."""
        tasks = tasks_of_step(self.train_tasks, self.config.seed, step, self.config.rollout.tasks_per_step)
        groups = await _play(self.scheduler, training_round(self.config, step, tasks))
        groups = [[replace(episode, trained=self._counts(episode)) for episode in group] for group in groups]
        if not (batch := examples([[episode for episode in group if episode.trained] for group in groups])):
            log.warning("Step %d has nothing to train on: %s.", step, why_nothing(groups))
        return groups, batch

    async def _watch(self, step: int) -> tuple[list[Group], list[Example]]:
        """The teacher plays, and the model learns the episodes that passed."""
        assert self.teaching
        groups = await _play(self.teaching, warm_round(self.config, step, self.train_tasks))
        groups = [[replace(e, trained=self._counts(e) and e.passed) for e in group] for group in groups]
        if not (batch := demonstrations([episode for group in groups for episode in group if episode.trained])):
            log.warning("Step %d has nothing to train on: the teacher passed no episode that counts.", step)
        return groups, batch

    async def _validate(self, step: int) -> None:
        wanted = self.val_tasks and self._is_due(step, self.config.validation.every)
        if wanted and step not in self.database.metric("val_void"):
            self._record(
                step, await _play(self.scheduler, validation_round(self.config, step, self.val_tasks)), {}, "val_"
            )

    def _counts(self, episode: Episode) -> bool:
        return episode.reward is not None and not any(rule.matches(episode) for rule in self.config.rollout.ignore)

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.config.learner.warm_steps or step >= self.config.learner.steps

    def _record(self, step: int, groups: Sequence[Group], metrics: dict[str, float], prefix: str) -> None:
        scores = score(groups)
        metrics[f"{prefix}void"] = scores.void
        metrics |= {f"{prefix}{name}": count for name, count in scores.usage.items()}
        if scores.mean_reward is not None:
            metrics[f"{prefix}reward"] = scores.mean_reward
        self.database.add(step, [episode for group in groups for episode in group], metrics)
        log.debug("step %d: %s", step, ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        self.progress.step(step, self.config.learner.steps, metrics)

    def _save(self, step: int) -> None:
        with self.checkpoints.writing(step, self.config.checkpoint.keep) as checkpoint:
            self.learner.save(checkpoint.model, checkpoint.optimizer)
            self.policy.template.tokenizer.save_pretrained(checkpoint.model)


async def _play(scheduler: Scheduler, round: Round) -> list[Group]:
    groups = await scheduler.play(round)
    scheduler.account_for_voids(groups)
    return groups


def why_nothing(groups: Sequence[Group]) -> str:
    episodes = [episode for group in groups for episode in group]
    if not any(episode.grade for episode in episodes):
        return "all its episodes were void"
    if all(episode.reward is None for episode in episodes):
        return "the environment skips grading"
    if not any(episode.trained for episode in episodes):
        return "rollout.ignore matches all its graded episodes"
    return "within each group, all rewards were equal"
