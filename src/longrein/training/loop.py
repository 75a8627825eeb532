"""The training loop."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from longrein.config.schema import Config
from longrein.core.timeline import Phase, shares
from longrein.inference.policy import Policy
from longrein.learner.protocol import LearnerProtocol
from longrein.rollout.asynchronous import AsyncRollout
from longrein.rollout.task_ref import TaskRef
from longrein.system.background import in_own_thread
from longrein.tasks.rounds import validation_round
from longrein.training.batches import Batch, Batches
from longrein.training.logprob_check import check_logprobs
from longrein.training.records import Records


@dataclass(frozen=True)
class Loop:
    config: Config
    batches: Batches
    val_tasks: Sequence[TaskRef]
    policy: Policy
    learner: LearnerProtocol
    records: Records

    async def run(self, start: int) -> None:
        """Go on from the weights after `start` steps."""
        last = self.config.learner.steps
        await self.policy.engine.update(self.learner.weights())
        await check_logprobs(self.config, self.policy, self.learner)
        await self._validate(start)
        async with AsyncRollout(self.batches.rl_batch, self.config.rollout.max_staleness, last).running() as ahead:
            for step in range(start + 1, last + 1):
                await self._step(step, ahead)
                if self._is_due(step, self.config.checkpoint.every):
                    await in_own_thread(self._save, step)
                await self._validate(step)
                if self._is_due(step, self.config.checkpoint.every):
                    await self.records.prune_and_plot()

    async def _step(self, step: int, ahead: AsyncRollout[Batch]) -> None:
        started, is_sft = time.monotonic(), step <= self.config.learner.warm_steps
        groups, batch = await (self.batches.sft_batch(step) if is_sft else ahead.take(step))
        played = time.monotonic()
        await self.policy.sleep()
        metrics = await in_own_thread(self.learner.step, batch)
        learned = time.monotonic()
        await self.policy.engine.update(self.learner.weights())
        ended = time.monotonic()

        seconds, own = ended - started, [Phase("learning", played, learned), Phase("transfer", learned, ended)]
        spent = shares([*own, *(phase for group in groups for e in group for phase in e.phases)], started, ended)
        metrics |= {f"{activity}_seconds": share for activity, share in spent.items()}
        tokens = sum(len(call.reply.ids) for group in groups for episode in group for call in episode.calls)
        metrics |= {"seconds": seconds, "rollout_seconds": played - started, "tokens_per_second": tokens / seconds}
        if self.config.rollout.replacements and not is_sft:
            metrics["replaced"] = len(groups) - self.config.rollout.tasks_per_step
        self.records.add(step, groups, metrics, "teacher_" if is_sft else "", [Phase("waiting", started, played), *own])

    async def _validate(self, step: int) -> None:
        """The weights stay as they are meanwhile. Later steps' episodes go on."""
        wanted = self.val_tasks and self._is_due(step, self.config.validation.every)
        if wanted and not self.records.has_validation(step):
            groups = await self.batches.scheduler.play(validation_round(self.config, step, self.val_tasks))
            self.batches.scheduler.account_for_voids(groups)
            self.records.add(step, groups, {}, "val_")

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.config.learner.warm_steps or step >= self.config.learner.steps

    def _save(self, step: int) -> None:
        with self.records.run.checkpoints.writing(step) as checkpoint:
            self.learner.save(checkpoint.model, checkpoint.optimizer, checkpoint.adapter)
            self.policy.template.tokenizer.save_pretrained(checkpoint.model)
