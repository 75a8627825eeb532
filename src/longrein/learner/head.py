"""From hidden states to the loss and back, a few rows of logits at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices
from longrein.learner.terms import Terms
from longrein.models.network import Network

LOGITS = 2**24
"""How many logits exist at once."""

Loss = Callable[[Tensor, Terms], Tensor]


class Head:
    """Serves one batch, and keeps the logprob that it found for each term."""

    def __init__(self, network: Network, dtype: torch.dtype, loss: Loss | None, size: int) -> None:
        self.network, self.dtype, self._loss = network, dtype, loss
        self.logprobs = np.full(size, np.nan, np.float32)

    def autocast(self) -> torch.autocast:
        """Multiply in the run's precision. Weights and their gradients stay fp32."""
        return torch.autocast(self.network.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def backward(self, hidden: Tensor, rows: Indices, terms: Terms) -> Tensor:
        """Add the terms' gradient to the head's weights, and give their gradient at `hidden` [n, hidden].

        `rows` says which row of `hidden` predicts each term.
        """
        hidden = hidden.detach().requires_grad_()
        keys, shared = np.unique(np.stack([rows, terms.temperature], 1), axis=0, return_inverse=True)
        shared, chunk = shared.ravel(), max(1, LOGITS // self.network.vocabulary)
        for start in range(0, len(keys), chunk):
            row, temperature = torch.from_numpy(keys[start : start + chunk]).T
            here = (shared >= start) & (shared < start + chunk)
            with self.autocast():
                logits = self.network.logits(hidden[row.long()])
            if (temperature != 1).any():
                logits = logits / temperature[:, None].to(logits)
            logprobs = logits.log_softmax(-1)[shared[here] - start, terms.target[here]]
            if self._loss:
                self._loss(logprobs, terms[here]).backward()
            self.logprobs[terms.index[here]] = logprobs.numpy(force=True)
        return torch.zeros_like(hidden) if hidden.grad is None else hidden.grad
