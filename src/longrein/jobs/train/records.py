"""Recording a training run's results in its folder, in the trackers and on the progress display."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from longrein.config.schema import Config
from longrein.core.episode import Group
from longrein.core.timeline import Phase, shares
from longrein.jobs.train.recipe import Batch
from longrein.rollout.mix import by_part
from longrein.rollout.scores import named_apart, reward_metrics, sampling_metrics, score
from longrein.runs.best import comparable_scores
from longrein.runs.database import Database
from longrein.runs.folder import RunFolder
from longrein.runs.trackers import Trace, Track
from longrein.system.background import in_own_thread
from longrein.system.running import Progress

log = logging.getLogger(__name__)

_PLOT_INTERVAL = 30


def last_sft_step(database: Database) -> int:
    """The run's own record, since its config may no longer have the warm start. It is 0 if there was none."""
    return max(database.metric("teacher_void"), default=0)


@dataclass
class Records:
    config: Config
    run: RunFolder
    database: Database
    progress: Progress
    trace: Trace | None = None
    track: Track | None = None
    _drawn: float = field(default_factory=time.monotonic, init=False)

    def add_step(self, batch: Batch, metrics: dict[str, float], times: Sequence[float]) -> None:
        """Record a training step, with where its time went."""
        started, collected, updated, synced = times
        early = batch.head_start.phases if batch.head_start else []
        trainer = [*early, Phase("learning", collected, updated), Phase("transfer", updated, synced)]
        episodes = [episode for group in batch.groups for episode in group]
        seconds = synced - started
        spent = shares([*trainer, *(phase for episode in episodes for phase in episode.phases)], started, synced)
        tokens = sum(episode.sampled_tokens for episode in episodes)
        metrics |= {f"{activity}_seconds": share for activity, share in spent.items()}
        metrics |= {"seconds": seconds, "rollout_seconds": collected - started, "tokens_per_second": tokens / seconds}
        trainer.insert(0, Phase("waiting", started, collected))
        self.add(batch.update.step, batch.groups, metrics | dict(batch.metrics), batch.prefix, trainer)

    def add(
        self, step: int, groups: Sequence[Group], metrics: dict[str, float], prefix: str, trainer: Sequence[Phase] = ()
    ) -> None:
        """Record a step or a validation. `prefix` goes before the names of its episodes' metrics."""
        parts = {"": groups, **{f"/{name}": part for name, part in by_part(self.config.mix, groups).items()}}
        given = set(metrics)
        for suffix, part in parts.items():
            scores = score(part)
            found = {"void": scores.void, **sampling_metrics(part), **reward_metrics(part)}
            found |= {"unparsed_tool_calls": scores.unparsed_tool_calls, "refused_requests": scores.refused_requests}
            found |= {"tool_errors": scores.tool_errors, "grader_errors": scores.grader_errors}
            found |= named_apart(scores.usage, "usage", {*found, *given})
            metrics |= {f"{prefix}{name}{suffix}": value for name, value in found.items() if value is not None}
        episodes = [episode for group in groups for episode in group]
        self.database.add(step, episodes, metrics)
        if self.trace:
            self.trace.add(step, trainer, episodes)
        if self.track:
            self.track(step, metrics)
        log.debug("step %d: %s", step, ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        self.progress.step(step, self.config.learner.steps, metrics)

    def has_validation(self, step: int) -> bool:
        return step in self.database.metric("val_void")

    async def prune_and_plot(self, *, at_end: bool = False) -> None:
        """Prune checkpoints and draw the rewards. It follows a validation, which may make a checkpoint the best."""
        await in_own_thread(
            self.run.checkpoints.prune, self.config.checkpoint, *comparable_scores(self.run, self.database)
        )
        if at_end or time.monotonic() - self._drawn > _PLOT_INTERVAL:
            self.run.draw_rewards(self.database)
            self._drawn = time.monotonic()
