"""Linear layers whose weights are laid out for oneDNN once, not in every call."""

import torch
from torch import Tensor, nn

_USUAL_ROWS = 64


def pack_linears(module: nn.Module) -> None:
    """Have a CPU model's linear layers use packed copies of their weights. Call it again when the weights change."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.device.type == "cpu" and _is_supported(layer.weight.dtype):
            layer.forward = _Packed(layer)  # type: ignore[method-assign,assignment]


def _is_supported(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class _Packed:
    def __init__(self, layer: nn.Linear) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_ROWS)
        self._bias = layer.bias

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, self._weight, self._bias, "none", [], "")
        return outputs
