"""Attention as plain matrix products, a block at a time. On a CPU in bf16 they are thrice as fast as torch's kernel.

Shapes are written with K for key heads, G for the query heads of each, and D for a head's size.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from longrein.models.blocks import Block


class Products(torch.autograd.Function):
    """The backward pass computes each block's weights again, so that none are kept."""

    @staticmethod
    def forward(
        state: Any, queries: Tensor, keys: Tensor, values: Tensor, blocks: Sequence[Block], window: int | None
    ) -> Tensor:
        """Scaled queries in bf16 and the result are [K, new, G, D]. Keys and values are [K, stored, D]."""
        keys, values = keys.to(queries.dtype), values.to(queries.dtype)
        state.save_for_backward(queries, keys, values)
        state.blocks, state.window = blocks, window
        mixed = [
            _weights(block, own, block.take(keys), window) @ block.take(values)
            for block, own in zip(blocks, _rows(queries, blocks), strict=True)
        ]
        return torch.cat(mixed, 1).view(*queries.shape[:3], -1)

    @staticmethod
    def backward(state: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        queries, keys, values = state.saved_tensors
        at_queries, at_keys, at_values = [], torch.zeros(keys.shape), torch.zeros(values.shape)
        pieces = zip(state.blocks, _rows(queries, state.blocks), _rows(gradient, state.blocks), strict=True)
        for block, own, at_mixed in pieces:
            own_keys = block.take(keys)
            weights = _weights(block, own, own_keys, state.window)
            block.add_to(at_values, weights.mT @ at_mixed)
            at_scores = torch._softmax_backward_data(at_mixed @ block.take(values).mT, weights, -1, weights.dtype)
            block.add_to(at_keys, at_scores.mT @ own)
            at_queries.append(at_scores @ own_keys)
        return torch.cat(at_queries, 1).view(queries.shape), at_keys, at_values, None, None


def _rows(grouped: Tensor, blocks: Sequence[Block]) -> Iterator[Tensor]:
    """[K, new * G, D] for each block."""
    return (piece.flatten(1, 2).contiguous() for piece in grouped.split([block.size for block in blocks], 1))


def _weights(block: Block, queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    scores, mask = queries @ keys.mT, block.mask(window, queries.dtype, short=True)
    scores.unflatten(1, (block.size, -1))[..., -mask.shape[1] :].add_(mask[:, None])
    return torch.softmax(scores, -1, out=scores)
