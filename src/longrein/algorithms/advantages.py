"""Advantage estimation (GRPO): it turns groups of graded episodes into the model calls to train on."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from longrein.algorithms.config import AlgorithmConfig, Level
from longrein.core.episode import Call, Episode, Group
from longrein.core.tokens import Logprobs

_EPSILON = 1e-6
_GRPO = AlgorithmConfig()


@dataclass(frozen=True)
class Example:
    call: Call
    advantage: float
    weight: float
    """Each of its tokens' share of the loss. It is fixed over the whole batch, so no split can change it."""
    old_logprobs: Logprobs | None = None
    """Under the weights that the step began with. None while those are the current ones."""
    ref_logprobs: Logprobs | None = None
    """Under the reference model, which is the one that the run began with."""


class Reward(NamedTuple):
    value: float
    group: int
    size: int = 1
    """How often it counts in a mean: once for an episode's reward, and once for each token for a call's."""


def advantages(rewards: Sequence[Reward], config: AlgorithmConfig) -> list[float]:
    """GRPO's advantages: each reward less its group's mean, over its group's standard deviation, or as configured."""
    values = [(reward.value + config.reward_bias) * config.reward_scale for reward in rewards]
    if config.baseline != "none":
        values = [value - mean for value, mean in zip(values, _means(values, rewards, config.baseline), strict=True)]
    if config.normalise != "none":
        squares = _means([value**2 for value in values], rewards, config.normalise)
        values = [value / (square**0.5 + _EPSILON) for value, square in zip(values, squares, strict=True)]
    return values


def examples(groups: Sequence[Group], config: AlgorithmConfig = _GRPO) -> list[Example]:
    """Build an RL batch. A call with advantage 0 counts in the weights, but is left out unless there is a KL loss."""
    graded = [(e, Reward(e.grade.reward, number)) for number, group in enumerate(groups) for e in group if e.grade]
    tokens, batch = sum(_tokens(episode) for episode, _ in graded), []
    of_calls = iter(_advantages_of_calls(graded, config))
    for episode, _ in graded:
        share = tokens if config.average == "token" else len(graded) * _tokens(episode)
        for number, call in enumerate(episode.calls, 1):
            if (advantage := next(of_calls)) or config.kl:
                batch.append(Example(call, advantage * config.discount ** (len(episode.calls) - number), 1 / share))
    return batch


def sft_examples(episodes: Sequence[Episode]) -> list[Example]:
    """Build an SFT batch. Maximum likelihood is the policy gradient with every advantage set to 1."""
    calls = [call for episode in episodes for call in episode.calls if len(call.reply.ids)]
    tokens = sum(len(call.reply.ids) for call in calls)
    return [Example(call, 1.0, 1 / tokens) for call in calls]


def _advantages_of_calls(graded: Sequence[tuple[Episode, Reward]], config: AlgorithmConfig) -> list[float]:
    """A call has its episode's advantage, unless `reward_discount` gives it a reward of its own."""
    if not config.reward_discount:
        values = advantages([reward for _, reward in graded], config)
        return [value for (episode, _), value in zip(graded, values, strict=True) for _ in episode.calls]
    rewards = [
        Reward(reward.value * config.reward_discount ** (len(episode.calls) - n), reward.group, len(call.reply.ids))
        for episode, reward in graded
        for n, call in enumerate(episode.calls, 1)
    ]
    return advantages(rewards, config)


def _means(values: Sequence[float], rewards: Sequence[Reward], level: Level) -> list[float]:
    """For each value, the mean of its group or of the batch. It is exact, so that equal rewards give advantage 0."""
    pools = [reward.group if level == "group" else 0 for reward in rewards]
    sums, sizes = defaultdict[int, Fraction](Fraction), Counter[int]()
    for pool, reward, value in zip(pools, rewards, values, strict=True):
        sums[pool] += reward.size * Fraction(value)
        sizes[pool] += reward.size
    return [float(sums[pool] / (sizes[pool] or 1)) for pool in pools]


def _tokens(episode: Episode) -> int:
    return sum(len(call.reply.ids) for call in episode.calls)
