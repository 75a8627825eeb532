"""The kernels in norm.c: an RMS norm and its gradient."""

import ctypes
from ctypes import byref, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from longrein.models.kernels import address, library


class NormStruct(ctypes.Structure):
    _fields_ = [("gains", c_void_p), ("sizes", c_int64 * 3), ("epsilon", c_double)]


class RmsNorm:
    def __init__(self, weight: Tensor, epsilon: float, reads: torch.dtype, writes: torch.dtype) -> None:
        """It keeps a copy of the weight. `reads` and `writes` are the dtypes of its inputs and outputs."""
        assert {reads, writes} <= {torch.float32, torch.bfloat16}
        self._gains, self._reads, self._writes = weight.detach().to(torch.float32, copy=True), reads, writes
        self.struct = NormStruct(
            address(self._gains), (len(weight), reads.itemsize == 2, writes.itemsize == 2), epsilon
        )

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = inputs.new_empty(inputs.shape, dtype=self._writes)
        library().rms_norm(byref(self.struct), address(inputs), address(outputs), *self._work(inputs))
        return outputs

    def backward(self, inputs: Tensor, at_outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient at the inputs, and that at the weight in fp32."""
        assert (at_outputs.shape, at_outputs.dtype) == (inputs.shape, self._writes)
        rows, threads = self._work(inputs)
        at_inputs, at_gains = torch.empty_like(inputs), self._gains.new_zeros(threads, len(self._gains))
        arrays = inputs, at_outputs.contiguous(), at_inputs, at_gains
        library().rms_norm_backward(byref(self.struct), *map(address, arrays), rows, threads)
        return at_inputs, at_gains.sum(0)

    def _work(self, inputs: Tensor) -> tuple[int, int]:
        """Return the number of rows, and of threads."""
        assert inputs.is_contiguous() and (inputs.shape[-1], inputs.dtype) == (len(self._gains), self._reads)
        return inputs.numel() // len(self._gains), torch.get_num_threads()
