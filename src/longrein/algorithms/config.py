"""The keys of the `learner` section that set the advantages and the loss."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from longrein.core.settings import Settings

Level = Literal["group", "batch", "none"]


class AlgorithmConfig(Settings):
    reward_bias: float = 0.0
    """A constant that is added to each reward. It has no effect if there is a baseline."""
    reward_scale: PositiveFloat = 1.0
    """A factor for each reward, applied after the bias. It has no effect if advantages are normalised."""
    baseline: Level = "group"
    """The advantage baseline: the mean reward of the `group` (GRPO), that of the `batch`, or `none`."""
    normalise: Level = "group"
    """Advantage normalisation: divide by the root mean square over the `group` (GRPO) or the `batch`, or `none` (Dr.
    GRPO). With the same `baseline`, that is the standard deviation."""
    discount: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The per-turn discount: a call's advantage is multiplied by this for each later call of its episode."""
    reward_discount: Annotated[float, Field(gt=0, le=1)] | None = None
    """AReaL's `turn_discount`: a call's reward is its episode's, multiplied by this for each later call. The bias, the
    scale, the baseline and the normalisation then apply to sampled tokens instead of episodes."""
    average: Literal["token", "episode"] = "token"
    """Loss aggregation: `token` is token-mean, and `episode` is seq-mean-token-mean over whole episodes."""
    clip: Annotated[float, Field(gt=0, le=1)] = 0.2
    """PPO clipping: the ratio of the current to the old policy is clipped to [1 - clip, 1 + clip_high]."""
    clip_high: PositiveFloat | None = None
    """Clip-higher (DAPO): a separate upper range for PPO clipping. The default is `clip`."""
    kl: NonNegativeFloat = 0.0
    """The coefficient of the KL loss (k3) against the reference model, which is the one that the run began with. It
    costs a forward pass, and without LoRA also a copy of the weights."""
    behaviour_cap: PositiveFloat = 2.0
    """Truncated importance sampling (TIS): the cap on the ratio of the old policy to the rollout policy."""
