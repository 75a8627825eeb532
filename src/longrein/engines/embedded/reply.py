"""A reply under way, and what the scheduler asks of the code that runs the model."""

import asyncio
import random
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from longrein.core.engine import Sample, Sampling
from longrein.core.tokens import Tokens, as_tokens


class Reply:
    def __init__(self, prompt: Tokens, sampling: Sampling) -> None:
        self.prompt, self.sampling = prompt, sampling
        self.rng = random.Random(sampling.seed)
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.future: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def tokens(self) -> Tokens:
        return np.concatenate([self.prompt, as_tokens(self.ids)])

    @property
    def last(self) -> int:
        return self.ids[-1] if self.ids else int(self.prompt[-1])

    def sample(self) -> Sample:
        return Sample(as_tokens(self.ids), np.array(self.logprobs, np.float32), np.array(self.versions, np.int32))


class Runner(Protocol):
    """Holds the model's state for the replies under way: that of all their tokens but the last."""

    def admit(self, replies: Sequence[Reply]) -> Sequence[Reply]:
        """Take on as many as there is room for, the first ones first."""

    def decode(self, replies: Sequence[Reply]) -> Tensor:
        """Feed each its last token. Gives the logits [replies, vocabulary] of the next."""

    def release(self, reply: Reply) -> None: ...

    def clear(self) -> None:
        """Drop all state, since the weights that made it are going."""
