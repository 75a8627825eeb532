"""Attention along paths: each token attends to its ancestors, wherever their keys are stored.

Shapes are written with H for query heads, K for key heads, and D for a head's size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from longrein.models.blocks import Block, Span, blocks
from longrein.models.products import Products

IMPLEMENTATION = "longrein"

CPU_ROWS = 192
"""New tokens in a block on a CPU, whose scores should stay in its cache. torch's kernel, for fp32, likes more."""


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into weights."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    @property
    def is_plain(self) -> bool:
        return not self.softcap and self.sinks is None

    def weigh(self, scores: Tensor, mask: Tensor) -> Tensor:
        """Scaled scores [K, queries, H / K, keys] and an additive mask [queries, keys] give the weights."""
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = scores + mask[:, None]
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.view(len(scores), 1, -1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
"""Takes a layer's index, and queries [H, n, D], keys and values [K, n, D] of the new tokens. Gives [n, H, D]."""


class Paths:
    """Attention for the new tokens of some spans, which lie one after another."""

    def __init__(self, spans: Sequence[Span], device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is what to multiply in."""
        self._dtype, self._on_cpu = dtype, device.type == "cpu"
        rows = CPU_ROWS * (1 if dtype == torch.bfloat16 else 3) if self._on_cpu else None
        self._blocks = [Block(block, device) for block in blocks(spans, rows)]
        self.positions = torch.from_numpy(np.concatenate([span.positions for span in spans])).to(device)

    def kept(self, stored: int, scoring: Scoring) -> int:
        """How many keys are kept for a backward pass, if so many are stored."""
        return stored if self._takes_products(scoring) else sum(block.keys for block in self._blocks)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Queries [H, new, D] against the stored keys and values [K, stored, D]. Gives [new, H, D]."""
        with torch.autocast(queries.device.type, enabled=False):
            if self._takes_products(scoring):
                grouped = (queries * scoring.scale).to(self._dtype).unflatten(0, (len(keys), -1)).transpose(1, 2)
                mixed: Tensor = Products.apply(grouped, keys, values, self._blocks, scoring.window)  # type: ignore[no-untyped-call]
                return mixed.transpose(0, 1).flatten(1, 2)
            pieces = queries.to(torch.float32 if self._on_cpu else self._dtype).split([b.size for b in self._blocks], 1)
            heads = [_fused(*each, keys, values, scoring) for each in zip(self._blocks, pieces, strict=True)]
            return torch.cat(heads).to(queries.dtype)

    def _takes_products(self, scoring: Scoring) -> bool:
        return self._on_cpu and self._dtype == torch.bfloat16 and scoring.is_plain


def _fused(block: Block, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """By torch's kernel, if that can score as the layer does."""
    dtype = queries.dtype
    keys, values, mask = block.take(keys).to(dtype), block.take(values).to(dtype), block.mask(scoring.window, dtype)
    if not scoring.is_plain:
        grouped = queries.unflatten(0, (len(keys), -1)) * scoring.scale
        weights = scoring.weigh(torch.einsum("kgnd,ksd->kngs", grouped, keys).float(), mask)
        return torch.einsum("kngs,ksd->nkgd", weights.to(dtype), values).flatten(1, 2)
    if keys.device.type != "cpu":  # fused GPU kernels take a mask or grouped heads, not both
        keys, values = (stored.repeat_interleave(len(queries) // len(stored), 0) for stored in (keys, values))
    heads = scaled_dot_product_attention(
        queries[None], keys[None], values[None], mask, scale=scoring.scale, enable_gqa=len(queries) != len(keys)
    )
    return heads[0].transpose(0, 1)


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
