"""One rank of a sharded learner. Every rank gets the same calls, and gives the same answers.

A batch comes with the prompts of only this rank's share. The other replies come too, since a loss may read them all.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from longrein.algorithms.examples import Example
from longrein.core.engine import Model
from longrein.core.errors import InputError
from longrein.learner.config import LearnerConfig
from longrein.learner.context_parallel import ALONE, ContextGroup
from longrein.learner.learner import Learner
from longrein.learner.objective import Objective
from longrein.learner.passes import run_pass
from longrein.learner.ranks.network import ShardedNetwork
from longrein.learner.saving import by_layer, part_path
from longrein.learner.sizing import Plan
from longrein.learner.tree import Scores
from longrein.models.device import upload
from longrein.models.network import Network


class ShardedLearner(Learner):
    def __init__(self, config: LearnerConfig, *arguments: Any) -> None:
        """Neighbouring ranks form a context group, so that its all-to-alls stay within a machine."""
        super().__init__(config, *arguments)
        self._context_group = ALONE
        if (size := config.context_parallel) > 1:
            if self.why_no_tree:
                raise InputError(f"learner.context_parallel: it needs the token tree, but {self.why_no_tree}")
            mesh = init_device_mesh(self.network.device.type, (dist.get_world_size() // size, size))
            self._context_group = ContextGroup(size, dist.get_rank() % size, mesh.get_group(1))

    def write(self, folder: Path) -> None:
        """For an engine that is a server."""
        write = self.weights().write
        assert write
        write(folder)

    def send(self, sender: Callable[[Iterator[Mapping[str, Tensor]]], Any]) -> Any:
        return self._send(sender)

    def dump(self, part: str, path: Path) -> None:
        """For an engine in another process. `part` is an attribute of the Weights, such as `unmerged.base`."""
        self._save_tensors(attrgetter(part)(self.weights()), path, self._dtype)

    def _load(self, model: Model, device: torch.device, dtype: torch.dtype) -> Network:
        return ShardedNetwork(model, device, dtype, self._dtype)

    def _settle(self, network: Network) -> None:
        assert isinstance(network, ShardedNetwork)
        network.shard()

    def _pass(
        self, network: Network, batch: Sequence[Example], objective: Objective | None = None, entropy: bool = False
    ) -> Scores:
        assert isinstance(network, ShardedNetwork)
        share = [number for number, example in enumerate(batch) if len(example.call.prompt)]
        own, bounds = [batch[number] for number in share], np.cumsum([0, *(len(e.call.reply.ids) for e in batch)])
        scores = np.zeros((1 + entropy, bounds[-1]), np.float32)
        dist.all_reduce(reshards := torch.tensor(int(self.planner.reshards_for(own))))
        plan = self._agree(self.planner.plan_for(own, bool(reshards))) if share else None
        with network.batch(reshards=bool(reshards), with_gradient=objective is not None):
            if plan:
                places = np.concatenate([np.arange(bounds[number], bounds[number + 1]) for number in share])
                objective = objective and _for_share(objective, upload(places, network.device), dist.get_world_size())
                # A rank cannot start again alone, so running out of memory ends the job.
                scores[:, places] = run_pass(network, self._dtype, own, plan, objective, entropy, self._context_group)
        dist.all_reduce(torch.from_numpy(scores))
        return scores

    def _agree(self, plan: Plan) -> Plan:
        """The ranks of a context group have the same share, but may not have the same free memory."""
        if (ranks := self._context_group).size == 1:
            return plan
        dist.all_gather_object(plans := [plan] * ranks.size, plan, ranks.group)
        fields = zip(*map(astuple, plans), strict=True)
        return Plan(*(pick(values) for pick, values in zip((min, min, max, max), fields, strict=True)))

    def _save_tensors(self, tensors: Mapping[str, Tensor], path: Path, dtype: torch.dtype | None = None) -> None:
        """The ranks take turns at the layers, and each writes once the others have theirs."""
        ranks, due = dist.get_world_size(), {}
        for number, part in enumerate(by_layer(tensors)):
            if number % ranks == dist.get_rank():
                due[part_path(path, number)] = {name: tensor.to("cpu", dtype) for name, tensor in part.items()}
            if number % ranks == ranks - 1:
                _write(due)
        _write(due)


def _for_share(objective: Objective, places: Tensor, ranks: int) -> Objective:
    """`places` are those of a rank's tokens in the batch. FSDP averages the gradients, and we need their sum."""
    return lambda index, scores: ranks * objective(places[index], scores)


def _write(files: dict[Path, dict[str, Tensor]]) -> None:
    while files:
        path, tensors = files.popitem()
        save_file(tensors, path)
