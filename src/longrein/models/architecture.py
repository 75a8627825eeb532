"""What a model's architecture says of it, without its weights."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from longrein.core.errors import InputError
from longrein.models.vision import multimodal_type, why_no_images

_TREE_MODELS = (
    *("gemma", "gemma2", "gemma3_text", "gpt_oss", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "phimoe"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
    *("granitemoehybrid", "lfm2", "lfm2_moe", "nemotron_h", "olmo_hybrid"),
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
)
"""Architectures that are tested to see earlier tokens only through their attention function and their mixers."""
_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses to adapt the `out_proj` of these architectures."""
_NOT_ADAPTED = {"gate", "router", "shared_expert_gate", "lm_head"}
"""Routers, and the output layer."""


def meta_model(folder: Path) -> Any:
    """Build the model in this folder on the meta device, where it takes no memory."""
    try:
        config = text_model_options(folder).get("config") or AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config)
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise InputError(f"model: cannot load {folder}: {str(error).partition(chr(10))[0]}") from None


def text_model_options(folder: Path) -> dict[str, Any]:
    """Give what AutoModelForCausalLM needs to load the text model alone. Raises ValueError if it cannot."""
    if not (kind := multimodal_type(folder)):
        return {}
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return {}
    if kind != "idefics3":
        raise ValueError(why_no_images(kind))
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    return {"config": config.text_config, "key_mapping": {r"^model\.text_model\.": "model."}}


def decoder_layers(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, GradientCheckpointingLayer)]


def recurrent_layers(module: nn.Module) -> list[nn.Module]:
    """Return a hybrid's mixers. Each is a child of a decoder layer, and holds a convolution."""
    children = [child for layer in decoder_layers(module) for child in layer.children()]
    return [child for child in children if any(isinstance(part, nn.Conv1d) for part in child.children())]


def linear_layers(module: Any) -> dict[str, nn.Linear]:
    """Return the layers that LoRA can adapt, by their paths. Experts that are stored as one tensor are none."""
    refused = "out_proj" if module.config.model_type in _MAMBA else None
    layers = module.get_decoder().named_modules()
    return {path: layer for path, layer in layers if type(layer) is nn.Linear and path.rpartition(".")[2] != refused}


def lora_targets(module: Any) -> list[str]:
    """Name the layers that LoRA adapts by default."""
    paths = (path.split(".") for path in linear_layers(module))
    return sorted({path[-1] for path in paths if _NOT_ADAPTED.isdisjoint(path)})


def attention_heads(config: Any) -> tuple[int, int, int]:
    """Return the number of query heads, the number of key heads, and a head's size."""
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, size


def why_no_tree(config: Any) -> str | None:
    """Say why the config rules out the token tree, if it does. A Network also tries a small tree."""
    if config.model_type not in _TREE_MODELS:
        return f"{config.model_type} is not among the architectures that are known to take one"
    return "its positions depend on the length of the sequence" if length_matters(config) else None


def check_context_parallel(degree: int, folder: Path) -> None:
    """Raise InputError if the model's attention heads cannot be shared out among this many ranks."""
    if degree == 1:
        return
    config = meta_model(folder).config
    if reason := why_no_tree(config):
        raise InputError(f"learner.context_parallel: it needs a model that takes the token tree, but {reason}")
    if (key_heads := attention_heads(config.get_text_config())[1]) % degree:
        allowed = ", ".join(str(n) for n in range(1, key_heads + 1) if key_heads % n == 0)
        raise InputError(
            f"learner.context_parallel: {degree} does not divide the model's key heads; take one of {allowed}"
        )


def length_matters(config: Any) -> bool:
    """Return whether a token's state depends on how long the sequence is that it comes in."""
    kinds = _rope_types(config)
    is_scaled_phimoe = config.model_type == "phimoe" and kinds != ["default"]
    return is_scaled_phimoe or any("dynamic" in kind or kind == "longrope" for kind in kinds)


def _rope_types(config: Any) -> list[str]:
    """Return the types of rotary embedding. Models with several kinds of layer have a set of parameters for each."""
    parameters = getattr(config, "rope_parameters", None) or {}
    sets = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    return [str(each.get("rope_type", "default")) for each in sets]
