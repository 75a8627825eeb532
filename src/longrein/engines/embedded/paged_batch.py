"""Paged attention while decoding on a CPU: the compiled kernel reads the keys in the store, so none are copied."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices
from longrein.models.attention import Scoring
from longrein.models.kernels.flash import Flash


class PagedBatch:
    """Serves one decoding step in the place of a DecodeBatch."""

    is_full, copied = True, 0

    def __init__(self, paths: Sequence[Indices], store: Tensor) -> None:
        """`paths` are sorted, and end with their new tokens' slots. `store` is [layers, 2, K, slots, D]."""
        self._flash, self._keys, self._values = Flash(paths, [1] * len(paths)), *store.unbind(1)
        self._slots = torch.from_numpy(np.array([path[-1] for path in paths]))

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        keys = self._keys[layer].index_copy_(1, self._slots, keys)
        values = self._values[layer].index_copy_(1, self._slots, values)
        return self._flash.forward((queries, keys, values), scoring.scale, scoring.window)[0].to(values.dtype)

    def finish_step(self, slots: Tensor) -> None:
        """`attend` has stored the new keys and values already."""
