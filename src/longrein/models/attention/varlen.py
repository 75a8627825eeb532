"""Attention on CUDA, by torch's FlashAttention for packed sequences. Each block is one of those sequences.

It calls the operators under `torch.nn.attention.varlen`. That module gives its logsumexp no gradient, which a merge of
blocks would need. Shapes are written with H for query heads, K for key heads, G for the query heads of each, and D for
a head's size.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longrein.models.attention.blocks import Block, Cascade, Places, Span, blocks_of
from longrein.models.device import upload

_KEYS_PER_TOKEN = 2
"""A call packs at most this many keys for each token of the pass, or else one block."""
_LEAST_KEYS = 2**15
"""However short the pass is, a call may pack this many keys."""
_TILE = 128
"""The backward kernel pads each sequence's working memory by this many rows."""
_MOST_NEW = 5
"""A decoding step's span has its last token and a draft. Each of them then counts as a path of its own."""
_PAGE = 1024
"""The most keys in a page. Each page has GPU threads of its own, so one long context keeps many busy."""
_MOST_PAGES = 2**13
"""All queries together may have this many pages. A cache that is more fragmented is gathered instead."""


class Varlen:
    """The Kernel of a GPU. It reads pages for a decoding step, and packs keys for any other pass."""

    def __init__(self, spans: Sequence[Span], window: int | None, device: torch.device) -> None:
        self._spans = spans
        self._window = window
        self._device = device
        self._tokens = sum(span.new for span in spans)
        self._paged = None
        if all(span.new <= _MOST_NEW for span in spans):
            singles = [Span(span.path[: last + 1], 1) for span in spans for last in range(span.start, len(span.path))]
            pages = [page for block in blocks_of(singles, window).all() for page in _pages(block)]
            self._paged = _Paged.of(pages, self._tokens, device)

    def forward(self, inputs: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        return (self._paged or self._packed).forward(inputs, scale)

    def backward(
        self, inputs: Sequence[Tensor], scale: float, results: Sequence[Tensor], at_output: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._packed.backward(inputs, scale, results, at_output)

    @cached_property
    def _packed(self) -> Cascade:
        most, blocks = max(_KEYS_PER_TOKEN * self._tokens, _LEAST_KEYS), blocks_of(self._spans, self._window)
        own = [_PackedCall(batch, True, self._window, self._device) for batch in _batches(blocks.own, most)]
        batches = [batch for level in blocks.shared for batch in _batches(level, most)]
        return Cascade(own, [_PackedCall(batch, False, None, self._device) for batch in batches])


def _batches(blocks: Sequence[Block], most: int) -> Iterator[Sequence[Block]]:
    start = size = 0
    for number, block in enumerate(blocks):
        if size and size + len(block.slots) + _TILE > most:
            yield blocks[start:number]
            start, size = number, 0
        size += len(block.slots) + _TILE
    yield blocks[start:]


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return upload(np.cumsum([0, *lengths], dtype=np.int32), device)


class _PackedCall:
    """A KernelCall on a copy of its blocks' keys."""

    def __init__(self, blocks: Sequence[Block], is_causal: bool, window: int | None, device: torch.device) -> None:
        self.queries = Places.of_queries(blocks, device)
        self.slots = Places(np.concatenate([block.slots for block in blocks]), device)
        queries = [block.queries for block in blocks]
        keys = [len(block.slots) for block in blocks]
        # Told that no sequence has two queries, the kernel would give its logsumexp in another order.
        longest = max(2, *queries), max(keys)
        self._sequences = _offsets(queries, device), _offsets(keys, device), *longest, 0.0, is_causal
        self._window: dict[str, Any] = {"window_size_left": window - 1, "window_size_right": 0} if window else {}

    def forward(self, inputs: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            *self._laid_out(inputs), *self._sequences, False, scale=scale, **self._window
        )
        return output, logsumexp.T

    def backward(
        self, inputs: Sequence[Tensor], scale: float, results: Sequence[Tensor], at_output: Tensor
    ) -> Sequence[Tensor]:
        output, at_output = (part.to(inputs[1].dtype).contiguous() for part in (results[0], at_output))
        no_dropout = output.new_empty(2, dtype=torch.uint64), output.new_empty(0)
        arguments = at_output, *self._laid_out(inputs), output, results[1].T.contiguous(), *self._sequences
        at_queries, at_keys, at_values = torch.ops.aten._flash_attention_backward(
            *arguments, *no_dropout, scale=scale, **self._window
        )
        return at_queries, at_keys.transpose(0, 1), at_values.transpose(0, 1)

    def _laid_out(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        stored = [self.slots.take(part.transpose(0, 1)) for part in inputs[1:]]
        return [part.contiguous() for part in (inputs[0].to(inputs[1].dtype), *stored)]


def _pages(block: Block) -> Iterator[Block]:
    """Yield the block's keys in runs of consecutive slots."""
    gaps = (1 + np.flatnonzero(np.diff(block.slots) != 1)).tolist()
    for start, stop in pairwise([0, *gaps, len(block.slots)]):
        for first in range(start, stop, _PAGE):
            yield block._replace(depth=block.depth + first, slots=block.slots[first : min(first + _PAGE, stop)])


class _Paged:
    """One token for each path, in one call that reads the keys where they are stored.

    A page is a sequence, which starts at its first slot and has a length of its own (`seqused_k`). The kernel's page
    table would need pages of 256 tokens, and so could not share a prefix up to its last token.
    """

    @classmethod
    def of(cls, pages: Sequence[Block], tokens: int, device: torch.device) -> "_Paged | None":
        pages = sorted(pages, key=lambda page: page.slots[0])
        owners = np.concatenate([np.arange(page.first, page.stop) for page in pages])
        return cls(pages, owners, device) if tokens * np.bincount(owners).max() <= _MOST_PAGES else None

    def __init__(self, pages: Sequence[Block], owners: np.ndarray[Any, Any], device: torch.device) -> None:
        """`owners` has the query of each row, where a row is one query on one page."""
        counts = np.bincount(owners)
        is_used = np.arange(counts.max()) < counts[:, None]
        table = np.zeros(is_used.shape, np.int64)
        table[is_used] = np.argsort(owners, kind="stable")
        self._owners, self._table = upload(owners, device), upload(table, device)
        self._padding = upload(np.where(is_used, 0, -np.inf).astype(np.float32)[..., None, None], device)
        self._rows = [page.queries for page in pages]
        lengths = [len(page.slots) for page in pages]
        end = max(page.slots[-1] for page in pages) + 1
        self._starts = upload(np.array([*(page.slots[0] for page in pages), end], np.int32), device)
        self._lengths = upload(np.array(lengths, np.int32), device)
        self._longest = max(lengths)
        self._offsets: Tensor | None = None

    def forward(self, inputs: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        """No mask is needed, so the query heads of a key head go as G queries, and its keys are read once."""
        keys, values = (part.transpose(0, 1) for part in inputs[1:])
        grouped = torch.unflatten(inputs[0].to(keys.dtype), 0, (keys.shape[1], -1)).permute(2, 1, 0, 3)
        rows = grouped.index_select(0, self._owners).contiguous()  # [rows, G, K, D]
        group = rows.shape[1]
        if self._offsets is None:
            self._offsets = _offsets([group * count for count in self._rows], keys.device)
        sequences = self._offsets, self._starts, group * max(self._rows), self._longest
        parts, weights, *_ = torch.ops.aten._flash_attention_forward(
            rows.flatten(0, 1), keys, values, *sequences, 0.0, False, False, scale=scale, seqused_k=self._lengths
        )
        weights = weights.view(-1, len(rows), group).transpose(0, 1)[self._table] + self._padding  # [n, pages, K, G]
        shares = weights.log_softmax(1)
        parts = parts.view(rows.shape).transpose(1, 2)[self._table]  # [n, pages, K, G, D]
        output = (shares.exp()[..., None] * parts).sum(1)
        return output.flatten(1, 2), (weights[:, 0] - shares[:, 0]).flatten(1)
