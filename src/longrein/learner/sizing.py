"""An estimate of the memory that one rank of the learner needs. docs/scaling.md explains its terms."""

from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from longrein.core.errors import InputError
from longrein.learner.config import LearnerConfig
from longrein.learner.head import LOGITS
from longrein.learner.tree_pass import KEPT_KEYS


@dataclass(frozen=True)
class Shape:
    """Counts of numbers. Widths are for one token in one layer."""

    weights: int
    layer_weights: int
    adapted: int
    """The inputs and outputs of all projections, which is the size of an adapter of rank 1."""
    layers: int
    hidden: int
    queries: int
    keys: int
    inner: int
    """The width of the feed-forward part, or of all experts that a token visits."""
    visits: int
    """Those experts, which each take a copy of the token."""

    @classmethod
    def of(cls, config: Any) -> "Shape":
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(config)
        text, parts = config.get_text_config(), dict(module.named_modules())
        layers = [part for part in parts.values() if isinstance(part, GradientCheckpointingLayer)]
        linear = [part for name, part in parts.items() if isinstance(part, nn.Linear) and name.endswith("_proj")]
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        visits = getattr(text, "num_experts_per_tok", None) or 0
        inner = (visits and getattr(text, "moe_intermediate_size", None)) or text.intermediate_size
        return cls(
            weights=sum(weight.numel() for weight in module.parameters()),
            layer_weights=sum(weight.numel() for layer in layers for weight in layer.parameters()) // len(layers),
            adapted=sum(part.in_features + part.out_features for part in linear),
            layers=len(layers),
            hidden=text.hidden_size,
            queries=text.num_attention_heads * head,
            keys=(getattr(text, "num_key_value_heads", None) or text.num_attention_heads) * head,
            inner=inner * (visits or 1),
            visits=visits,
        )

    @classmethod
    def read(cls, folder: Path) -> "Shape":
        try:
            return cls.of(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        except (AttributeError, OSError, ValueError, ZeroDivisionError) as error:
            raise InputError(f"no estimate for this model: {str(error).partition(chr(10))[0]}") from None


def estimate(shape: Shape, config: LearnerConfig, context: int, dtype: torch.dtype, device: str) -> dict[str, int]:
    """Bytes by their use, at the peak of a pass over a path of `context` tokens."""
    b, ranks, run = dtype.itemsize, len(config.device_ids), config.token_budget
    outer = shape.weights - shape.layers * shape.layer_weights
    if config.lora:
        state = b * shape.weights + 16 * config.lora.rank * shape.adapted
        gathered = 2 * b * outer + 3 * b * shape.layer_weights if ranks > 1 else 0
    else:
        state = (20 if config.kl else 16) * shape.weights
        gathered = 12 * outer + (3 * b + 4) * shape.layer_weights if ranks > 1 else 2 * outer + (4 - b) * shape.weights
    read = 8 * shape.keys if device == "cpu" else 2 * b * shape.queries
    """What attention holds of one earlier token in one layer."""
    normed = 2 * shape.hidden + shape.queries + shape.keys
    token = 8 * normed + b * (2 * (1 + shape.visits) * shape.hidden + 2 * shape.queries + 4 * shape.inner)
    return {
        "state": state // ranks,
        "gathered": gathered,
        "activations": shape.layers * (run * token + min(KEPT_KEYS * run, context) * read) + 16 * LOGITS,
        "path": context * (2 * shape.keys * (shape.layers * (b + 4) + 12) + 2 * read + 6 * min(run, context)),
    }


def longest_context(shape: Shape, config: LearnerConfig, memory: int, dtype: torch.dtype, device: str) -> int:
    """0 if none fits."""
    lengths = range(1, 2**24)
    return bisect_right(lengths, memory, key=lambda n: sum(estimate(shape, config, n, dtype, device).values()))
