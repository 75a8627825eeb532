"""The kernel in layer.c: a whole decoder layer of Llama's form, for inference."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices
from longrein.models.kernels import address, library
from longrein.models.kernels.flash import Flash, Layout, as_heads
from longrein.models.kernels.linear import Linear, LinearStruct
from longrein.models.kernels.norm import NormStruct, RmsNorm


class _Layer(ctypes.Structure):
    _fields_ = [("linears", LinearStruct * 4), ("norms", NormStruct * 4)]


class _Pass(ctypes.Structure):
    _fields_ = [("layout", Layout), ("arrays", c_void_p * 7), ("stores", c_int64), ("parts", c_int64)]


class DecoderLayer:
    """Attention with RoPE, and a gated feed-forward part, each after an RMS norm. All its sizes must be even."""

    def __init__(self, linears: Sequence[Linear], norms: Sequence[RmsNorm]) -> None:
        """`linears` go to the queries, keys and values, from the heads, up with a gate, and down.

        `norms` are the layer's two, and then those of the query and key heads, if it has such.
        """
        self._library, self._parts = library(), (linears, norms)
        self._struct = _Layer(tuple(each.struct for each in linears), tuple(each.struct for each in norms))
        self.widest: int = max(each.struct.columns for each in linears)

    def __call__(self, hidden: Tensor, shared: "Pass", stored: Sequence[Tensor]) -> None:
        """Change `hidden` [1, n, columns] in place. `stored` are its cached keys and values [K, slots, D]."""
        assert hidden.is_contiguous() and hidden.shape[1] == shared.rows and hidden.dtype == stored[0].dtype
        arguments = byref(self._struct), byref(shared.struct), as_heads(stored), address(hidden)
        self._library.decoder_layer(*arguments, torch.get_num_threads())


class Pass:
    """What the decoder layers of one pass share."""

    def __init__(
        self,
        flash: Flash,
        layout: Layout,
        widest: int,
        angles: Sequence[Tensor],
        stores: tuple[Indices, Indices],
    ) -> None:
        """`angles` are RoPE's cosines and sines [1, n, D]. `stores` are rows, and the slots that their keys go to."""
        self.rows: int = layout.queries
        parts = flash.parts(layout.key_heads * layout.group, layout.key_heads, torch.get_num_threads())
        scratch = torch.empty(3, parts * self.rows * widest, dtype=torch.float32)
        indices = [torch.from_numpy(np.ascontiguousarray(each, np.int64)) for each in stores]
        self._flash, self._arrays = flash, [*(each.float().contiguous() for each in angles), *indices, *scratch]
        self.struct = _Pass(layout, tuple(map(address, self._arrays)), len(indices[0]), parts)
