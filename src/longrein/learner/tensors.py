"""Tensors that may be sharded over ranks, and files that hold them whole."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor


def full_tensor(tensor: Any) -> Tensor:
    """Every rank must call it."""
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered.detach()


def by_layer(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Gathered a layer at a time. What is in no layer comes first."""
    layers: dict[str, list[str]] = {"": []}
    for name in tensors:
        layers.setdefault(found[0] if (found := re.search(r"\.\d+\.", name)) else "", []).append(name)
    for names in layers.values():
        yield {name: full_tensor(tensors[name]) for name in names}


def shard_like(weight: Any, tensor: Tensor) -> Tensor:
    """A copy on the weight's device, and if it has the weight's shape, only of the part that this rank holds."""
    if not hasattr(weight, "placements") or tensor.shape != weight.shape:
        return tensor.to(weight.device, copy=True)
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None).clone()


def is_rank_zero() -> bool:
    return not (
        torch.distributed.is_available() and torch.distributed.is_initialized() and torch.distributed.get_rank()
    )


def part_path(path: Path, number: int) -> Path:
    return path.with_stem(f"{path.stem}-{number:05}")


def load_tensors(path: Path) -> dict[str, Tensor]:
    """From the file, or from its parts. They are mapped, and so take no memory until they are read."""
    files = sorted(path.parent.glob(f"{path.stem}-*{path.suffix}")) or [path]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
