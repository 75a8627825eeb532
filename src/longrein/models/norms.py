"""Finding a stock model's RMS norms, so that one operation can take the place of each."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def usual_norms(module: nn.Module) -> Iterator[Any]:
    """Yield those that `fused_norm` can stand in for. A class of norm that computes something else is left out."""
    is_usual: dict[type, bool] = {}
    for norm in module.modules():
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon"):
            if type(norm) not in is_usual:
                is_usual[type(norm)] = _is_usual(norm)
            if is_usual[type(norm)]:
                yield norm


def fused_norm(norm: Any, hidden: Tensor) -> Tensor:
    return nn.functional.rms_norm(hidden, hidden.shape[-1:], norm.weight.to(hidden.dtype), norm.variance_epsilon)


def _is_usual(norm: nn.Module) -> bool:
    generator = torch.Generator().manual_seed(0)
    weight, hidden = torch.randn(2, *norm.get_parameter("weight").shape, generator=generator, device="cpu")
    trial = copy.copy(norm)
    trial._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
    return torch.allclose(trial.forward(hidden), fused_norm(trial, hidden), atol=1e-5)
