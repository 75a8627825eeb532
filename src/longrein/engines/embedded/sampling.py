"""Drawing the next token."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from longrein.core.engine import Sampling


def draw(logits: Tensor, settings: Sequence[Sampling], rngs: Sequence[random.Random]) -> tuple[list[int], list[float]]:
    """A token and its logprob for each row of fp32 logits. A row's own random number decides, by inverse CDF."""
    if any(sampling.temperature not in (0, 1) for sampling in settings):
        logits = logits / logits.new_tensor([[sampling.temperature or 1] for sampling in settings])
    probabilities = logits.softmax(-1)
    allowed = probabilities
    if narrowed := [row for row, sampling in enumerate(settings) if sampling.top_p < 1 or not sampling.temperature]:
        allowed = probabilities.clone()
        for row in narrowed:
            _keep_likeliest(allowed[row], settings[row].top_p if settings[row].temperature else 0)
    cumulative = allowed.cumsum(-1)
    # A share in (0, 1] first reaches a token with mass, and never passes the last one.
    shares = logits.new_tensor([[1 - rng.random()] for rng in rngs]) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, shares).clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0].tolist(), probabilities.gather(1, tokens)[:, 0].log().tolist()


def _keep_likeliest(probabilities: Tensor, mass: float) -> None:
    """Zero all but the fewest tokens that hold this much of the mass, and at least one."""
    ordered, tokens = probabilities.sort(descending=True, stable=True)
    kept = int((ordered.cumsum(0) < mass).sum()) + 1
    probabilities[tokens[kept:]] = 0
