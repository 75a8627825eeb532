"""FlashAttention along paths, which reads each key where it is stored.

Shapes are written with H for query heads, K for key heads, and D for a head's size.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from ctypes import byref, c_double, c_int64, c_void_p
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices, common_prefix
from longrein.models.kernels import library

_NO_WINDOW = 2**31 - 1


class _Heads(ctypes.Structure):
    _fields_ = [("data", c_void_p), *((name, c_int64) for name in ("head", "token", "bytes"))]


class _Layout(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("segments", "slots", "positions")),
        *((name, c_int64) for name in ("segment_count", "queries", "key_heads", "group", "size", "window")),
        ("scale", c_double),
    ]


class Flash:
    """Attention for the last tokens of some paths. Neighbours read their shared keys once (cascade attention)."""

    def __init__(self, paths: Sequence[Indices], counts: Sequence[int]) -> None:
        """A path lists its keys' slots from the root down, and its count says how many of its tokens are new."""
        firsts = np.cumsum([0, *counts]).tolist()
        segments, slots, offset = [], [], 0
        for first, stop, depth, own in _segments(paths):
            segments.append((firsts[first], firsts[stop], depth, len(own), offset))
            slots.append(own)
            offset += len(own)
        positions = np.concatenate([len(path) + np.arange(-n, 0) for path, n in zip(paths, counts, strict=True)])
        self._arrays = [np.array(array, np.int64) for array in (segments, np.concatenate(slots), positions)]
        self._new, self._last_slot = len(positions), int(self._arrays[1].max())
        self._fixed = [*(array.ctypes.data for array in self._arrays), len(segments), self._new]

    def forward(self, inputs: Sequence[Tensor], scale: float, window: int | None) -> tuple[Tensor, Tensor]:
        """`inputs` are queries [H, new, D], and the stored keys and values [K, stored, D].

        Gives the output [new, H, D] and the scores' logsumexp [new, H], in fp32.
        """
        (heads, new, size), inputs = inputs[0].shape, list(map(_readable, inputs))
        results = torch.empty(new, heads, size, dtype=torch.float32), torch.empty(new, heads, dtype=torch.float32)
        library().flash_forward(*self._arguments(inputs, scale, window, results), torch.get_num_threads())
        return results

    def backward(
        self, inputs: Sequence[Tensor], scale: float, window: int | None, results: Sequence[Tensor], at_output: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient at the queries, and at keys and values [2, K, stored, D]. `results` are those of `forward`."""
        inputs, threads = list(map(_readable, [*inputs, at_output.transpose(0, 1)])), torch.get_num_threads()
        key_heads, stored, size = inputs[1].shape
        parts = threads // math.gcd(threads, key_heads)
        at_queries, at_stored = torch.empty_like(results[0]), results[0].new_zeros(parts, 2, key_heads, stored, size)
        arguments = self._arguments(inputs, scale, window, [*results, at_queries, at_stored])
        library().flash_backward(*arguments, stored, parts, threads)
        return at_queries.transpose(0, 1), at_stored.sum(0)

    def _arguments(
        self, inputs: Sequence[Tensor], scale: float, window: int | None, dense: Sequence[Tensor]
    ) -> list[object]:
        (heads, new, size), (key_heads, stored, _) = inputs[0].shape, inputs[1].shape
        assert new == self._new and stored > self._last_slot and inputs[2].shape == (key_heads, stored, size)
        layout = _Layout(*self._fixed, key_heads, heads // key_heads, size, window or _NO_WINDOW, scale)
        strided = [_Heads(part.data_ptr(), *part.stride()[:2], part.itemsize) for part in inputs]
        return [byref(layout), (_Heads * len(inputs))(*strided), *(c_void_p(part.data_ptr()) for part in dense)]


def _readable(heads: Tensor) -> Tensor:
    assert heads.dtype in (torch.float32, torch.bfloat16)
    return heads if heads.stride(-1) == 1 else heads.contiguous()


def _segments(paths: Sequence[Indices]) -> Iterator[tuple[int, int, int, Indices]]:
    """The edges of the paths' radix tree, each as its first path, the one after its last, its depth and its slots."""
    shared = [*(common_prefix(*pair) for pair in pairwise(paths)), 0]
    edges: list[tuple[int, int, int]] = []  # along the latest path: the first path that has it, its start and its end
    for number, (path, onward) in enumerate(zip(paths, shared, strict=True)):
        if (start := edges[-1][2] if edges else 0) < len(path):
            edges.append((number, start, len(path)))
        while edges and edges[-1][2] > onward:
            first, start, end = edges.pop()
            yield first, number + 1, max(start, onward), path[max(start, onward) : end]
            if start < onward:
                edges.append((first, start, onward))
