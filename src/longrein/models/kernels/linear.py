"""A linear layer in fp32, for inference. It is made for the few rows of a decoding step."""

from ctypes import c_void_p

import torch
from torch import Tensor

from longrein.models.kernels import library


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """It keeps a copy of the weight [outputs, inputs], in tiles of outputs."""
        assert weight.dtype == torch.float32
        (self._outputs, self._inputs), self._bias, tile = weight.shape, bias, library().tile_size()
        if missing := -self._outputs % tile:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, missing))
        self._tiles = weight.reshape(-1, tile, self._inputs).mT.contiguous()

    def __call__(self, inputs: Tensor) -> Tensor:
        *leading, size = inputs.shape
        assert size == self._inputs and inputs.dtype == torch.float32
        inputs, outputs = inputs.contiguous(), inputs.new_empty((*leading, self._outputs))
        pointers = (c_void_p(part.data_ptr()) for part in (inputs, self._tiles, outputs))
        library().linear(*pointers, inputs.numel() // size, size, self._outputs, torch.get_num_threads())
        return outputs if self._bias is None else outputs.add_(self._bias)
