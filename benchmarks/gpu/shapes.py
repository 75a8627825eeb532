"""Models with random weights in real models' shapes. They are built on the device, so only a config is written."""

from contextlib import contextmanager
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longrein.core.engine import Model

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
_SMALL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES = {
    "Qwen3-0.6B": _QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "Qwen3-4B": _QWEN3
    | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
    | {"tie_word_embeddings": True},
    "Qwen3-8B": _QWEN3
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "Qwen3.5-9B": {"model_type": "qwen3_5_text"},  # the defaults of transformers are this model's, and the next one's
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text"},
    "small": {"model_type": "qwen3", **_SMALL},
    "small hybrid": {"model_type": "qwen3_5_text", **_SMALL, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
}
CONTEXT = 131072


def describe(name, folder, device, precision, **changes):
    config = AutoConfig.for_model(**{**SHAPES[name], "max_position_embeddings": CONTEXT, **changes})
    config.save_pretrained(folder)
    return Model(folder, config.vocab_size, CONTEXT, device, precision)


def build(model, dtype, device):
    """The same weights each time."""
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model.folder), dtype=dtype).eval()


@contextmanager
def random_weights(device):
    """longrein builds each model that it would load."""
    with mock.patch("longrein.models.network._load", lambda model, dtype: (build(model, dtype, device), ())):
        yield
