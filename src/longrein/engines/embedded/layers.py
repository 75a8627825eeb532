"""What the sampler changes in a stock model's layers: packed weights, fused norms, and a LoRA adapter."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from longrein.engines.embedded.compiled_layer import CompiledLayer, can_compile, side_by_side
from longrein.models import kernels
from longrein.models.kernels.linear import Linear, takes
from longrein.models.norms import fused_norm, usual_norms

_USUAL_ROWS = 64
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Layers that models call on the same input."""


def pack_weights(module: nn.Module, *, whole_layers: bool) -> None:
    """Lay out a CPU model's weights for their kernels once, in copies. Call it again when the weights change.

    With `whole_layers`, a decoder layer may be compiled as a whole. It then needs the tree, and runs no hooks.
    """
    weight = next(module.parameters(), None)
    if whole_layers and weight is not None and can_compile(module, weight.device, weight.dtype):
        module.forward = CompiledLayer(module)
        return
    if isinstance(module.forward, CompiledLayer):
        del module.forward
    layers = {name: layer for name, layer in module.named_children() if _can_pack(layer)}
    groups = [[layers.pop(name) for name in names] for names in _SIBLINGS if layers.keys() >= set(names)]
    for group in [*groups, *([layer] for layer in layers.values())]:
        packed = _PackedLinears(group)
        for place, layer in enumerate(group):
            layer.forward = partial(packed.output, place)
    for child in module.children():
        pack_weights(child, whole_layers=whole_layers)


def _can_pack(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or layer.weight.device.type != "cpu":
        return False
    if takes(layer.weight.device, layer.weight.dtype):
        return True
    if not torch.backends.mkldnn.is_available() or not kernels.has_avx2():
        return False
    return layer.weight.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _one_dnn(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")


class _PackedLinears:
    """One product gives the outputs of all its layers. Each is kept until it is asked for."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._sizes = [layer.out_features for layer in layers]
        weight, bias = side_by_side(layers)
        self._multiply = (Linear if takes(weight.device, weight.dtype) else _one_dnn)(weight, bias)
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def output(self, place: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or place not in self._outputs:
            whole = self._multiply(inputs)
            if len(self._sizes) == 1:
                return whole
            self._outputs = dict(enumerate(whole.split_with_sizes(self._sizes, -1)))
        self._inputs = inputs if len(self._outputs) > 1 else None
        return self._outputs.pop(place)


def fuse_norms(module: nn.Module) -> None:
    """Make each RMS norm one operation. transformers' own take eight, which are half of a decoding step's kernels.

    The architecture must take the tree.
    """
    for norm in usual_norms(module):
        norm.forward = partial(fused_norm, norm)


def attach_adapter(module: nn.Module, adapter: Mapping[str, Tensor]) -> list[RemovableHandle]:
    """Run a LoRA adapter beside the linear layers, as the learner does.

    `adapter` is that of `Unmerged`. It is copied, and removing the hooks frees the copy.
    """
    hooks = []
    for name in {key.rpartition(".")[0] for key in adapter}:
        layer = module.get_submodule(name)
        down, up = (adapter[f"{name}.{part}"].to(layer.get_parameter("weight"), copy=True) for part in ("down", "up"))
        hooks.append(layer.register_forward_hook(partial(_add_product, down, up.T)))
    return hooks


def _add_product(down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    narrow = nn.functional.linear(inputs[0], down)
    return torch.addmm(output.flatten(0, -2), narrow.flatten(0, -2), up).view(output.shape)
