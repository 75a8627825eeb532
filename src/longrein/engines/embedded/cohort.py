"""Attention while decoding. Sequences that share prefixes read those keys once, in one matrix product.

Shapes are written with B for sequences, H for query heads, K for key heads, and D for a head's size.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices, common_prefix
from longrein.models.attention import Scoring
from longrein.models.blocks import additive

_SPARE = 32
"""Tokens that a cohort can grow by before it is laid out again."""
_SMALL = 512
"""A sequence is scored against at most twice its own length, plus this."""


class Cohort:
    """A dense copy of some sequences' keys and values: what several share, and a row of each one's own."""

    def __init__(self, paths: Sequence[Indices], store: Tensor) -> None:
        """`paths` are sorted. `store` is [layers, 2, K, slots, D]."""
        counts = _shared_lengths(paths)
        common = np.unique(np.concatenate([path[:count] for path, count in zip(paths, counts, strict=True)]))
        self._lengths = np.array([len(path) for path in paths])
        self._width = int((self._lengths - counts).max())

        # Own rows are aligned to the right, so that each step writes one column. A depth of -1 marks padding.
        own = np.zeros((len(paths), self._width + _SPARE), np.int64)
        self._depths = np.full((len(paths), len(common) + self._width + _SPARE), -1)
        for row, (path, count) in enumerate(zip(paths, counts, strict=True)):
            first = self._width - (len(path) - count)
            own[row, first : self._width] = path[count:]
            self._depths[row, np.searchsorted(common, path[:count])] = np.arange(count)
            self._depths[row, len(common) + first :] = np.arange(count, len(path) + _SPARE)
        self._common: Tensor = _take(store, common)
        self._own: Tensor = _take(store, own.ravel()).unflatten(3, own.shape)
        self._masks: dict[int | None, Tensor] = {}

    @property
    def is_full(self) -> bool:
        return self._width == self._own.shape[4]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """One new token for each sequence: queries [H, B, D], keys and values [K, B, D]. Gives [B, H, D]."""
        common_keys, common_values = self._common[layer]  # [K, common, D]
        own_keys, own_values = self._own[layer]  # [K, B, columns, D]
        own_keys[:, :, self._width], own_values[:, :, self._width] = keys, values
        grouped = (queries * scoring.scale).unflatten(0, (len(keys), -1)).transpose(1, 2).contiguous()
        common_scores = (grouped.flatten(1, 2) @ common_keys.mT).unflatten(1, grouped.shape[1:3])
        scores = torch.cat([common_scores, grouped @ own_keys.mT], -1)  # [K, B, H / K, common + columns]
        if scoring.is_plain:
            weights = torch.softmax(scores.add_(self._mask(scoring.window)[:, None]), -1, out=scores)
        else:
            weights = scoring.weigh(scores.float(), self._mask(scoring.window)).to(values.dtype)
        common_weights, own_weights = weights.split([common_keys.shape[1], own_keys.shape[2]], -1)
        mixed: Tensor = own_weights @ own_values
        mixed += (common_weights.flatten(1, 2) @ common_values).view(grouped.shape)
        return mixed.transpose(0, 1).flatten(1, 2)

    def finish_step(self) -> Tensor:
        """The new tokens' keys and values, [layers, 2, K, B, D]."""
        self._width, self._lengths, self._masks = self._width + 1, self._lengths + 1, {}
        return self._own[:, :, :, :, self._width - 1]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            positions = self._lengths[:, None]
            first = np.maximum(positions - window + 1, 0) if window else 0
            seen = (self._depths >= first) & (self._depths <= positions)
            self._masks[window] = additive(seen, self._own.device).to(self._own.dtype)
        return self._masks[window]


def cohorts(paths: Sequence[Indices]) -> Iterator[range]:
    """Cut sorted paths into runs that waste little by attending together."""
    counts = _shared_lengths(paths)
    start = common = own = shortest = 0
    for row, (path, count) in enumerate(zip(paths, counts, strict=True)):
        if row:
            common += count - common_prefix(paths[row - 1], path)
            own, shortest = max(own, len(path) - count), min(shortest, len(path))
        if not row or common + own > 2 * shortest + _SMALL:
            if row:
                yield range(start, row)
            start, common, own, shortest = row, count, len(path) - count, len(path)
    yield range(start, len(paths))


def _shared_lengths(paths: Sequence[Indices]) -> list[int]:
    """How much of each sorted path some other path has too."""
    between = [0, *(common_prefix(*pair) for pair in pairwise(paths)), 0]
    return [max(pair) for pair in pairwise(between)]


def _take(store: Tensor, slots: Indices) -> Tensor:
    return store.index_select(3, torch.from_numpy(slots).to(store.device))
