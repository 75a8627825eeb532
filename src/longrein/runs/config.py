"""The `checkpoint` section."""

from pydantic import PositiveInt

from longrein.core.settings import Settings


class CheckpointConfig(Settings):
    every: PositiveInt = 10
    """Steps between checkpoints. There is also one after the last step."""
    keep: PositiveInt = 2
    """How many of the latest stay on disk."""
