"""From groups of graded episodes to the calls to train on, each with its episode's advantage."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from statistics import fmean, mean

from longrein.algorithms.config import AlgorithmConfig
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


def centred(rewards: Sequence[float], peers: Sequence[float] = ()) -> list[float]:
    """Rewards less the mean of their peers, by default each other. `mean` is exact, so equal rewards give zeros."""
    baseline = mean(peers or rewards)
    return [reward - baseline for reward in rewards]


def advantages(rewards: Sequence[Sequence[float]], config: AlgorithmConfig) -> list[list[float]]:
    """For each reward of each group."""
    groups = [[(reward + config.reward_bias) * config.reward_scale for reward in group] for group in rewards]
    if config.baseline != "none":
        peers = [reward for group in groups for reward in group] if config.baseline == "batch" else ()
        groups = [centred(group, peers) for group in groups]
    if config.normalise == "none":
        return groups
    batch = [value for group in groups for value in group]
    spreads = [_root_mean_square(batch if config.normalise == "batch" else group) for group in groups]
    return [[value / (spread + _EPSILON) for value in group] for group, spread in zip(groups, spreads, strict=True)]


def examples(groups: Sequence[Group], config: AlgorithmConfig = _GRPO) -> list[Example]:
    """Calls whose advantage is 0 count in the weights. With no KL term they are left out, since their gradient is 0."""
    graded = list(filter(None, ([(e, e.grade.reward) for e in group if e.grade] for group in groups)))
    episodes = [episode for group in graded for episode, _ in group]
    if config.reward_discount:
        found = _discounted_advantages(graded, config.reward_discount, config)
    else:
        values = advantages([[reward for _, reward in group] for group in graded], config)
        found = [[value] * len(e.calls) for e, value in zip(episodes, chain(*values), strict=True)]
    tokens, batch = sum(map(_tokens, episodes)), []
    for episode, of_calls in zip(episodes, found, strict=True):
        share = tokens if config.average == "token" else len(episodes) * _tokens(episode)
        for number, (call, advantage) in enumerate(zip(episode.calls, of_calls, strict=True), 1):
            if advantage or config.kl:
                batch.append(Example(call, advantage * config.discount ** (len(episode.calls) - number), 1 / share))
    return batch


def sft_examples(episodes: Sequence[Episode]) -> list[Example]:
    """Plain likelihood, which is the policy gradient with every advantage 1."""
    calls = [call for episode in episodes for call in episode.calls if len(call.reply.ids)]
    tokens = sum(len(call.reply.ids) for call in calls)
    return [Example(call, 1.0, 1 / tokens) for call in calls]


def _discounted_advantages(
    graded: Sequence[Sequence[tuple[Episode, float]]], discount: float, config: AlgorithmConfig
) -> list[list[float]]:
    """For each call of each episode. Means are over tokens, and exact, so that equal rewards give zeros."""
    calls = [
        (number, len(call.reply.ids), (reward * discount**later + config.reward_bias) * config.reward_scale)
        for number, group in enumerate(graded)
        for episode, reward in group
        for call, later in zip(episode.calls, reversed(range(len(episode.calls))), strict=True)
    ]

    def means(values: Sequence[float], level: str) -> list[float]:
        pools = [number if level == "group" else 0 for number, _, _ in calls]
        sums, sizes = defaultdict[int, Fraction](Fraction), Counter[int]()
        for pool, (_, tokens, _), value in zip(pools, calls, values, strict=True):
            sums[pool] += tokens * Fraction(value)
            sizes[pool] += tokens
        return [float(sums[pool] / (sizes[pool] or 1)) for pool in pools]

    values = [reward for _, _, reward in calls]
    if config.baseline != "none":
        values = [value - baseline for value, baseline in zip(values, means(values, config.baseline), strict=True)]
    if config.normalise != "none":
        squares = means([value**2 for value in values], config.normalise)
        values = [value / (square**0.5 + _EPSILON) for value, square in zip(values, squares, strict=True)]
    found = iter(values)
    return [[next(found) for _ in episode.calls] for group in graded for episode, _ in group]


def _tokens(episode: Episode) -> int:
    return sum(len(call.reply.ids) for call in episode.calls)


def _root_mean_square(values: Sequence[float]) -> float:
    return float(fmean(value**2 for value in values) ** 0.5)
