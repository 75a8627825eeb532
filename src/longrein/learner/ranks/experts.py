"""Loading a mixture of experts a layer at a time.

Most weights stay in their mapped files until they are sharded. But transformers joins a layer's experts into one
tensor as it reads them, which would leave a copy of them all in each rank's host memory.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook


class ExpertShards:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shards: dict[tuple[nn.Module, str], Tensor] = {}

    @contextmanager
    def taking(self) -> Iterator[None]:
        """While a model loads, take this rank's experts from each layer, and leave zeros that take no memory."""
        with (
            patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
            register_module_parameter_registration_hook(self._take),
        ):
            yield

    @torch.no_grad()
    def restore(self, layer: nn.Module) -> None:
        """Put them back, once FSDP has sharded the layer."""
        for module, name in [key for key in self._shards if key[0] in set(layer.modules())]:
            getattr(module, name).to_local().copy_(self._shards.pop((module, name)))

    def _take(self, module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if weight.ndim == 3 and not weight.is_meta and weight.is_floating_point() and not isinstance(module, nn.Conv1d):
            size = -(-len(weight) // dist.get_world_size())
            self._shards[module, name] = weight.data[dist.get_rank() * size :][:size].to(self._device, copy=True)
            # Pages that are only read are all the kernel's one page of zeros.
            weight.data = torch.from_numpy(np.zeros(weight.nbytes, np.uint8)).view(weight.dtype).view(weight.shape)
