"""Spans of new tokens, and the blocks of them that attend together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices, common_prefix
from longrein.models.device import upload

_WASTE = 1.1
_SMALL = 128 * 128
"""Spans share a block while it scores at most _WASTE times the pairs that count, plus _SMALL."""


@dataclass(frozen=True, eq=False)
class Span:
    """The last `new` tokens of a path."""

    path: Indices
    """Where the keys of the path's tokens are stored, from the root down."""
    new: int

    @property
    def start(self) -> int:
        return len(self.path) - self.new

    @property
    def positions(self) -> Indices:
        return np.arange(self.start, len(self.path))


class Block:
    """Spans that attend together to the union of their paths, as far back as a sliding window lets them see."""

    def __init__(self, spans: Sequence[Span], window: int | None, device: torch.device) -> None:
        self._spans, self._device, first = spans, device, spans[0].path
        self._window = window if window and window < max(len(span.path) for span in spans) else None
        self._common = min(min(common_prefix(first, span.path), span.start) for span in spans)
        reach = min(span.start for span in spans) - self._window + 1 if self._window else 0
        self._first = min(max(reach, 0), self._common)
        rest = np.concatenate([span.path[self._common :] for span in spans])
        self._rest = rest[np.sort(np.unique(rest, return_index=True)[1])]
        self.is_causal = len(spans) == 1 and not self._window
        """Whether its mask is the causal one, aligned to the last key."""
        keys = np.concatenate([first[self._first : self._common], self._rest])
        self._index = slice(keys[0], keys[-1] + 1) if (np.diff(keys) == 1).all() else upload(keys, device)
        self._mask: Tensor | None = None
        self.size, self.keys = sum(span.new for span in spans), len(keys)

    def take(self, stored: Tensor) -> Tensor:
        """Its own of the stored keys or values [K, stored, D]."""
        return stored[:, self._index] if isinstance(self._index, slice) else stored.index_select(1, self._index)

    def add_to(self, stored: Tensor, own: Tensor) -> None:
        """The reverse of `take`, for a gradient."""
        if isinstance(self._index, slice):
            stored[:, self._index].add_(own)
        else:
            stored.index_add_(1, self._index, own.to(stored.dtype))

    def mask(self, dtype: torch.dtype) -> Tensor:
        """Additive, [new, keys]."""
        short = self.short_mask(dtype)
        return torch.nn.functional.pad(short, (self.keys - short.shape[1], 0))

    def short_mask(self, dtype: torch.dtype) -> Tensor:
        """The mask without the first keys, if all new tokens see them."""
        if self._mask is None:
            spans = upload(np.repeat(np.arange(len(self._spans)), [span.new for span in self._spans]), self._device)
            depths = upload(np.stack([self._depths(span) for span in self._spans]), self._device)[spans]
            positions = upload(np.concatenate([span.positions for span in self._spans]), self._device)
            self._mask = causal_mask(depths, positions, self._window, dtype)
        return self._mask

    def _depths(self, span: Span) -> Indices:
        """Each key's position in this span's path, or -1."""
        rest, order = np.full(len(self._rest), -1), np.argsort(self._rest)
        places = order[np.searchsorted(self._rest, span.path[self._common :], sorter=order)]
        rest[places] = np.arange(self._common, len(span.path))
        return np.concatenate([np.arange(self._first if self._window else self._common, self._common), rest])


def causal_mask(depths: Tensor, positions: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Additive. `depths` [queries, keys] has each key's position in the query's path, or -1 if it is not on it."""
    positions = positions[:, None]
    first = (positions - window + 1).clamp(min=0) if window else 0
    return torch.zeros_like(depths, dtype=dtype).masked_fill_((depths < first) | (depths > positions), -torch.inf)


def blocks(spans: Sequence[Span], rows: int, alone: int | None = None) -> Iterator[list[Span]]:
    """A span of `alone` new tokens or more is a block by itself. The others' blocks have at most `rows` new tokens."""
    block: list[Span] = []
    queries = keys = pairs = 0
    for whole in spans:
        if alone and whole.new >= alone:
            yield from filter(None, [block, [whole]])
            block, queries, keys, pairs = [], 0, 0, 0
            continue
        for span in _cut(whole, rows):
            added = len(span.path) - (common_prefix(block[-1].path, span.path) if block else 0)
            queries, keys, pairs = queries + span.new, keys + added, pairs + span.new * len(span.path)
            if block and (queries * keys > _WASTE * pairs + _SMALL or queries > rows):
                yield block
                block, queries, keys, pairs = [], span.new, len(span.path), span.new * len(span.path)
            block.append(span)
    if block:
        yield block


def _cut(span: Span, rows: int) -> Iterator[Span]:
    """A span that is cut scores fewer of the keys that come after a token."""
    for piece in np.array_split(np.arange(span.new), -(-span.new // rows)):
        yield Span(span.path[: span.start + piece[-1] + 1], len(piece))
