"""A batch for the learner: the model calls to train on, each with its advantage and its weight in the loss."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longrein.algorithms.advantages import Grpo
from longrein.algorithms.losses import Ppo
from longrein.core.algorithm import Advantage
from longrein.core.episode import Call, Episode, Group
from longrein.core.errors import JobError
from longrein.core.loss import Loss
from longrein.core.tokens import Logprobs

_GRPO, _PPO = Grpo(), Ppo()


@dataclass(frozen=True)
class Example:
    call: Call
    advantage: float
    weight: float
    """Each of its tokens' share of the loss. It is fixed over the whole batch, so no split can change it."""
    episode: int = 0
    """Its episode's number in the batch. An episode's calls are consecutive."""
    old_logprobs: Logprobs | None = None
    """Under the weights that the step began with. None while those are the current ones."""
    ref_logprobs: Logprobs | None = None
    """Under the reference model, which is the one that the run began with."""
    teacher_logprobs: Logprobs | None = None


def marked(group: Group, trained: Group) -> Group:
    """Note in each episode of the group whether it is trained on."""
    samples = {episode.sample for episode in trained}
    return [replace(episode, trained=episode.sample in samples) for episode in group]


def examples(groups: Sequence[Group], advantage: Advantage = _GRPO, loss: Loss = _PPO) -> list[Example]:
    """Build an RL batch. What the loss has no use for is left out, and still counts in the weights."""
    groups = list(filter(None, ([episode for episode in group if episode.grade] for group in groups)))
    episodes = [episode for group in groups for episode in group]
    tokens, batch = sum(episode.sampled_tokens for episode in episodes), []
    for number, (episode, values) in enumerate(zip(episodes, _of_calls(advantage, groups), strict=True)):
        share = tokens if loss.average == "token" else len(episodes) * episode.sampled_tokens
        own = [(call, value) for call, value in zip(episode.calls, values, strict=True) if not call.replayed]
        has_any = any(value for _, value in own)
        for call, value in own:
            has_signal = not loss.skips_zero_advantage or (value if loss.per_token else has_any)
            if has_signal and len(call.reply.ids):
                batch.append(Example(call, value, 1 / share, number))
    return batch


def sft_examples(episodes: Sequence[Episode]) -> list[Example]:
    """Build an SFT batch, in which every token has the same weight."""
    calls = [(call, n) for n, episode in enumerate(episodes) for call in episode.calls if len(call.reply.ids)]
    tokens = sum(len(call.reply.ids) for call, _ in calls)
    return [Example(call, 1.0, 1 / tokens, number) for call, number in calls]


def rollout_logprobs(batch: Sequence[Example]) -> Logprobs:
    return column(batch, lambda example: example.call.reply.logprobs)


def rollout_versions(batch: Sequence[Example]) -> NDArray[np.int32]:
    return np.concatenate([example.call.reply.versions for example in batch])


def column(batch: Sequence[Example], part_of: Callable[[Example], Logprobs | None]) -> Logprobs:
    """A value for each sampled token, which is NaN where an example has none."""
    parts = [(part_of(example), len(example.call.reply.ids)) for example in batch]
    return np.concatenate([p if p is not None and len(p) else np.full(n, np.nan, np.float32) for p, n in parts])


def with_column(batch: Sequence[Example], field: str, logprobs: Logprobs) -> list[Example]:
    """Give each example its own tokens' part of the logprobs."""
    parts: Any = by_example(batch, logprobs)
    return [replace(example, **{field: part}) for example, part in zip(batch, parts, strict=True)]


def by_example(batch: Sequence[Example], logprobs: Logprobs) -> list[Logprobs]:
    return np.split(logprobs, np.cumsum([len(example.call.reply.ids) for example in batch])[:-1])


def _of_calls(advantage: Advantage, groups: Sequence[Group]) -> list[list[float]]:
    """For each episode, the advantage of each of its calls. The estimator may be a user's, so it is checked."""
    found = advantage.of_batch(groups) if groups else []
    try:
        spread = [
            [_spread(value, len(episode.calls)) for episode, value in zip(group, values, strict=True)]
            for group, values in zip(groups, found, strict=True)
        ]
    except (TypeError, ValueError):
        raise JobError(
            f"algorithm.advantage: {advantage.kind} must give each episode a finite number, or one for each of its "
            f"calls, and gave {found!r:.200}"
        ) from None
    return [own for group, values in zip(groups, spread, strict=True) for own in _with_errors_last(group, values)]


def _with_errors_last(group: Group, values: Sequence[list[float]]) -> list[list[float]]:
    """Whatever the estimator, no call of a grader error gets more advantage than a call of a graded episode."""
    pairs = list(zip(group, values, strict=True))
    lowest = min((value for episode, own in pairs if not episode.is_grader_error for value in own), default=math.inf)
    return [[min(value, lowest) for value in own] if episode.is_grader_error else own for episode, own in pairs]


def _spread(value: Any, calls: int) -> list[float]:
    is_list = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    values = list(map(float, value)) if is_list else [float(value)] * calls
    if len(values) != calls or not all(map(math.isfinite, values)):
        raise ValueError
    return values
