"""The `learner` section. It lies apart so that reading a config does not import torch."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from longrein.core.settings import Settings

Beta = Annotated[float, Field(ge=0, lt=1)]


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
