"""The kernels in layer.c: a linear layer, and a whole decoder layer of Llama's form, for inference."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_double, c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor, nn

from longrein.core.tokens import Indices
from longrein.models.kernels import library, runs_on
from longrein.models.kernels.flash import Flash, Layout, as_heads


def takes(weight: Tensor) -> bool:
    """Whether they serve weights like this one. In bf16, oneDNN is faster unless the CPU multiplies in pairs."""
    if not runs_on(weight.device):
        return False
    return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and bool(library().has_pairs()))


class _Linear(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("tiles", "bias")),
        *((name, c_int64) for name in ("depth", "columns", "is_gated", "is_half")),
    ]


class _Layer(ctypes.Structure):
    _fields_ = [("linears", _Linear * 4), ("gains", c_void_p * 4), ("epsilon", c_double)]


class _Pass(ctypes.Structure):
    _fields_ = [("layout", Layout), ("arrays", c_void_p * 7), ("stores", c_int64), ("parts", c_int64)]


class Linear:
    """A linear layer that keeps a copy of its weight, in tiles of outputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, is_gated: bool = False) -> None:
        """`weight` is [outputs, inputs]. A gated layer gives SiLU of its first half of outputs, times the second."""
        self._library, self._dtype, tile = library(), weight.dtype, library().tile_size()
        self._outputs, self._inputs = len(weight) >> is_gated, weight.shape[1]
        self._padding = -self._inputs % (4 // weight.itemsize)

        def in_tiles(rows: Tensor) -> Tensor:
            halves = rows.unflatten(0, (1 + is_gated, -1))
            if missing := -self._outputs % tile:
                halves = nn.functional.pad(halves, (0, 0, 0, missing))
            return halves.unflatten(1, (-1, tile)).permute(1, 0, 3, 2).contiguous()

        self._tiles = in_tiles(self._padded(weight).view(torch.int32))
        self._bias = bias if bias is None else in_tiles(bias.float()[:, None])
        sizes = self._tiles.shape[2], self._outputs, is_gated, weight.itemsize == 2
        self.struct = _Linear(self._tiles.data_ptr(), _address(self._bias), *sizes)

    def __call__(self, inputs: Tensor) -> Tensor:
        *leading, size = inputs.shape
        assert size == self._inputs and inputs.dtype == self._dtype
        rows, inputs, outputs = (
            inputs.numel() // size,
            self._padded(inputs),
            inputs.new_empty((*leading, self._outputs)),
        )
        self._library.linear(
            byref(self.struct), _address(inputs), None, _address(outputs), rows, torch.get_num_threads()
        )
        return outputs

    def _padded(self, rows: Tensor) -> Tensor:
        """Each row is whole words."""
        return (nn.functional.pad(rows, (0, self._padding)) if self._padding else rows).contiguous()


class DecoderLayer:
    """Attention with RoPE, and a gated feed-forward part, each after an RMS norm. All its sizes must be even."""

    def __init__(self, linears: Sequence[Linear], gains: Sequence[Tensor], epsilon: float) -> None:
        """`linears` go to the queries, keys and values, from the heads, up with a gate, and down.

        `gains` are those of the two norms, and then of the norms of the query and key heads, if it has such.
        """
        self._library, self._linears = library(), linears
        self._gains = [each.to(torch.float32, copy=True) for each in gains]
        self._struct = _Layer(tuple(each.struct for each in linears), tuple(map(_address, self._gains)), epsilon)
        self.widest: int = max(each.struct.columns for each in linears)

    def __call__(self, hidden: Tensor, shared: "Pass", stored: Sequence[Tensor]) -> None:
        """Change `hidden` [1, n, columns] in place. `stored` are its cached keys and values [K, slots, D]."""
        assert hidden.is_contiguous() and hidden.shape[1] == shared.rows and hidden.dtype == stored[0].dtype
        arguments = byref(self._struct), byref(shared.struct), as_heads(stored), _address(hidden)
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
        self.struct = _Pass(layout, tuple(map(_address, self._arrays)), len(indices[0]), parts)


def _address(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())
