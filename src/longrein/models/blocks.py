"""Spans of new tokens, and the blocks of them that attend together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices, common_prefix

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
    def positions(self) -> Indices:
        return np.arange(len(self.path) - self.new, len(self.path))


class Block:
    """Spans that attend together to the union of their paths."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, first = spans, spans[0].path
        self._common = min(min(common_prefix(first, span.path), len(span.path) - span.new) for span in spans)
        self._rest = np.unique(np.concatenate([span.path[self._common :] for span in spans]))
        keys = np.concatenate([first[: self._common], self._rest])
        self._index = torch.from_numpy(keys).to(device)
        self._run = slice(keys[0], keys[-1] + 1) if (np.diff(keys) == 1).all() else None
        self._masks: dict[tuple[int | None, bool], Tensor] = {}
        self.size, self.keys = sum(span.new for span in spans), len(keys)

    def take(self, stored: Tensor) -> Tensor:
        """Its own of the stored keys or values [K, stored, D]."""
        return stored[:, self._run] if self._run else stored.index_select(1, self._index)

    def add_to(self, stored: Tensor, own: Tensor) -> None:
        """The reverse of `take`, for a gradient."""
        stored.index_add_(1, self._index, own.to(stored.dtype))

    def mask(self, window: int | None, dtype: torch.dtype, *, short: bool = False) -> Tensor:
        """Additive, [new, keys]. A short one leaves out the first keys if all new tokens see them."""
        if (window, short) not in self._masks:
            first = self._common if short and not window else 0
            seen = np.concatenate([self._seen(span, first, window) for span in self._spans])
            self._masks[window, short] = additive(seen, self._index.device).to(dtype)
        return self._masks[window, short]

    def _seen(self, span: Span, first: int, window: int | None) -> np.ndarray[Any, Any]:
        depth = np.full(len(self._rest), len(span.path))
        depth[np.searchsorted(self._rest, span.path[self._common :])] = np.arange(self._common, len(span.path))
        depth, positions = np.concatenate([np.arange(first, self._common), depth]), span.positions[:, None]
        return (depth <= positions) & (depth > positions - (window or len(span.path)))


def additive(seen: np.ndarray[Any, Any], device: torch.device) -> Tensor:
    return torch.where(torch.from_numpy(seen).to(device), 0.0, -torch.inf)


def blocks(spans: Sequence[Span], rows: int | None) -> Iterator[list[Span]]:
    """With at most `rows` new tokens in each. A span that is cut scores fewer of the keys that come after a token."""
    block: list[Span] = []
    queries = keys = pairs = 0
    for span in (piece for whole in spans for piece in _cut(whole, rows or whole.new)):
        added = len(span.path) - (common_prefix(block[-1].path, span.path) if block else 0)
        queries, keys, pairs = queries + span.new, keys + added, pairs + span.new * len(span.path)
        if block and (queries * keys > _WASTE * pairs + _SMALL or queries > (rows or queries)):
            yield block
            block, queries, keys, pairs = [], span.new, len(span.path), span.new * len(span.path)
        block.append(span)
    yield block


def _cut(span: Span, rows: int) -> Iterator[Span]:
    count, start = -(-span.new // rows), len(span.path) - span.new
    for piece in np.array_split(np.arange(span.new), count):
        yield Span(span.path[: start + piece[-1] + 1], len(piece))
