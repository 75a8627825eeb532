"""Starting a step's groups from the prefixes that `algorithm.branch` chooses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from cachetools import LRUCache

from longrein.core.algorithm import Branch, PlayedEpisode, Prefix, TaskHistory
from longrein.core.episode import Episode
from longrein.core.errors import JobError
from longrein.core.session import SessionFactory
from longrein.jobs.train.records import last_sft_step
from longrein.rollout.mix import TaskRef
from longrein.rollout.play import NO_REFERENCE
from longrein.rollout.playback import Playback
from longrein.rollout.scheduler import Round, Scheduler
from longrein.runs.database import Database

_HELD_REFERENCES = 256


@dataclass
class Branching:
    rule: Branch
    database: Database
    scheduler: Scheduler
    references: SessionFactory
    """Its sessions answer with each task's reference solution, in the policy's tokens."""
    _groups: dict[str, list[Sequence[PlayedEpisode]]] = field(default_factory=partial(defaultdict, list), init=False)
    _history_end: int = field(default=0, init=False)
    _played: LRUCache[str, Episode] = field(default_factory=partial(LRUCache, _HELD_REFERENCES), init=False)
    """The reference solutions that have been played, by task."""

    def applied_to(self, round: Round, last_known: int) -> Round:
        """The history comes from the run folder, so a resumed run has it. The warm start's steps are left out."""
        first = (self._history_end or last_sft_step(self.database)) + 1
        for task, group in self.database.played_groups(first, last_known):
            self._groups[task].append(group)
        self._history_end = max(first - 1, last_known)
        return replace(round, playbacks=partial(self._playbacks, round, last_known))

    async def _playbacks(self, round: Round, last_known: int, task: TaskRef) -> list[Playback]:
        known = [group for group in self._groups[str(task.id)] if group[0].step <= last_known]
        history = TaskHistory(str(task.id), round.step, known)
        reference = await self._reference(round, task) if self.rule.needs_reference(history) else None
        if reference and reference.passed and reference.reward is not None:
            played = PlayedEpisode(None, 0, 0, 0, reference.reward, True, len(reference.calls))
            history = replace(history, reference=played)
        if not (prefix := self._checked(self.rule.prefix(history), history)):
            return []
        record = reference if prefix.parent.id is None else self.database.episode(prefix.parent.id)
        assert record
        return [Playback.of(record, prefix.calls, round.rules, is_stored=record is not reference)] * round.group_size

    async def _reference(self, round: Round, task: TaskRef) -> Episode:
        """A World that has shown its solution is no place for the policy, so the reference has an episode of its own.

        It belongs to step 0, so that it is the same whenever it is played.
        """
        if (episode := self._played.get(task.id)) is None:
            episode = await self.scheduler.play_alone(replace(round, step=0), task, self.references)
            if episode.outcome != "void" or episode.detail == NO_REFERENCE:  # An outage may pass.
                self._played[task.id] = episode
        return episode

    def _checked(self, prefix: Prefix | None, history: TaskHistory) -> Prefix | None:
        """The rule may be a user's."""
        match prefix:
            case None | (_, 0):
                return None
            case (PlayedEpisode() as parent, int(calls)) if 0 < calls < parent.calls and (
                parent == history.reference or any(parent in group for group in history.groups)
            ):
                return Prefix(parent, calls)
        raise JobError(
            f"algorithm.branch: {self.rule.kind} must give None, or a Prefix with an episode of the history and fewer "
            f"calls than that has. For {history.task} it gave {prefix!r:.400}"
        )
