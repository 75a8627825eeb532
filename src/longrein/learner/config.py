"""The `learner` section. It lies apart so that reading a config does not import torch."""

from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, SerializeAsAny

from longrein.core.chat import Teacher
from longrein.core.settings import Settings, as_list

Beta = Annotated[float, Field(ge=0, lt=1)]


class WarmStart(Settings):
    """The run's first steps train by likelihood on the episodes that a teacher passes."""

    engine: SerializeAsAny[Teacher]
    """`reference`, which is the default, or `openai`."""
    steps: PositiveInt = 10
    """They count among `learner.steps`."""
    lr: NonNegativeFloat | None = None
    """By default `learner.lr`."""
    group_size: PositiveInt = 1
    """The teacher's episodes of each task."""
    only: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """The ids or globs of the training tasks to take. By default all."""


class LearnerConfig(Settings):
    steps: PositiveInt = 100
    lr: NonNegativeFloat = 1e-6
    """AdamW's learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    max_grad_norm: PositiveFloat = 1.0
    behaviour_cap: PositiveFloat = 2.0
    """The most that a token's weight rises because the learner finds it likelier than the sampler did."""
    token_budget: PositiveInt = 1536
    """Tokens whose activations are held at once. It sets the memory, and never changes the gradient."""
    max_gap: PositiveFloat = 0.3
    """The run stops when sampler and learner differ by more than this in mean logprob."""
    warm_start: WarmStart | None = None

    @property
    def warm_steps(self) -> int:
        return self.warm_start.steps if self.warm_start else 0

    def lr_of(self, step: int) -> float:
        warm = self.warm_start
        return warm.lr if warm and warm.lr is not None and step <= warm.steps else self.lr
