"""The `checkpoint` section."""

from pydantic import NonNegativeInt, PositiveInt

from longrein.core.settings import Settings


class CheckpointConfig(Settings):
    every: PositiveInt = 10
    """Steps between checkpoints. There is also one after the last step."""
    keep: PositiveInt = 2
    """How many of the latest stay on disk."""
    keep_best: NonNegativeInt = 1
    """How many with the best held-out reward stay too."""
