"""The LM head's linear layer, with its weights cast once, and with logits in fp32 if those are wanted."""

from typing import Any

import torch
from torch import Tensor, nn


class OutputLayer(nn.Module):
    def __init__(self, layer: nn.Linear, dtype: torch.dtype, *, fp32: bool) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight.to(dtype), layer.bias
        self._widens = fp32 and dtype != torch.float32

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.weight.dtype)
        if not self._widens:
            return nn.functional.linear(hidden, self.weight, self.bias)
        product: Tensor = _Unrounded.apply(hidden.flatten(0, -2), self.weight)  # type: ignore[no-untyped-call]
        product = product.view(*hidden.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


class _Unrounded(torch.autograd.Function):
    """A bf16 product whose fp32 sums are not rounded. On a GPU that costs no more than the rounded one."""

    @staticmethod
    def forward(state: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        state.save_for_backward(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            if hidden.is_cuda and "dtype" in torch.ops.aten.mm.overloads():  # from torch 2.8 on
                return torch.mm(hidden, weight.T, out_dtype=torch.float32)
            return hidden.float() @ weight.float().T

    @staticmethod
    def backward(state: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = state.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ hidden if state.needs_input_grad[1] else None
