"""The training loop. Each step collects a batch, updates the policy on it, and syncs the weights to the engine."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from longrein.config.schema import Config
from longrein.engines.policy import Policy
from longrein.jobs.rounds import validation_round
from longrein.jobs.train.bookmarks import Bookmarks
from longrein.jobs.train.recipe import Batch, begin_update
from longrein.jobs.train.records import Records
from longrein.learner import LearnerProtocol
from longrein.rollout.mix import START, Bookmark, TaskRef
from longrein.rollout.scheduler import Scheduler
from longrein.system.background import in_own_thread, to_the_end

log = logging.getLogger(__name__)


class Stage(Protocol):
    """A run's SFT steps, or its RL steps."""

    async def batch(self, step: int) -> Batch:
        """The engine has the weights that this step begins with."""

    def bookmark(self, step: int) -> Bookmark:
        """Where it stands in its data after this step."""


@dataclass
class Loop:
    config: Config
    sft: Stage | None
    """There is no SFT stage if no step of the warm start remains."""
    rl: Stage
    scheduler: Scheduler
    val_tasks: Sequence[TaskRef]
    policy: Policy
    learner: LearnerProtocol
    records: Records
    _unsaved: int | None = field(default=None, init=False)
    """The step whose weights the learner holds, if that has finished and has no checkpoint."""

    async def run(self, start: int) -> None:
        """Train from the weights after `start` steps, which the engine has already, up to `learner.steps`.

        If it is cancelled, it first saves the last finished step.
        """
        try:
            await self._validate(start)
            for step in range(start + 1, self.config.learner.steps + 1):
                await self._step(step)
                if checkpoint_is_due := self._is_due(step, self.config.checkpoint.every):
                    await to_the_end(in_own_thread(self._save, step))
                await self._validate(step)
                if checkpoint_is_due:
                    await self.records.prune_and_plot()
        except asyncio.CancelledError:
            if self._unsaved:
                log.info("Saving step %d. A second Ctrl-C or SIGTERM ends the job without it.", self._unsaved)
                await in_own_thread(self._save, self._unsaved)
                await self.records.prune_and_plot()
            raise

    async def _step(self, step: int) -> None:
        started = time.monotonic()
        batch = await (self.sft if self.sft and step <= self.config.learner.warm_steps else self.rl).batch(step)
        collected = time.monotonic()
        await self.policy.sleep()
        finish = await in_own_thread(begin_update, batch.head_start or self.learner, batch.examples, batch.update)
        await to_the_end(self._finish_step(batch, finish, started, collected))

    async def _finish_step(self, batch: Batch, finish: Callable[[], dict[str, float]], *times: float) -> None:
        """From its first change to a weight until it is recorded, a step can be neither saved nor given up."""
        step, self._unsaved = batch.update.step, None
        metrics = await in_own_thread(finish)
        if step == self.config.learner.warm_steps:  # The moments of another loss would size RL's first steps.
            await in_own_thread(self.learner.reset_optimizer)
        updated = time.monotonic()
        await self.policy.engine.update(self.learner.weights(step))
        self.records.add_step(batch, metrics, (*times, updated, time.monotonic()))
        self._unsaved = step

    async def _validate(self, step: int) -> None:
        """Evaluate on the held-out tasks, if that is due. The weights stay fixed, and later steps' rollouts go on."""
        is_due = self.val_tasks and self._is_due(step, self.config.validation.every)
        if is_due and not self.records.has_validation(step):
            groups = await self.scheduler.play(validation_round(self.config, step, self.val_tasks))
            self.scheduler.check_voids(groups)
            self.records.add(step, groups, {}, "val_")

    def _is_due(self, step: int, every: int) -> bool:
        """The end of the warm start and the end of the run always count."""
        return step % every == 0 or step == self.config.learner.warm_steps or step >= self.config.learner.steps

    def _save(self, step: int) -> None:
        self._unsaved = None
        sft = self.sft.bookmark(step) if self.sft and step <= self.config.learner.warm_steps else START
        with self.records.run.checkpoints.writing(step) as checkpoint:
            Bookmarks(self.rl.bookmark(step), sft).write(checkpoint)
            self.learner.save(checkpoint.model, checkpoint.optimizer, checkpoint.adapter)
            for folder in (checkpoint.model, checkpoint.adapter) if self.config.learner.lora else (checkpoint.model,):
                self.policy.template.save(folder)
