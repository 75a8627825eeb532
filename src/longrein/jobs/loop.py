"""The training loop."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from longrein.core.background import in_own_thread
from longrein.core.episode import Group
from longrein.core.progress import Progress
from longrein.core.timeline import Phase, shares
from longrein.core.world import Task
from longrein.jobs.agreement import refuse_disagreement
from longrein.jobs.batches import Batch, Batches
from longrein.jobs.config import Config
from longrein.jobs.mix import by_part
from longrein.jobs.stage import Policy, validation_round
from longrein.learner.learner import Learner
from longrein.learner.ranks import Ranks
from longrein.rollout.lookahead import Lookahead
from longrein.rollout.scores import score
from longrein.runs.checkpoints import Checkpoints
from longrein.runs.database import Database
from longrein.runs.trace import Trace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    config: Config
    batches: Batches
    val_tasks: Sequence[Task]
    policy: Policy
    learner: Learner | Ranks
    database: Database
    checkpoints: Checkpoints
    progress: Progress
    trace: Trace | None = None

    async def run(self, start: int) -> None:
        """Go on from the weights after `start` steps."""
        last = self.config.learner.steps
        await self.policy.engine.update(self.learner.weights())
        await refuse_disagreement(self.config, self.policy, self.learner)
        await self._validate(start)
        await self._prune()
        async with Lookahead(self.batches.tried, self.config.rollout.max_staleness, last).running() as ahead:
            for step in range(start + 1, last + 1):
                await self._step(step, ahead)
                if self._is_due(step, self.config.checkpoint.every):
                    await in_own_thread(self._save, step)
                await self._validate(step)
                await self._prune()

    async def _step(self, step: int, ahead: Lookahead[Batch]) -> None:
        started, taught = time.monotonic(), step <= self.config.learner.warm_steps
        groups, batch = await (self.batches.shown(step) if taught else ahead.take(step))
        played = time.monotonic()
        metrics = await in_own_thread(self.learner.step, batch)
        learned = time.monotonic()
        await self.policy.engine.update(self.learner.weights())
        ended = time.monotonic()

        seconds, own = ended - started, [Phase("learning", played, learned), Phase("transfer", learned, ended)]
        spent = shares([*own, *(phase for group in groups for e in group for phase in e.phases)], started, ended)
        metrics |= {f"{activity}_seconds": share for activity, share in spent.items()}
        tokens = sum(len(call.reply.ids) for group in groups for episode in group for call in episode.calls)
        metrics |= {"seconds": seconds, "rollout_seconds": played - started, "tokens_per_second": tokens / seconds}
        if self.config.rollout.replacements and not taught:
            metrics["replaced"] = len(groups) - self.config.rollout.tasks_per_step
        self._record(step, groups, metrics, "teacher_" if taught else "", [Phase("waiting", started, played), *own])

    async def _validate(self, step: int) -> None:
        """The weights stay as they are meanwhile. Later steps' episodes go on."""
        wanted = self.val_tasks and self._is_due(step, self.config.validation.every)
        if wanted and step not in self.database.metric("val_void"):
            groups = await self.batches.scheduler.play(validation_round(self.config, step, self.val_tasks))
            self.batches.scheduler.account_for_voids(groups)
            self._record(step, groups, {}, "val_")

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.config.learner.warm_steps or step >= self.config.learner.steps

    def _record(
        self, step: int, groups: Sequence[Group], metrics: dict[str, float], prefix: str, own: Sequence[Phase] = ()
    ) -> None:
        parts = {"": groups, **{f"/{name}": own for name, own in by_part(self.config, groups).items()}}
        for suffix, part in parts.items():
            scores = score(part)
            found = {"void": scores.void, **scores.usage, "reward": scores.mean_reward}
            metrics |= {f"{prefix}{name}{suffix}": value for name, value in found.items() if value is not None}
        episodes = [episode for group in groups for episode in group]
        self.database.add(step, episodes, metrics)
        if self.trace:
            self.trace.add(step, own, episodes)
        log.debug("step %d: %s", step, ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        self.progress.step(step, self.config.learner.steps, metrics)

    def _save(self, step: int) -> None:
        with self.checkpoints.writing(step) as checkpoint:
            self.learner.save(checkpoint.model, checkpoint.optimizer, checkpoint.adapter)
            self.policy.template.tokenizer.save_pretrained(checkpoint.model)

    async def _prune(self) -> None:
        await in_own_thread(self.checkpoints.prune, self.config.checkpoint, self.database.metric("val_reward"))
