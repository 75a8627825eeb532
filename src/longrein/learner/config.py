"""The `learner` section. It lies apart so that reading a config does not import torch."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from longrein.algorithms.config import AlgorithmConfig
from longrein.core.chat import ChatBackend
from longrein.core.settings import MayChange, OneOrMany, Settings

Beta = Annotated[float, Field(ge=0, lt=1)]


class WarmStart(Settings):
    """The run's first steps train by likelihood on the episodes that a teacher passes."""

    engine: SerializeAsAny[ChatBackend]
    """`{kind: reference}`, which is the default, or `openai` with its keys."""
    steps: PositiveInt = 10
    """They count among `learner.steps`."""
    lr: NonNegativeFloat | None = None
    """By default `learner.lr`."""
    group_size: PositiveInt = 1
    """The teacher's episodes of each task."""
    only: OneOrMany[str] = ()
    """The ids or globs of the training tasks to take. By default all."""


class Lora(Settings):
    rank: PositiveInt = 16
    """Of each adapter."""
    alpha: PositiveInt = 32
    """An adapter's output is scaled by alpha over rank."""
    targets: OneOrMany[str] = ()
    """Names of linear layers. By default all that end in `_proj`."""


class LearnerConfig(AlgorithmConfig):
    steps: MayChange[PositiveInt] = 100
    """How many the run takes in all."""
    epochs: MayChange[PositiveFloat | None] = None
    """Passes over the training tasks, after any warm start. It replaces `steps`."""
    lr: NonNegativeFloat = 1e-6
    """AdamW's learning rate."""
    warmup: NonNegativeInt = 0
    """Steps of RL over which the rate rises to `lr`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """It ends after the last step, so raising the steps of a run raises its rate again."""
    final_lr: NonNegativeFloat = 0.0
    """What a schedule falls towards."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's."""
    max_grad_norm: PositiveFloat = 1.0
    """A longer gradient is scaled down to this."""
    minibatches: PositiveInt = 1
    """Updates in a step, each on a run of the batch's calls. All but the first cost one more forward pass."""
    token_budget: MayChange[PositiveInt | None] = None
    """Tokens whose activations are held at once. It sets the memory, and never changes the gradient. By default as many
    as the accelerator's free memory holds, and 1,536 on a CPU."""
    gradient_checkpointing: MayChange[bool | None] = None
    """Whether each layer's activations are computed again in the backward pass. By default only where an accelerator
    has no room to keep them. A model that cannot take the tree always does so for a sequence past the budget."""
    max_gap: MayChange[PositiveFloat] = 0.3
    """The run stops when sampler and learner differ by more than this in mean logprob."""
    devices: MayChange[PositiveInt | Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]] = 1
    """A count of ranks, or the ids of this machine's devices. The model is sharded over them."""
    runner: MayChange[Literal["local", "ray"]] = "local"
    """Where the ranks run."""
    lora: Lora | None = None
    """Train adapters in place of all weights. It needs the extra `lora`."""
    warm_start: WarmStart | None = None
    """The first steps imitate a teacher."""

    @model_validator(mode="after")
    def _has_places(self) -> Self:
        if isinstance(self.devices, tuple) and self.runner == "ray":
            raise ValueError("Ray chooses the devices, so give their count")
        if isinstance(self.devices, tuple) and len(set(self.devices)) < len(self.devices):
            raise ValueError("devices names an id twice")
        return self

    @property
    def device_ids(self) -> Sequence[int]:
        return range(self.devices) if isinstance(self.devices, int) else self.devices

    @property
    def warm_steps(self) -> int:
        return self.warm_start.steps if self.warm_start else 0

    def lr_of(self, step: int) -> float:
        if self.warm_start and step <= self.warm_steps:
            return self.lr if self.warm_start.lr is None else self.warm_start.lr
        step, steps = step - self.warm_steps, self.steps - self.warm_steps
        if step <= self.warmup:
            return self.lr * step / self.warmup
        if self.schedule == "constant":
            return self.lr
        gone = (step - 1 - self.warmup) / (steps - self.warmup)
        left = 1 - gone if self.schedule == "linear" else (1 + math.cos(math.pi * gone)) / 2
        return self.final_lr + (self.lr - self.final_lr) * left

    def over(self, tasks: int, tasks_per_step: int) -> "LearnerConfig":
        """With `epochs` turned into `steps`."""
        if not self.epochs:
            return self
        return self.model_copy(update={"steps": self.warm_steps + math.ceil(self.epochs * tasks / tasks_per_step)})
