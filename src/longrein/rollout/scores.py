"""What a round of episodes comes to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from longrein.core.episode import Group


@dataclass(frozen=True)
class Scores:
    """Void episodes count only where a name says so. A mean over nothing is None."""

    episodes: int
    void: int
    mean_reward: float | None
    mean_reward_voids_as_zero: float
    pass_at_k: float | None
    """The share of tasks that some episode passed."""
    pass_all_k: float | None
    """The share of tasks that every episode passed."""
    outcomes: dict[str, int]


def score(groups: Sequence[Group]) -> Scores:
    episodes = [episode for group in groups for episode in group]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    passes = list(filter(None, ([e.passed for e in group if e.reward is not None] for group in groups)))
    return Scores(
        episodes=len(episodes),
        void=sum(episode.grade is None for episode in episodes),
        mean_reward=fmean(rewards) if rewards else None,
        mean_reward_voids_as_zero=sum(rewards) / len(episodes),
        pass_at_k=fmean(map(any, passes)) if passes else None,
        pass_all_k=fmean(map(all, passes)) if passes else None,
        outcomes=dict(Counter(episode.outcome for episode in episodes)),
    )
