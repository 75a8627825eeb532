"""Attention while decoding. Sequences that share prefixes read those keys once, in one matrix product.

Shapes are written with B for sequences, H for query heads, K for key heads, and D for a head's size.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices, common_prefix
from longrein.models.attention import Scoring
from longrein.models.blocks import causal_mask
from longrein.models.device import upload

_SPARE = 32
"""Tokens that a decode batch can grow by before it is laid out again."""
_SMALL = 512
"""A sequence is scored against at most twice its own length, plus this."""


class _Layer(NamedTuple):
    """Views of one layer's keys and values, as the products take them."""

    own: Tensor
    """[2, K, B, columns, D]."""
    own_keys: Tensor
    own_values: Tensor
    common_keys: Tensor
    common_values: Tensor

    @classmethod
    def of(cls, common: Tensor, own: Tensor) -> Self:
        return cls(own, own[0].flatten(0, 1).mT, own[1].flatten(0, 1), common[0].mT, common[1])


class DecodeBatch:
    """Some sequences' keys and values, laid out densely: what several share, and a row of each one's own."""

    def __init__(self, paths: Sequence[Indices], store: Tensor, room: int) -> None:
        """`paths` are sorted. `store` is [layers, 2, K, slots, D].

        If the layout takes no more than `room` slots, it keeps a copy. Otherwise each layer gathers its part anew.
        """
        counts = _shared_lengths(paths)
        common = np.unique(np.concatenate([path[:count] for path, count in zip(paths, counts, strict=True)]))
        lengths = np.array([len(path) for path in paths])
        self._width = int((lengths - counts).max())

        # Own rows are aligned to the right, so that each step writes one column. A depth of -1 marks padding.
        own = np.zeros((len(paths), self._width + _SPARE), np.int64)
        depths = np.full((len(paths), len(common) + self._width + _SPARE), -1, np.int32)
        for row, (path, count) in enumerate(zip(paths, counts, strict=True)):
            first = self._width - (len(path) - count)
            own[row, first : self._width] = path[count:]
            depths[row, np.searchsorted(common, path[:count])] = np.arange(count)
            depths[row, len(common) + first :] = np.arange(count, len(path) + _SPARE)
        self._kv_cache, self._common, self._own = store, upload(common, store.device), upload(own, store.device)
        self._depths, self._lengths = upload(depths, store.device), upload(lengths, store.device)
        self._masks: dict[int | None, Tensor] = {}
        self._new: list[Tensor] = []
        self.copied = len(common) + own.size if len(common) + own.size <= room else 0
        """The slots that its copy takes."""
        self._copy = self._gather(store) if self.copied else None
        self._layers = list(map(_Layer.of, *self._copy)) if self._copy else []

    @property
    def is_full(self) -> bool:
        return self._width == self._own.shape[1]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """One new token for each sequence: queries [H, B, D], keys and values [K, B, D]. Gives [B, H, D]."""
        stored = self._layers[layer] if self._copy else _Layer.of(*self._gather(self._kv_cache[layer]))
        torch.stack([keys, values], out=(new := stored.own.select(3, self._width)))
        if not self._copy:
            self._new.append(new.clone())
        (heads, rows, size), mask = keys.shape, self._mask(scoring.window)
        grouped = keys.new_empty(heads, rows, len(queries) // heads, size)
        torch.mul(queries.view(heads, -1, rows, size), scoring.scale, out=grouped.transpose(1, 2))
        scores = _product(grouped, stored.own_keys)  # [K, B, H / K, columns]
        if common := len(self._common):
            scores = torch.cat([_product(grouped, stored.common_keys), scores], -1)
        if scoring.is_plain:
            weights = torch.softmax(scores.add_(mask[:, None]), -1, out=scores)
        else:
            weights = scoring.weigh(scores.float(), mask).to(values.dtype)
        mixed = _product(weights[..., common:], stored.own_values)
        if common:
            mixed += _product(weights[..., :common], stored.common_values)
        return mixed.transpose(0, 1).flatten(1, 2)

    def finish_step(self, slots: Tensor) -> None:
        """Put the new tokens' keys and values in these slots [B] of the store."""
        new = self._copy[1][..., self._width, :] if self._copy else torch.stack(self._new)
        self._kv_cache.index_copy_(3, slots, new)
        self._own[:, self._width] = slots
        self._width, self._lengths, self._masks, self._new = self._width + 1, self._lengths + 1, {}, []

    def _gather(self, store: Tensor) -> tuple[Tensor, Tensor]:
        own = store.index_select(-2, self._own.flatten()).unflatten(-2, self._own.shape)
        return store.index_select(-2, self._common), own

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = causal_mask(self._depths, self._lengths, window, self._kv_cache.dtype)
        return self._masks[window]


def _product(rows: Tensor, matrices: Tensor) -> Tensor:
    """Rows [K, B, H / K, n], by a matrix for each key head or for each key head and sequence."""
    return torch.bmm(rows.reshape(len(matrices), -1, rows.shape[3]), matrices).view(*rows.shape[:3], -1)


def decode_batches(paths: Sequence[Indices], fits: Callable[[int, int, int], bool]) -> Iterator[range]:
    """Cut sorted paths into runs that waste little by attending together.

    `fits` is asked about each run of several: its rows, its common slots, and the slots in each row.
    """
    start = common = own = shortest = count = 0  # `own` is of the rows before the last, and `count` is of the last
    for row, path in enumerate(paths):
        if row > start:
            shared = common_prefix(paths[row - 1], path)
            common, own = common + max(shared - count, 0), max(own, len(paths[row - 1]) - max(count, shared))
            width, shortest, count = max(own, len(path) - shared), min(shortest, len(path)), shared
            if common + width <= 2 * shortest + _SMALL and fits(row - start + 1, common, width + _SPARE):
                continue
            yield range(start, row)
        start, common, own, shortest, count = row, 0, 0, len(path), 0
    yield range(start, len(paths))


def _shared_lengths(paths: Sequence[Indices]) -> list[int]:
    """How much of each sorted path some other path has too."""
    between = [0, *(common_prefix(*pair) for pair in pairwise(paths)), 0]
    return [max(pair) for pair in pairwise(between)]
