"""The learner's linear layers and norms on a CPU, through the compiled kernels.

Autocast would keep a bf16 copy of each weight for the backward pass, round the weight's gradient, and then cast and add
it. These read the weight where it is, and add to its gradient in place. So they cannot serve FSDP, whose hooks need it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longrein.models.kernels.linear import Linear, add_gradient, takes
from longrein.models.kernels.norm import RmsNorm
from longrein.models.network import Network
from longrein.models.norms import usual_norms


def compile_parts(network: Network, dtype: torch.dtype) -> None:
    """`dtype` is that of the run's products."""
    if not takes(network.device, dtype):
        return
    for layer in network.module.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
        elif type(layer) is nn.Embedding and layer.weight.requires_grad:
            layer.sparse = True  # A dense gradient for each pass would be as large as the weight.
            layer.register_forward_pre_hook(_with_dense_gradient)
    for norm in () if network.why_no_tree else usual_norms(network.module):
        norm.forward = partial(_norm, norm)


def _with_dense_gradient(layer: nn.Embedding, _: object) -> None:
    if torch.is_grad_enabled():
        _gradient_of(layer.weight)


def _gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def _dtype_of_products(inputs: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else inputs.dtype


def _linear(layer: nn.Linear, inputs: Tensor) -> Any:
    return _Linear.apply(inputs.to(_dtype_of_products(inputs)), layer.weight, layer.bias)  # type: ignore[no-untyped-call]


def _norm(norm: Any, inputs: Tensor) -> Any:
    """Its outputs are cast here once, and not by each layer that takes them."""
    kernel = RmsNorm(norm.weight, norm.variance_epsilon, inputs.dtype, _dtype_of_products(inputs))
    return _Norm.apply(inputs.contiguous(), norm.weight, kernel)  # type: ignore[no-untyped-call]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(state: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        state.weight = weight
        state.save_for_backward(inputs if state.needs_input_grad[1] else None)
        return Linear(weight, bias, inputs.dtype)(inputs)

    @staticmethod
    def backward(state: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (inputs,), weight, rows = state.saved_tensors, state.weight, gradient.reshape(-1, gradient.shape[-1])
        to_inputs, to_weight, to_bias = state.needs_input_grad
        if to_weight:
            add_gradient(_gradient_of(weight), rows, inputs.reshape(-1, inputs.shape[-1]))
        at_inputs = Linear(weight.T, dtype=gradient.dtype)(gradient) if to_inputs else None
        return at_inputs, None, rows.sum(0, dtype=torch.float32) if to_bias else None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(state: Any, inputs: Tensor, weight: Tensor, kernel: RmsNorm) -> Tensor:
        state.kernel = kernel
        state.save_for_backward(inputs)
        return kernel(inputs)

    @staticmethod
    def backward(state: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *state.kernel.backward(*state.saved_tensors, gradient), None
