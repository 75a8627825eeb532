"""From groups of graded episodes to the calls to train on, each with its episode's advantage."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, mean

from longrein.core.episode import Call, Episode, Group
from longrein.core.tokens import Logprobs
from longrein.learner.config import LearnerConfig

_EPSILON = 1e-6
_GRPO = LearnerConfig()


@dataclass(frozen=True)
class Example:
    call: Call
    advantage: float
    weight: float
    """Each of its tokens' share of the loss. It is fixed over the whole batch, so no split can change it."""
    proximal: Logprobs | None = None
    """Under the weights that the step began with, once those are not the current ones."""
    initial: Logprobs | None = None
    """Under the model that the run began with."""


def centred(rewards: Sequence[float], peers: Sequence[float] = ()) -> list[float]:
    """Rewards less the mean of their peers, by default each other. `mean` is exact, so equal rewards give zeros."""
    baseline = mean(peers or rewards)
    return [reward - baseline for reward in rewards]


def advantages(rewards: Sequence[Sequence[float]], config: LearnerConfig) -> list[list[float]]:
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


def examples(groups: Sequence[Group], config: LearnerConfig = _GRPO) -> list[Example]:
    """Calls whose advantage is 0 count in the weights. With no KL term they are left out, since their gradient is 0."""
    graded = list(filter(None, ([(e, e.grade.reward) for e in group if e.grade] for group in groups)))
    episodes = [episode for group in graded for episode, _ in group]
    found = advantages([[reward for _, reward in group] for group in graded], config)
    tokens, batch = sum(map(_tokens, episodes)), []
    for episode, advantage in zip(episodes, (value for group in found for value in group), strict=True):
        share = tokens if config.average == "token" else len(episodes) * _tokens(episode)
        for number, call in enumerate(episode.calls, 1):
            if advantage or config.kl:
                batch.append(Example(call, advantage * config.discount ** (len(episode.calls) - number), 1 / share))
    return batch


def demonstrations(episodes: Sequence[Episode]) -> list[Example]:
    """Plain likelihood, which is the policy gradient with every advantage 1."""
    calls = [call for episode in episodes for call in episode.calls if len(call.reply.ids)]
    tokens = sum(len(call.reply.ids) for call in calls)
    return [Example(call, 1.0, 1 / tokens) for call in calls]


def _tokens(episode: Episode) -> int:
    return sum(len(call.reply.ids) for call in episode.calls)


def _root_mean_square(values: Sequence[float]) -> float:
    return float(fmean(value**2 for value in values) ** 0.5)
