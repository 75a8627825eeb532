"""How a job tells whoever is watching how far it has come. Only the CLI prints."""

from collections.abc import Mapping


class Progress:
    """It ignores all reports. The CLI's subclass displays them."""

    def count(self, activity: str, done: int, total: int) -> None:
        """`done` of `total` units of an activity, such as building images, have ended."""

    def step(self, step: int, steps: int, metrics: Mapping[str, float]) -> None:
        """A training step, or the validation after it, has ended."""
