"""The kernel in flash.c. Shapes are written with H for query heads, K for key heads, and D for a head's size."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref, c_double, c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices
from longrein.models.kernels import address, library

_NO_WINDOW = 2**31 - 1
_TILES_A_THREAD = 4
"""With fewer tiles of queries than this, the threads share each tile's keys."""


class _Heads(ctypes.Structure):
    _fields_ = [("data", c_void_p), *((name, c_int64) for name in ("head", "token", "bytes"))]


def as_heads(tensors: Sequence[Tensor]) -> object:
    """Describe tensors [heads, tokens, D] to a kernel."""
    return (_Heads * len(tensors))(*(_Heads(part.data_ptr(), *part.stride()[:2], part.itemsize) for part in tensors))


class Layout(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("segments", "slots", "positions")),
        *(
            (name, c_int64)
            for name in ("segment_count", "queries", "key_heads", "group", "size", "window", "takes_few")
        ),
        ("scale", c_double),
    ]


class Flash:
    """FlashAttention for blocks of queries and keys, in one call that reads each key where it is stored."""

    def __init__(
        self,
        blocks: Sequence[tuple[int, int, int, Indices]],
        positions: Indices,
        window: int | None,
        is_invariant: bool,
    ) -> None:
        """A block has its first query, the one after its last, its first key's position, and its keys' slots.

        If it is invariant, a query is rounded alike however many others its block has, and decoding is slower.
        """
        self._is_invariant = is_invariant
        offsets = np.cumsum([0, *(len(slots) for *_, slots in blocks)])
        segments = [(*bounds, len(slots), offsets[number]) for number, (*bounds, slots) in enumerate(blocks)]
        slots = np.concatenate([slots for *_, slots in blocks])
        self._arrays = [np.asarray(array, np.int64) for array in (segments, slots, positions)]
        self._new, self._tile = len(positions), library().tile_size()
        self._last_slot = int(slots.max())
        self._window = window or _NO_WINDOW
        self._fixed = [*(array.ctypes.data for array in self._arrays), len(segments), self._new]

    def forward(self, inputs: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        """Return the output [new, H, D] and the scores' logsumexp [new, H], in fp32.

        `inputs` are queries [H, new, D], and the stored keys and values [K, stored, D].
        """
        heads, new, size = inputs[0].shape
        inputs = list(map(_readable, inputs))
        threads = torch.get_num_threads()
        parts = self.parts(heads, len(inputs[1]), threads)
        results = [torch.empty(parts * new, heads, *last, dtype=torch.float32) for last in ([size], [])]
        library().flash_forward(*self._arguments(inputs, scale, results), parts, threads)
        return results[0][:new], results[1][:new]

    def backward(
        self, inputs: Sequence[Tensor], scale: float, results: Sequence[Tensor], at_output: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient at the queries, and at keys and values [2, K, stored, D].

        `results` are those of `forward`.
        """
        inputs = list(map(_readable, [*inputs, at_output.transpose(0, 1)]))
        threads = torch.get_num_threads()
        results = [part.float().contiguous() for part in results]
        key_heads, stored, size = inputs[1].shape
        parts = threads // math.gcd(threads, key_heads)
        at_queries = torch.empty_like(results[0])
        at_stored = results[0].new_zeros(parts, 2, key_heads, stored, size)
        arguments = self._arguments(inputs, scale, [*results, at_queries, at_stored])
        library().flash_backward(*arguments, stored, parts, threads)
        return at_queries.transpose(0, 1), at_stored.sum(0)

    def layout(self, heads: int, stored: torch.Size, scale: float) -> Layout:
        """`stored` is the shape of the stored keys."""
        key_heads, slots, size = stored
        assert slots > self._last_slot
        return Layout(*self._fixed, key_heads, heads // key_heads, size, self._window, not self._is_invariant, scale)

    def parts(self, heads: int, key_heads: int, threads: int) -> int:
        """Return among how many threads each tile's keys are dealt out."""
        tiles = key_heads * -(-self._new * heads // key_heads // self._tile)
        return 1 if self._is_invariant or tiles >= _TILES_A_THREAD * threads else threads // math.gcd(threads, tiles)

    def _arguments(self, inputs: Sequence[Tensor], scale: float, dense: Sequence[Tensor]) -> list[object]:
        heads, new, size = inputs[0].shape
        assert new == self._new and inputs[1].shape == inputs[2].shape and inputs[1].shape[2] == size
        layout = self.layout(heads, inputs[1].shape, scale)
        return [byref(layout), as_heads(inputs), *map(address, dense)]


def _readable(heads: Tensor) -> Tensor:
    assert heads.dtype in (torch.float32, torch.bfloat16)
    return heads if heads.stride(-1) == 1 else heads.contiguous()
