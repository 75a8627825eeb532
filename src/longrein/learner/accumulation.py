"""Gradient accumulation over the groups of a batch that finish first, before the rest of the batch is known.

The weights' gradient is linear in the loss's gradient at the tokens' scores. A token-mean loss changes that only by a
factor when more tokens join. So what has been accumulated is rescaled, and only the new calls need a pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from longrein.algorithms.examples import Example
from longrein.core.loss import Loss
from longrein.learner.objective import MinibatchLoss
from longrein.learner.token_batch import Scores

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Accumulated:
    """The examples whose gradient the weights hold, under a per-token loss, and their tokens' scores."""

    loss: Loss
    examples: Sequence[Example]
    scores: Scores

    def within(self, batch: Sequence[Example]) -> tuple[list[int], float] | None:
        """The places of its examples in this batch, and the factor that makes its gradient their share of the batch's.

        None if there is no such factor, as when an advantage has changed.
        """
        place = {example.call: number for number, example in enumerate(batch)}
        if len(place) < len(batch) or any(example.call not in place for example in self.examples):
            return None
        places = [place[example.call] for example in self.examples]
        old, new = self._at_scores(self.examples), self._at_scores([batch[number] for number in places])
        factor = float((new * old).sum() / (old * old).sum())
        return (places, factor) if (new - factor * old).norm() <= _ROUNDING * new.norm() else None

    def joined(self, batch: Sequence[Example], places: Sequence[int], others: Scores | None) -> Scores:
        """The whole batch's scores, given those of the examples that are not at these places."""
        order = [*places, *np.setdiff1d(np.arange(len(batch)), places)]
        owners = np.repeat(order, [len(batch[number].call.reply.ids) for number in order])
        scores = self.scores if others is None else np.concatenate([self.scores, others], 1)
        return scores[:, np.argsort(owners, kind="stable")]

    def _at_scores(self, examples: Sequence[Example]) -> torch.Tensor:
        return MinibatchLoss(self.loss, examples, torch.device("cpu")).gradient(self.scores).double()
