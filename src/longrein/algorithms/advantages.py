"""The built-in advantage estimator, which turns the rewards of groups into an advantage for each model call."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import islice, repeat
from typing import Literal, NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat

from longrein.core.algorithm import Advantage, Advantages
from longrein.core.episode import Episode, Group
from longrein.core.settings import Share

Level = Literal["group", "batch", "none"]
_EPSILON = 1e-6


class _Reward(NamedTuple):
    value: float
    group: int
    size: int
    """How often it counts in a mean."""


class Grpo(Advantage):
    """GRPO (Shao et al., arXiv:2402.03300): each reward less its group's mean, over its group's standard deviation."""

    kind: str = "grpo"
    reward_bias: float = 0.0
    """A constant that is added to each reward. It has no effect if there is a baseline."""
    reward_scale: PositiveFloat = 1.0
    """A factor for each reward, applied after the bias. It has no effect if advantages are normalised."""
    baseline: Level = "group"
    """The advantage baseline: the mean reward of the `group` (GRPO), that of the `batch`, or `none`."""
    normalise: Level = "group"
    """Advantage normalisation: divide by the root mean square over the `group` (GRPO) or the `batch`, or `none` (Dr.
    GRPO). With the same `baseline`, that is the standard deviation."""
    length_penalty: NonNegativeFloat = 0.0
    """The length penalty (Kimi k1.5): how much less advantage a group's longest episode gets than its shortest, by
    sampled tokens, if both passed. It is added after the normalisation."""
    discount: Share = 1.0
    """The per-turn discount: a call's advantage is multiplied by this for each later call of its episode."""
    reward_discount: Share | None = None
    """AReaL's `turn_discount`: a call's reward is its episode's, multiplied by this for each later call. The bias, the
    scale, the baseline and the normalisation then apply to sampled tokens instead of episodes."""

    def of_group(self, group: Group) -> Advantages:
        return self.of_batch([group])[0]

    def of_batch(self, groups: Sequence[Group]) -> Sequence[Advantages]:
        rewards = [reward for n, group in enumerate(groups) for e in group for reward in self._rewards(e, n)]
        values = iter(self._whitened(rewards))

        def of_calls(episode: Episode, bonus: float) -> list[float]:
            own = islice(values, len(episode.calls)) if self.reward_discount else repeat(next(values))
            pairs = zip(own, _later_calls(episode), strict=False)
            return [(value + self.length_penalty * bonus) * self.discount**later for value, later in pairs]

        return [list(map(of_calls, group, _length_rewards(group))) for group in groups]

    def _rewards(self, episode: Episode, group: int) -> list[_Reward]:
        """The episode's own, or with `reward_discount` one for each call, which counts once for each sampled token."""
        assert episode.reward is not None
        if not self.reward_discount:
            return [_Reward(episode.reward, group, 1)]
        return [
            _Reward(episode.reward * self.reward_discount**later, group, 0 if call.replayed else len(call.reply.ids))
            for call, later in zip(episode.calls, _later_calls(episode), strict=True)
        ]

    def _whitened(self, rewards: Sequence[_Reward]) -> list[float]:
        values = [(reward.value + self.reward_bias) * self.reward_scale for reward in rewards]
        if self.baseline != "none":
            values = [value - mean for value, mean in zip(values, _means(values, rewards, self.baseline), strict=True)]
        if self.normalise != "none":
            squares = _means([value**2 for value in values], rewards, self.normalise)
            values = [value / (square**0.5 + _EPSILON) for value, square in zip(values, squares, strict=True)]
        return values


def _later_calls(episode: Episode) -> range:
    """For each call, the number of calls after it."""
    return range(len(episode.calls))[::-1]


def _means(values: Sequence[float], rewards: Sequence[_Reward], level: Level) -> list[float]:
    """For each value, the mean of its group or of the batch. It is exact, so that equal rewards give advantage 0."""
    pools = [reward.group if level == "group" else 0 for reward in rewards]
    sums, sizes = defaultdict[int, Fraction](Fraction), Counter[int]()
    for pool, reward, value in zip(pools, rewards, values, strict=True):
        sums[pool] += reward.size * Fraction(value)
        sizes[pool] += reward.size
    return [float(sums[pool] / (sizes[pool] or 1)) for pool in pools]


def _length_rewards(group: Group) -> list[float]:
    """Kimi k1.5's length reward (arXiv:2501.12599), less its mean.

    It falls from 0.5 for the shortest episode to -0.5 for the longest, and is at most 0 for one that did not pass.
    """
    lengths = [episode.sampled_tokens for episode in group]
    if not (spread := max(lengths) - min(lengths)):
        return [0.0] * len(group)
    rewards = [
        min(0.5 - (length - min(lengths)) / spread, 0.5 if episode.passed else 0)
        for episode, length in zip(group, lengths, strict=True)
    ]
    return [reward - sum(rewards) / len(rewards) for reward in rewards]
