"""The keys of the `learner` section that set the advantages and the loss."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from longrein.core.settings import Settings

Level = Literal["group", "batch", "none"]


class AlgorithmConfig(Settings):
    reward_bias: float = 0.0
    """Added to each reward. A baseline undoes it."""
    reward_scale: PositiveFloat = 1.0
    """Applied after the bias. Normalising undoes it."""
    baseline: Level = "group"
    """An episode's advantage is its reward less the mean of these."""
    normalise: Level = "group"
    """It is then divided by its root mean square over these. With the same baseline, that is the standard deviation."""
    discount: Annotated[float, Field(gt=0, le=1)] = 1.0
    """A call's advantage is multiplied by this for each later call of its episode."""
    reward_discount: Annotated[float, Field(gt=0, le=1)] | None = None
    """As AReaL's `turn_discount`: a call's reward is its episode's, multiplied by this for each later call. The bias,
    the scale, the baseline and the normalising then apply to each sampled token, and not to each episode."""
    average: Literal["token", "episode"] = "token"
    """What weighs the same in the loss."""
    clip: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The ratio of current to proximal probability is clipped to 1 - clip and 1 + clip_high."""
    clip_high: PositiveFloat | None = None
    """The clip's upper side. By default `clip`."""
    kl: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the initial model. It costs a forward pass, and without LoRA a copy."""
    behaviour_cap: PositiveFloat = 2.0
    """The most that a token's weight rises because the learner finds it likelier than the sampler did."""
