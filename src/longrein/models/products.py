"""Attention as plain matrix products. On a CPU in bf16 they are three times as fast as torch's kernel.

Shapes are written with H for query heads, K for key heads, G for the query heads of each, and D for a head's size.
"""

import torch
from torch import Tensor

from longrein.models.blocks import Block


def forward(block: Block, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Queries [H, new, D] against the block's keys and values [K, keys, D]. Gives [new, H, D]."""
    mixed = _weights(block, _grouped(queries * scale, keys), keys) @ values
    return torch.unflatten(mixed, 1, (block.size, -1)).transpose(0, 1).flatten(1, 2)


def backward(
    block: Block, queries: Tensor, keys: Tensor, values: Tensor, scale: float, at_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient at queries, keys and values. It computes the weights again, so that none are kept."""
    grouped, at_mixed = _grouped(queries * scale, keys), _grouped(at_output.transpose(0, 1), keys)
    weights = _weights(block, grouped, keys)
    at_scores = torch._softmax_backward_data(at_mixed @ values.mT, weights, -1, weights.dtype)
    at_queries = (at_scores @ keys).unflatten(1, (block.size, -1)).transpose(1, 2).flatten(0, 1)
    return at_queries.to(queries.dtype) * scale, at_scores.mT @ grouped, weights.mT @ at_mixed


def _grouped(heads: Tensor, keys: Tensor) -> Tensor:
    """From [H, new, D] to [K, new * G, D]."""
    return torch.unflatten(heads.to(keys.dtype), 0, (len(keys), -1)).transpose(1, 2).flatten(1, 2).contiguous()


def _weights(block: Block, grouped: Tensor, keys: Tensor) -> Tensor:
    scores, mask = grouped @ keys.mT, block.short_mask(keys.dtype)
    scores.unflatten(1, (block.size, -1))[..., -mask.shape[1] :].add_(mask[:, None])
    return torch.softmax(scores, -1, out=scores)
