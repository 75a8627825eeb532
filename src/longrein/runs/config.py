"""The `checkpoint` and `tracking` sections."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from longrein.core.settings import Settings


class CheckpointConfig(Settings):
    every: PositiveInt = 10
    """The number of steps between checkpoints. There is also one after the last step."""
    keep: PositiveInt = 2
    """The number of latest checkpoints that stay on disk."""
    keep_best: NonNegativeInt = 1
    """The number of checkpoints with the best held-out reward that also stay on disk."""


class Wandb(Settings):
    project: str = "longrein"
    """The Weights & Biases project that the run is listed in."""
    entity: str | None = None
    """The Weights & Biases user or team. The default is that of the login."""
    name: str | None = None
    """The run's name in Weights & Biases. The default is the run folder's name."""
    mode: Literal["online", "offline"] | None = None
    """Whether metrics are uploaded or only saved on disk. The default is wandb's own setting."""


class TrackingConfig(Settings):
    tensorboard: bool = False
    """Whether to write the metrics to `tensorboard/` in the run folder. It needs the extra `tensorboard`."""
    wandb: Annotated[
        Wandb | None, BeforeValidator(lambda value: {} if value is True else None if value is False else value)
    ] = None
    """Set `true`, or the keys below, to log metrics and config to Weights & Biases. It needs the extra `wandb`."""
