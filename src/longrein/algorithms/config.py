"""The `algorithm` section. A user's file may import torch, so only the trainer and the learner load its classes."""

from typing import Annotated

from longrein.algorithms.advantages import Grpo
from longrein.algorithms.branches import NoBranch
from longrein.algorithms.losses import Ppo
from longrein.algorithms.selectors import Shuffle, Uniform
from longrein.core.algorithm import Advantage, Branch, Filter, Selector
from longrein.core.episode import Episode
from longrein.core.kinds import Kinds, Unloaded, is_built_in
from longrein.core.loss import Loss, teacher_of
from longrein.core.settings import Settings

SELECTORS = Kinds("selector", (Selector,), lazy=True)
BRANCHES = Kinds("branch", (Branch,), lazy=True)
FILTERS = Kinds("filter", (Filter,), lazy=True)
ADVANTAGES = Kinds("advantage", (Advantage,), lazy=True)
LOSSES = Kinds("loss", (Loss,), lazy=True)


class AlgorithmConfig(Settings):
    selector: Annotated[Selector | Unloaded, SELECTORS] = Shuffle()
    """The selector chooses the tasks of each step."""
    branch: Annotated[Branch | Unloaded, BRANCHES] = NoBranch()
    """The branching rule chooses whether a group starts from the middle of an earlier episode."""
    filter: Annotated[Filter | Unloaded, FILTERS] = Uniform()
    """The filter chooses the groups and episodes that are trained on."""
    advantage: Annotated[Advantage | Unloaded, ADVANTAGES] = Grpo()
    """The advantage estimator turns rewards into advantages."""
    loss: Annotated[Loss | Unloaded, LOSSES] = Ppo()
    """The loss is what the learner minimises."""


class Algorithm:
    """The five parts, with a user's own loaded. Raises InputError."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self.selector: Selector = SELECTORS.load(config.selector, "algorithm.selector")
        self.branch: Branch = BRANCHES.load(config.branch, "algorithm.branch")
        self.filter: Filter = FILTERS.load(config.filter, "algorithm.filter")
        self.advantage: Advantage = ADVANTAGES.load(config.advantage, "algorithm.advantage")
        self.loss: Loss = LOSSES.load(config.loss, "algorithm.loss")

    def ignores(self, episode: Episode) -> bool:
        return any(rule.matches(episode) for rule in self.filter.ignore)

    @property
    def is_additive(self) -> bool:
        """Whether a finished group's gradient is known up to a factor, from one pass. Only our own parts promise it."""
        if not (is_built_in(self.advantage) and is_built_in(self.loss)) or "batch" in dict(self.advantage).values():
            return False
        return self.loss.per_token and not self.loss.needs and not teacher_of(self.loss)
