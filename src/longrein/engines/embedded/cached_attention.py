"""The attention of one pass of the sampler, on its KV cache."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices
from longrein.models.attention import AttentionScoring, Paths
from longrein.models.attention.blocks import Span
from longrein.models.device import upload
from longrein.models.kernels.layer import Pass


class CachedAttention:
    """An Attend that stores the new keys and values first. So one span may see those of another."""

    def __init__(
        self,
        kv_cache: Mapping[int, Sequence[Tensor]],
        spans: Sequence[Span],
        stores: tuple[Indices, Indices],
        device: torch.device,
    ) -> None:
        """`stores` are rows of the pass, and the slots that their keys and values go to. A row may go to several."""
        self.kv_cache, self.spans, self.stores = kv_cache, spans, stores
        self.paths = Paths(spans, device)
        self.compiled: dict[int | None, Pass] = {}
        """Compiled layers attend by themselves, and keep here what they share, by their sliding window."""
        rows, slots = stores
        self._rows = None if np.array_equal(rows, np.arange(len(rows))) else upload(rows, device)
        self._slots = upload(slots, device)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: AttentionScoring) -> Tensor:
        for stored, new in zip(self.kv_cache[layer], (keys, values), strict=True):
            stored.index_copy_(1, self._slots, new if self._rows is None else new.index_select(1, self._rows))
        return self.paths.forward([queries, *self.kv_cache[layer]], scoring)[0]
