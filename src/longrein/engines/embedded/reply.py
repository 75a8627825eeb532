"""A reply under way, and drawing its next token."""

import asyncio
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longrein.core.engine import Sample, Sampling
from longrein.core.tokens import Tokens, as_tokens
from longrein.models.device import upload

_BLOCK = 128
"""A block of the vocabulary is drawn first, and then a token in it, since a running sum over all tokens is slow."""


class Reply:
    def __init__(self, prompt: Tokens, sampling: Sampling) -> None:
        self.prompt, self.sampling = prompt, sampling
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.draft: list[int] = []
        """The tokens that are guessed to come next. The pass under way also gives the logits after each of them."""
        self._rng, self._shares = random.Random(sampling.seed), list[tuple[float, float]]()
        self.future: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def tokens(self) -> Tokens:
        return np.concatenate([self.prompt, as_tokens(self.ids)])

    @property
    def last(self) -> int:
        return self.ids[-1] if self.ids else int(self.prompt[-1])

    def shares(self, ahead: int) -> tuple[float, float]:
        """Return the random numbers in (0, 1] for a token to come. They depend only on the seed and the place."""
        while len(self._shares) <= len(self.ids) + ahead:
            self._shares.append((1 - self._rng.random(), 1 - self._rng.random()))
        return self._shares[len(self.ids) + ahead]

    def sample(self) -> Sample:
        return Sample(as_tokens(self.ids), np.array(self.logprobs, np.float32), np.array(self.versions, np.int32))


def sample_tokens(logits: Tensor, places: Sequence[tuple[Reply, int]]) -> tuple[list[int], list[float]]:
    """Draw a token, with its logprob, from each row of fp32 logits. It waits for the device once, at its end.

    A row's place is its reply, and how many drafted tokens come before it.
    """
    rows = [
        (reply.sampling.temperature or 1, reply.sampling.top_p if reply.sampling.temperature else 0, *reply.shares(n))
        for reply, n in places
    ]
    columns = np.array(rows, np.float32)
    temperatures, masses, *shares = upload(columns, logits.device).split(1, 1)
    probabilities = (logits / temperatures if (columns[:, 0] != 1).any() else logits).softmax(-1)
    allowed = probabilities
    narrowed = upload(np.flatnonzero(columns[:, 1] < 1), logits.device)
    if len(narrowed):
        allowed = probabilities.index_copy(0, narrowed, _top_p(probabilities[narrowed], masses[narrowed]))
    if missing := -logits.shape[1] % _BLOCK:
        allowed = torch.nn.functional.pad(allowed, (0, missing))
    blocks = allowed.view(len(allowed), -1, _BLOCK)
    block = _draw(blocks.sum(-1), shares[0])
    within = _draw(blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0], shares[1])
    tokens = (block * _BLOCK + within).clamp_(max=logits.shape[1] - 1)
    ids, logprobs = torch.cat([tokens.float(), probabilities.gather(1, tokens).log()], 1).T.tolist()
    return list(map(int, ids)), logprobs


def _draw(masses: Tensor, shares: Tensor) -> Tensor:
    """By inverse CDF. A share in (0, 1] first reaches a column with mass, and passes the last only if all are NaN."""
    cumulative = masses.cumsum(-1)
    return torch.searchsorted(cumulative, shares * cumulative[:, -1:]).clamp_(max=masses.shape[1] - 1)


def _top_p(probabilities: Tensor, masses: Tensor) -> Tensor:
    """Top-p: in each row, zero all but the fewest tokens that hold its mass, and at least one."""
    ordered, tokens = probabilities.sort(descending=True, stable=True)
    ordered[:, 1:].masked_fill_(ordered.cumsum(-1)[:, :-1] >= masses, 0)
    return probabilities.scatter(1, tokens, ordered)
