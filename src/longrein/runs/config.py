"""The `checkpoint` and `tracking` sections."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from longrein.core.settings import Settings


class CheckpointConfig(Settings):
    every: PositiveInt = 10
    """Steps between checkpoints. There is also one after the last step."""
    keep: PositiveInt = 2
    """How many of the latest stay on disk."""
    keep_best: NonNegativeInt = 1
    """How many with the best held-out reward stay too."""


class Wandb(Settings):
    project: str = "longrein"
    """The project that the run is listed in."""
    entity: str | None = None
    """The user or team. By default the login's own."""
    name: str | None = None
    """By default the run folder's."""
    mode: Literal["online", "offline"] | None = None
    """By default as wandb is set up."""


class TrackingConfig(Settings):
    tensorboard: bool = False
    """Whether to write the metrics to `tensorboard/` in the run folder. It needs the extra `tensorboard`."""
    wandb: Annotated[
        Wandb | None, BeforeValidator(lambda value: {} if value is True else None if value is False else value)
    ] = None
    """`true`, or these keys, sends the metrics and the config to Weights & Biases. It needs the extra `wandb`."""
