"""Attention along paths: each token attends to its ancestors, wherever their keys are stored.

Shapes are written with H for query heads, K for key heads, and D for a head's size.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from longrein.models import kernels, products
from longrein.models.blocks import Block, Span, blocks
from longrein.models.device import upload
from longrein.models.kernels.flash import Flash
from longrein.models.threads import fit_threads

IMPLEMENTATION = "longrein"

CPU_ROWS = 192
"""New tokens in a block on a CPU, whose scores should stay in its cache. torch's kernel, for fp32, likes more."""
_ROWS = 1024
"""New tokens in a block that needs a mask, on an accelerator."""
_LEAST_BRANCH = 128
"""New tokens that are worth a call of their own to FlashAttention, which needs no mask."""
_WITHOUT_FLASH = ("cpu", "mps", "npu")
"""Devices on which torch builds the mask of `causal_lower_right`."""
SCORES = 2**27
"""How many scores exist at once where a layer has soft caps or sinks."""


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
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Takes one block's queries [H, n, D], keys and values [K, keys, D], and the sinks. Gives [n, H, D]."""


class Paths:
    """Attention for the new tokens of some spans, which lie one after another."""

    def __init__(self, spans: Sequence[Span], device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is that of the keys and values."""
        self._spans, self._device, self._dtype = spans, device, dtype
        self._blocks: dict[tuple[int | None, bool], list[Block]] = {}
        self.positions = upload(np.concatenate([span.positions for span in spans]), device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Queries [H, new, D] against the stored keys and values [K, stored, D]. Gives [new, H, D], and no gradient."""
        if flash := self.flash(scoring):
            return flash.forward((queries, keys, values), scoring.scale, scoring.window)[0]
        heads = []
        with torch.autocast(self._device.type, enabled=False):
            for block, own in self.split(queries, scoring):
                inputs = own, block.take(keys), block.take(values)
                if self.takes_products(scoring):
                    heads.append(products.forward(block, *inputs, scoring.scale))
                else:
                    heads.append(self.kernel(block, scoring)(*inputs, scoring.sinks))
        return torch.cat(heads)

    def split(self, queries: Tensor, scoring: Scoring) -> Iterator[tuple[Block, Tensor]]:
        """Each block, with its part of the queries [H, new, D]."""
        longest = max(len(span.path) for span in self._spans)
        window = scoring.window if scoring.window and scoring.window < longest else None
        if (kind := (window, scoring.is_plain)) not in self._blocks:
            rows = _ROWS if self._device.type != "cpu" else CPU_ROWS * (1 if self._dtype == torch.bfloat16 else 3)
            if not scoring.is_plain:
                rows = min(rows, 1 + SCORES // (len(queries) * min(longest, (window or longest) + rows)))
            has_flash = self._device.type not in _WITHOUT_FLASH and scoring.is_plain and not window
            cut = blocks(self._spans, rows, _LEAST_BRANCH if has_flash else None)
            self._blocks[kind] = [Block(spans, window, self._device) for spans in cut]
        return zip(self._blocks[kind], queries.split([block.size for block in self._blocks[kind]], 1), strict=True)

    def flash(self, scoring: Scoring) -> Flash | None:
        """The compiled kernel, where it serves. It multiplies in fp32, so it would waste a CPU's fast bf16."""
        serves = scoring.is_plain and self._dtype == torch.float32 and kernels.runs_on(self._device)
        return self._flash if serves else None

    @cached_property
    def _flash(self) -> Flash:
        return Flash([span.path for span in self._spans], [span.new for span in self._spans])

    def takes_products(self, scoring: Scoring) -> bool:
        return self._device.type == "cpu" and self._dtype == torch.bfloat16 and scoring.is_plain

    def kernel(self, block: Block, scoring: Scoring) -> Kernel:
        dtype = torch.float32 if self._device.type == "cpu" else self._dtype
        if not scoring.is_plain:
            return partial(_eager, scoring, block.mask(dtype), dtype)
        # Of the fused GPU kernels only FlashAttention takes grouped heads, and it takes neither a mask nor fp32.
        grouped = self._device.type == "cpu" or (block.is_causal and dtype == torch.bfloat16)
        return partial(
            _fused, scoring.scale, _lower_right(block) if block.is_causal else block.mask(dtype), dtype, grouped
        )


def _fused(scale: float, mask: Tensor, dtype: torch.dtype, grouped: bool, *inputs: Any) -> Tensor:
    queries, keys, values = (part.to(dtype)[None] for part in inputs[:3])
    if not grouped:
        keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
    heads = scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=grouped)
    return heads[0].transpose(0, 1).to(inputs[2].dtype)


def _eager(scoring: Scoring, mask: Tensor, dtype: torch.dtype, *inputs: Any) -> Tensor:
    """No fused kernel of torch's has soft caps or sinks."""
    queries, keys, values = (part.to(dtype) for part in inputs[:3])
    scores = torch.einsum("kgnd,ksd->kngs", queries.unflatten(0, (len(keys), -1)) * scoring.scale, keys)
    weights = replace(scoring, sinks=inputs[3]).weigh(scores.float(), mask)
    return torch.einsum("kngs,ksd->nkgd", weights.to(dtype), values).flatten(1, 2).to(inputs[2].dtype)


def _lower_right(block: Block) -> Tensor:
    """The sizes are set afterwards, since torch would allocate an unused host tensor of queries by keys."""
    bias = causal_lower_right(0, 0)
    bias.seq_len_q, bias.seq_len_kv = block.size, block.keys
    return bias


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
    fit_threads(queries.device)
    scoring = Scoring(scaling or queries.shape[-1] ** -0.5, attention_mask, softcap, s_aux)
    return attend(module.layer_idx, queries[0], keys[0], values[0], scoring)[None], None


def _window(*, local_size: int | None = None, **_: Any) -> Any:
    """Stands in for the mask, which is the only place where some models tell a layer its window."""
    return local_size


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
