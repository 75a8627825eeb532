"""From groups of graded episodes to the calls to train on, each with its episode's advantage."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, pstdev

from longrein.core.episode import Call, Episode, Group

_EPSILON = 1e-6


@dataclass(frozen=True)
class Example:
    call: Call
    advantage: float
    weight: float
    """Each of its tokens' share of the loss. It is fixed over the whole batch, so no split can change it."""


def centred(rewards: Sequence[float]) -> list[float]:
    """Rewards less their group's baseline. `mean` is exact, so equal rewards give exact zeros."""
    baseline = mean(rewards)
    return [reward - baseline for reward in rewards]


def examples(groups: Sequence[Group]) -> list[Example]:
    """GRPO: an episode's advantage is its reward, standardised within its group. Every token weighs the same.

    Calls whose advantage is 0 count in the weights, but are left out, since their gradient is 0.
    """
    graded = [[(episode, episode.grade.reward) for episode in group if episode.grade] for group in groups]
    tokens = sum(len(call.reply.ids) for group in graded for episode, _ in group for call in episode.calls)
    batch = []
    for group in filter(None, graded):
        rewards = [reward for _, reward in group]
        scale = pstdev(rewards) + _EPSILON
        for (episode, _), advantage in zip(group, centred(rewards), strict=True):
            if advantage:
                batch += [Example(call, advantage / scale, 1 / tokens) for call in episode.calls]
    return batch


def demonstrations(episodes: Sequence[Episode]) -> list[Example]:
    """Plain likelihood, which is the policy gradient with every advantage 1."""
    calls = [call for episode in episodes for call in episode.calls if len(call.reply.ids)]
    tokens = sum(len(call.reply.ids) for call in calls)
    return [Example(call, 1.0, 1 / tokens) for call in calls]
