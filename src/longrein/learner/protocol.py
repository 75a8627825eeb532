"""What the loop asks of a learner, whether that is in this process or has many."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from longrein.algorithms.examples import Example
from longrein.core.engine import Weights
from longrein.core.tokens import Logprobs


class LearnerProtocol(Protocol):
    why_no_tree: str | None

    def step(self, batch: Sequence[Example]) -> dict[str, float]: ...

    def logprobs(self, batch: Sequence[Example]) -> Logprobs: ...

    def weights(self) -> Weights: ...

    def save(self, model: Path, optimizer: Path, adapter: Path | None = None) -> None: ...

    def restore(self, optimizer: Path, adapter: Path | None = None) -> None: ...


@runtime_checkable
class Accumulator(Protocol):
    """A learner that can begin a step before its whole batch is known."""

    @property
    def can_accumulate(self) -> bool: ...

    def accumulate(self, batch: Sequence[Example]) -> None:
        """Compute the gradient of the batch so far. The next `step` reuses it wherever that gives the same update."""
