"""The kernels in linear.c: the products of a linear layer, in fp32 or in bf16."""

import ctypes
from ctypes import byref, c_int64, c_void_p

import torch
from torch import Tensor, nn

from longrein.models.kernels import address, library, runs_on


def takes(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether they should multiply these. In bf16, oneDNN is faster unless the CPU multiplies in pairs."""
    return runs_on(device) and (dtype == torch.float32 or (dtype == torch.bfloat16 and bool(library().has_pairs())))


class LinearStruct(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("tiles", "bias")),
        *((name, c_int64) for name in ("depth", "columns", "is_gated", "is_half")),
    ]


class _Matrix(ctypes.Structure):
    _fields_ = [("numbers", c_void_p), ("sizes", c_int64 * 5)]


class Linear:
    """A linear layer that keeps a copy of its weight, in tiles of outputs."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None, *, is_gated: bool = False
    ) -> None:
        """`weight` is [outputs, inputs]. A gated layer gives SiLU of its first half of outputs, times the second.

        It multiplies in `dtype`, which by default is the weight's.
        """
        self._library, self._dtype = library(), dtype or weight.dtype
        self._outputs, self._inputs = len(weight) >> is_gated, weight.shape[1]

        def in_tiles(rows: Tensor, dtype: torch.dtype) -> Tensor:
            if is_gated:
                return torch.stack([_packed(half.T, dtype) for half in rows.chunk(2)], 1)
            return _packed(rows.T, dtype)

        self._tiles = in_tiles(weight, self._dtype)
        self._bias = bias if bias is None else in_tiles(bias[:, None], torch.float32)
        sizes = self._tiles.shape[-2], self._outputs, is_gated, self._dtype == torch.bfloat16
        self.struct = LinearStruct(address(self._tiles), address(self._bias), *sizes)

    def __call__(self, inputs: Tensor) -> Tensor:
        *leading, size = inputs.shape
        assert size == self._inputs and inputs.dtype == self._dtype
        rows, outputs = inputs.numel() // size, inputs.new_empty((*leading, self._outputs))
        if size * inputs.itemsize % 4:  # Each row must be whole words.
            inputs = nn.functional.pad(inputs, (0, 1))
        inputs = inputs.contiguous()
        self._library.linear(byref(self.struct), address(inputs), None, address(outputs), rows, torch.get_num_threads())
        return outputs


def add_gradient(gradient: Tensor, at_outputs: Tensor, inputs: Tensor) -> None:
    """Add to a weight's gradient in fp32, given that at its layer's outputs [n, outputs] and the inputs [n, inputs]."""
    assert gradient.is_contiguous() and gradient.dtype == torch.float32
    assert gradient.shape == (at_outputs.shape[1], inputs.shape[1]) and len(at_outputs) == len(inputs)
    if len(inputs):
        left, right = Linear(at_outputs.T), Linear(inputs.T, dtype=at_outputs.dtype)
        library().add_gradient(byref(left.struct), byref(right.struct), address(gradient), torch.get_num_threads())


def _packed(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a matrix [depth, columns] as words [tiles, depth, a tile's columns]."""
    assert {matrix.dtype, dtype} <= {torch.float32, torch.bfloat16}
    matrix, is_paired = matrix if 1 in matrix.stride() else matrix.contiguous(), dtype == torch.bfloat16
    (depth, columns), tile = matrix.shape, library().tile_size()
    tiles = matrix.new_empty(-(-columns // tile), (depth + is_paired) >> is_paired, tile, dtype=torch.int32)
    described = _Matrix(address(matrix), (depth, columns, *matrix.stride(), matrix.itemsize == 2))
    library().pack(byref(described), address(tiles), is_paired, torch.get_num_threads())
    return tiles
