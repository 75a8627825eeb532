"""A Network that FSDP2 shards over ranks.

Each pass gathers every layer, so all ranks must take the same passes in the same order, though their trees differ. They
vote before each, and a rank that needs another kind, or none, takes an idle pass on one token. Where the layers can
stay gathered through a batch, the ranks meet only at its start and its end.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.modules.module import register_module_parameter_registration_hook

from longrein.core.engine import Model
from longrein.learner.run_attention import RunAttention
from longrein.models.architecture import decoder_layers
from longrein.models.attention import Attend, AttentionScoring, Paths
from longrein.models.attention.blocks import Span
from longrein.models.network import Network
from longrein.models.recurrent import Mix


class _Pass(IntEnum):
    NONE = 0
    WITH_GRADIENT = 1
    FORWARD = 2


class ShardedNetwork(Network):
    def __init__(self, model: Model, device: torch.device, frozen: torch.dtype, precision: torch.dtype) -> None:
        """Until `shard`, the weights are the mapped files."""
        self._root: Any = None
        self._target, self._frozen, self._precision = device, frozen, precision
        self._experts, self._in_lockstep = ExpertShards(device), True
        with self._experts.taking():
            super().__init__(model, torch.device("cpu"), None)

    def shard(self) -> None:
        """A layer at a time is read, and cut down to this rank's part."""
        self.device, root = self._target, _Root(self.module)
        mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
        for layer in reversed(decoder_layers(self.module)):
            fully_shard(self._widen(layer), mesh=mesh, mp_policy=MixedPrecisionPolicy(self._precision, torch.float32))
            self._experts.restore(layer)
        # The embeddings and the output layer stay gathered through a pass, so the head needs no rank but its own.
        self._root = fully_shard(self._widen(root), mesh=mesh, reshard_after_forward=False)
        self._dummy_pass(_Pass.FORWARD)  # FSDP notes at the first pass which weights are trained
        self._root.reshard()

    def forward_tree(
        self, tokens: Tensor, positions: Tensor, attend: Attend, mix: Mix | None = None, features: Tensor | None = None
    ) -> Tensor:
        return self._in_step(partial(super().forward_tree, tokens, positions, attend, mix, features))

    def forward_sequence(self, tokens: Tensor) -> Tensor:
        return self._in_step(partial(super().forward_sequence, tokens))

    @contextmanager
    def batch(self, *, reshards: bool, with_gradient: bool) -> Iterator[None]:
        """Every rank must enter it, and then takes as many passes as it needs."""
        if not reshards:
            self._set_lockstep(False)
            self._dummy_pass(_Pass.FORWARD)
        yield
        if reshards:
            self._synchronize(_Pass.NONE)
        else:
            self._set_lockstep(True)
            self._dummy_pass(_Pass.WITH_GRADIENT if with_gradient else _Pass.FORWARD)  # It reduces, and reshards.
        self._root.reshard()

    def _set_lockstep(self, wanted: bool) -> None:
        self._in_lockstep = wanted
        self._root.set_requires_gradient_sync(wanted)
        self._root.set_reshard_after_backward(wanted)
        for layer in cast(list[Any], decoder_layers(self.module)):
            layer.set_reshard_after_forward(wanted)

    def _widen(self, module: nn.Module) -> nn.Module:
        for weight in module.parameters():
            if not hasattr(weight, "placements"):
                weight.data = weight.data.to(torch.float32 if weight.requires_grad else self._frozen)
        return module

    def _in_step(self, forward: Callable[[], Tensor]) -> Tensor:
        if self._root is None:
            return forward()
        if self._in_lockstep:
            self._synchronize(_Pass.WITH_GRADIENT if torch.is_grad_enabled() else _Pass.FORWARD)
        return self._gathered(forward)

    def _synchronize(self, wanted: _Pass) -> None:
        while True:
            dist.all_reduce(vote := torch.tensor(wanted.value), dist.ReduceOp.MAX)
            if vote == wanted:
                return
            self._dummy_pass(_Pass(int(vote)))

    def _dummy_pass(self, kind: _Pass) -> None:
        token, paths = self._probe(1), Paths([Span(np.arange(1), 1)], self.device)

        def attend(_: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: AttentionScoring) -> Tensor:
            own = torch.stack([keys, values]).to(self._precision)
            return RunAttention(paths, scoring, torch.clone, torch.clone)(queries, own)

        on_tree = partial(Network.forward_tree, self, token, paths.positions, attend)
        mixed = torch.autocast(self.device.type, torch.bfloat16, self._precision == torch.bfloat16, cache_enabled=False)
        with torch.set_grad_enabled(kind == _Pass.WITH_GRADIENT), mixed:
            hidden = self._gathered(partial(Network.forward_sequence, self, token) if self.why_no_tree else on_tree)
        if hidden.requires_grad:
            torch.autograd.backward(hidden, torch.zeros_like(hidden))

    def _gathered(self, forward: Callable[[], Tensor]) -> Tensor:
        hidden: Tensor = self._root(forward)
        if hidden.requires_grad:  # all ranks must reduce the same weights, also one whose run has no loss
            for weight in self.module.get_output_embeddings().parameters():
                if weight.requires_grad and weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
        return hidden


class _Root(nn.Module):
    """Gives FSDP one entry to a model of which only parts are called."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        return run().clone()


class ExpertShards:
    """Loads a mixture of experts a layer at a time.

    Most weights stay in their mapped files until they are sharded. But transformers joins a layer's experts into one
    tensor as it reads them, which would leave a copy of them all in each rank's host memory.
    """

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
