"""Attention along paths: each token attends to its ancestors, wherever their keys are stored.

Shapes are written with H for query heads, K for key heads, and D for a head's size.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from longrein.core.tokens import Indices, common_prefix

IMPLEMENTATION = "longrein"

_WASTE = 1.1
_SMALL = 256 * 256
"""Spans share a kernel call while it scores at most _WASTE times the pairs that count, plus _SMALL."""


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into weights."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    def weigh(self, scores: Tensor, mask: Tensor) -> Tensor:
        """Scaled scores [K, queries, H / K, keys] and an additive mask [queries, keys] give fp32 weights."""
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = scores + mask[:, None]
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.view(len(scores), 1, -1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
"""Takes a layer's index, and queries [H, n, D], keys and values [K, n, D] of the new tokens. Gives [n, H, D]."""


@dataclass(frozen=True, eq=False)
class Span:
    """The last `new` tokens of a path."""

    path: Indices
    """Where the keys of the path's tokens are stored, from the root down."""
    new: int

    @property
    def positions(self) -> Indices:
        return np.arange(len(self.path) - self.new, len(self.path))


class Paths:
    """Attention for the new tokens of some spans, which lie one after another."""

    def __init__(self, spans: Sequence[Span], device: torch.device, dtype: torch.dtype | None = None) -> None:
        """`dtype` is what to multiply in, by default the values' own."""
        self._blocks = [_Block(block, device) for block in _blocks(spans)]
        self._dtype = torch.float32 if device.type == "cpu" else dtype  # the CPU's bf16 kernel is the slower
        self.keys = sum(len(block.keys) for block in self._blocks)
        """How many all kernel calls read together."""
        self.positions = torch.from_numpy(np.concatenate([span.positions for span in spans])).to(device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Queries [H, new, D] against the stored keys and values [K, stored, D]. Gives [new, H, D]."""
        with torch.autocast(queries.device.type, enabled=False):
            pieces = zip(self._blocks, queries.split([block.size for block in self._blocks], 1), strict=True)
            dtype = self._dtype or values.dtype
            heads = [block.attend(piece.to(dtype), keys, values, scoring) for block, piece in pieces]
            return torch.cat(heads).to(queries.dtype)


class _Block:
    """Spans that attend together to the union of their paths."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans = spans
        self.keys = np.unique(np.concatenate([span.path for span in spans]))
        self._index = torch.from_numpy(self.keys).to(device)
        self._masks: dict[int | None, Tensor] = {}
        self.size = sum(span.new for span in spans)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        dtype = queries.dtype
        keys, values = self._take(keys).to(dtype), self._take(values).to(dtype)
        mask = self._mask(scoring.window, dtype)
        if scoring.softcap or scoring.sinks is not None:
            grouped = queries.unflatten(0, (len(keys), -1)) * scoring.scale
            weights = scoring.weigh(torch.einsum("kgnd,ksd->kngs", grouped, keys).float(), mask)
            return torch.einsum("kngs,ksd->nkgd", weights.to(dtype), values).flatten(1, 2)
        if keys.device.type != "cpu":  # fused GPU kernels take a mask or grouped heads, not both
            keys, values = (stored.repeat_interleave(len(queries) // len(stored), 0) for stored in (keys, values))
        heads = scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=scoring.scale, enable_gqa=len(queries) != len(keys)
        )
        return heads[0].transpose(0, 1)

    def _take(self, stored: Tensor) -> Tensor:
        first, last = self.keys[0], self.keys[-1]
        return stored[:, first : last + 1] if last - first < len(self.keys) else stored.index_select(1, self._index)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            rows = [visible(span, self.keys, window) for span in self._spans]
            self._masks[window] = additive(np.concatenate(rows), self._index.device).to(dtype)
        return self._masks[window]


def visible(span: Span, keys: Indices, window: int | None) -> np.ndarray[Any, Any]:
    """Which of the sorted `keys` each new token of the span sees: [new, keys]."""
    depth = np.full(len(keys), len(span.path))
    depth[np.searchsorted(keys, span.path)] = np.arange(len(span.path))
    positions = span.positions[:, None]
    return (depth <= positions) & (depth > positions - (window or len(span.path)))


def additive(seen: np.ndarray[Any, Any], device: torch.device) -> Tensor:
    return torch.where(torch.from_numpy(seen).to(device), 0.0, -torch.inf)


def _blocks(spans: Sequence[Span]) -> Iterator[list[Span]]:
    block: list[Span] = []
    queries = keys = pairs = 0
    for span in spans:
        added = len(span.path) - (common_prefix(block[-1].path, span.path) if block else 0)
        queries, keys, pairs = queries + span.new, keys + added, pairs + span.new * len(span.path)
        if block and queries * keys > _WASTE * pairs + _SMALL:
            yield block
            block, queries, keys, pairs = [], span.new, len(span.path), span.new * len(span.path)
        block.append(span)
    yield block


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: int | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scoring = Scoring(scaling or queries.shape[-1] ** -0.5, attention_mask, softcap, s_aux)
    return attend(module.layer_idx, queries[0], keys[0], values[0], scoring)[None], None


def _window(*, local_size: int | None = None, **_: Any) -> Any:
    """Stands in for the mask, which is the only place where some models tell a layer its window."""
    return local_size


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
