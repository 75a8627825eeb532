"""The parts of an RL algorithm that choose and weigh episodes. Each is a section of `algorithm`, as is the loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pydantic import NonNegativeInt

from longrein.core.episode import Episode, Group, Outcome, Parent
from longrein.core.settings import OneOrMany, Settings
from longrein.core.task import Verdict


class PlayedGroup(NamedTuple):
    step: int
    rewards: Sequence[float]


@dataclass(frozen=True)
class Place:
    """How far a run has come in its epochs over some tasks. It stays meaningful when the tasks change."""

    position: int = 0
    """How many were chosen in all."""
    epoch: int = 0
    taken: tuple[str, ...] = ()
    """The ids that this epoch has had."""


@dataclass(frozen=True)
class Draw:
    """What a selector chooses from, for one step and one part of a mix."""

    tasks: Sequence[str]
    """The ids of the training tasks."""
    count: int
    """How many to choose."""
    position: int
    """How many the earlier steps chose."""
    step: int
    seed: int
    """The seed is the same at each step. Replacements are drawn with other seeds."""
    history: Mapping[str, Sequence[PlayedGroup]]
    """Each task's groups, the oldest first, up to step - rollout.max_staleness - 1. An unplayed task is absent."""
    resumed_at: Place = Place()
    """Where the run stood at the checkpoint that it was resumed from."""


class Selector(Settings, ABC):
    """The `algorithm.selector` section. It must depend on its Draw alone, so that a resumed run chooses the same."""

    kind: str

    @abstractmethod
    def select(self, draw: Draw) -> Sequence[str]:
        """The ids of `draw.count` tasks. One may be chosen several times."""


@dataclass(frozen=True)
class PlayedEpisode:
    """An earlier episode that has a reward, as a branching rule sees it."""

    id: int | None
    """Its number in the run folder. The reference solution has none."""
    step: int
    group: int
    sample: int
    reward: float
    passed: bool
    calls: int
    """The number of its calls, with those that were replayed."""
    parent: Parent | None = None
    missed_fork: bool = False
    departed: bool = False
    """Whether anything was not as in its parent before the fork, if only a time in a tool's output."""


@dataclass(frozen=True)
class TaskHistory:
    """What a branching rule chooses from."""

    task: str
    step: int
    """The step that is about to be played."""
    groups: Sequence[Sequence[PlayedEpisode]]
    """The task's groups, the oldest first, up to step - rollout.max_staleness - 1."""
    reference: PlayedEpisode | None = None
    """The reference solution as the agent plays it, if the rule needs it, the task has one, and it passes."""

    def parent_of(self, group: Sequence[PlayedEpisode]) -> PlayedEpisode | None:
        """It is None if the group started from the beginning, or from a reference solution that is not at hand."""
        fork = group[0].parent
        return self._by_place.get((fork.step, fork.group, fork.sample), self.reference) if fork else None

    @cached_property
    def _by_place(self) -> Mapping[tuple[int | None, ...], PlayedEpisode]:
        return {(each.step, each.group, each.sample): each for group in self.groups for each in group}


class Prefix(NamedTuple):
    parent: PlayedEpisode
    calls: int
    """How many of its calls to replay. It is less than all of them, and 0 starts from the beginning."""


class Branch(Settings, ABC):
    """The `algorithm.branch` section. It must depend on the history alone, so that a resumed run chooses the same."""

    kind: str

    @abstractmethod
    def prefix(self, history: TaskHistory) -> Prefix | None:
        """What all episodes of the task's next group start from. None is the beginning."""

    def needs_reference(self, history: TaskHistory) -> bool:
        """Whether to play the reference solution first, which takes an episode's time."""
        return False


class Matcher(Settings):
    """Matches the episodes that have all the values that it gives."""

    outcome: Outcome | None = None
    verdict: Verdict | None = None
    passed: bool | None = None

    def matches(self, episode: Episode) -> bool:
        return (
            episode.grade is not None
            and self.outcome in (None, episode.outcome)
            and self.verdict in (None, episode.grade.verdict)
            and self.passed in (None, episode.grade.passed)
        )


class Filter(Settings):
    """The `algorithm.filter` section. Its methods see only episodes that have a reward and are not ignored."""

    kind: str
    ignore: OneOrMany[Matcher] = ()
    """Episode masking: episodes that match an entry, such as `{outcome: max_calls, passed: true}` or `{verdict:
    test_timeout}`, are stored, but are left out of the loss and of their group's baseline."""
    replacements: NonNegativeInt = 0
    """Dynamic sampling (DAPO): how many times a group with equal rewards may be replaced by another task's."""

    def keep(self, group: Group) -> Group:
        """The episodes to train on. The others are also left out of the baseline."""
        return group

    def should_replace(self, kept: Group) -> bool:
        """Whether to play another task in this group's place, if `replacements` allows one more."""
        return not kept


Advantages = Sequence[float | Sequence[float]]
"""For each episode of a group: a number, or a number for each of its calls."""


class Advantage(Settings, ABC):
    """The `algorithm.advantage` section. It sees only the episodes that are trained on, and no empty group."""

    kind: str

    @abstractmethod
    def of_group(self, group: Group) -> Advantages: ...

    def of_batch(self, groups: Sequence[Group]) -> Sequence[Advantages]:
        """Override this too if a group's advantages depend on the other groups of its step."""
        return [self.of_group(group) for group in groups]
