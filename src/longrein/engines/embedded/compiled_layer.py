"""A decoder layer of Llama's form on a CPU, as one call of the compiled kernels.

The stock layer takes about thirty operations, and in decoding the small ones cost as much as reading its weights.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from longrein.engines.embedded.cached_attention import CachedAttention
from longrein.models.architecture import attention_heads
from longrein.models.attention.fused import compiled, trusted_kernel
from longrein.models.device import fit_threads
from longrein.models.kernels.layer import DecoderLayer, Pass
from longrein.models.kernels.linear import Linear, takes
from longrein.models.kernels.norm import RmsNorm

_CLASSES = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}


def can_compile(layer: Any, device: torch.device, dtype: torch.dtype) -> bool:
    if type(layer).__name__ not in _CLASSES or not takes(device, dtype):
        return False
    config = layer.mlp.config
    if config.hidden_act != "silu" or config.hidden_size % 2 or config.intermediate_size % 2:
        return False
    return trusted_kernel(device, dtype, attention_heads(config)) is compiled


def side_by_side(layers: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias of one linear layer that has the outputs of all these."""
    weight = torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight
    biases = [weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
    return weight, torch.cat(biases) if any(layer.bias is not None for layer in layers) else None


class CompiledLayer:
    """Stands in for the `forward` of a stock layer. It takes the linear layers' weights, and leaves them empty."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._index, self._scale, self._heads = attention.layer_idx, attention.scaling, attention_heads(mlp.config)[0]
        linears = [
            Linear(*side_by_side([attention.q_proj, attention.k_proj, attention.v_proj])),
            Linear(attention.o_proj.weight, attention.o_proj.bias),
            Linear(*side_by_side([mlp.gate_proj, mlp.up_proj]), is_gated=True),
            Linear(mlp.down_proj.weight, mlp.down_proj.bias),
        ]
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        dtypes = [mlp.up_proj.weight.dtype] * 2
        self._kernel = DecoderLayer(linears, [RmsNorm(norm.weight, norm.variance_epsilon, *dtypes) for norm in norms])
        for part in layer.modules():
            if isinstance(part, nn.Linear):
                part.weight.data = part.weight.new_empty(0)

    def __call__(
        self,
        hidden: Tensor,
        *,
        attention_mask: int | None,
        position_embeddings: Sequence[Tensor],
        attend: CachedAttention,
        **_: Any,
    ) -> Tensor:
        """`attention_mask` is the layer's sliding window."""
        fit_threads(hidden.device)
        stored = attend.kv_cache[self._index]
        if attention_mask not in attend.compiled:
            flash = compiled(attend.spans, attention_mask, hidden.device)
            layout = flash.layout(self._heads, stored[0].shape, self._scale)
            attend.compiled[attention_mask] = Pass(
                flash, layout, self._kernel.widest, position_embeddings, attend.stores
            )
        self._kernel(hidden, attend.compiled[attention_mask], stored)
        return hidden
