"""A learner in this process. `LearnerProtocol` says what its verbs do."""

import math
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor

from longrein.algorithms.examples import Example
from longrein.core.engine import Model, Weights
from longrein.core.errors import JobError
from longrein.core.loss import Loss
from longrein.core.tokens import Logprobs
from longrein.learner import DIVERGED, Scorer, saving
from longrein.learner.compiled_parts import compile_parts
from longrein.learner.config import LearnerConfig
from longrein.learner.objective import MinibatchLoss, Objective
from longrein.learner.passes import run_pass
from longrein.learner.planner import Planner
from longrein.learner.saving import by_layer, full_tensor, is_rank_zero, load_tensors, shard_like
from longrein.learner.sizing import Plan
from longrein.learner.tree import Scores
from longrein.models.adapters import rounded_stochastically
from longrein.models.device import choose, release_memory, tune
from longrein.models.network import Network
from longrein.models.published import Published
from longrein.system.heap import Trimmer

if TYPE_CHECKING:
    from longrein.learner.lora import Adapter


class Learner:
    def __init__(
        self,
        config: LearnerConfig,
        model: Model,
        seed: int = 0,
        reference: Path | None = None,
        teacher: Path | None = None,
    ) -> None:
        """`reference` and `teacher` are the folders of those scorers. With LoRA, the reference is `model` itself."""
        self._config = config
        self._busy = threading.Lock()
        """An engine may ask for the weights' files while the learner works."""
        self._updates, self._trimmer = 0, Trimmer()
        device, self._dtype = choose(model.device, model.precision)
        tune(device)
        self.planner = Planner(config, model, device, self._dtype, has_reference=reference is not None)
        self._adapter: Adapter | None = None
        with self.planner.holding_state():
            # What is trained is fp32, since bf16 would round a small update away.
            self.network = self._load(model, device, self._dtype if config.lora else torch.float32)
            self._published = Published(model.folder, self.network.module, self.network.unexpected)
            self._networks: dict[Scorer, Network] = {"policy": self.network}
            if config.lora:
                from longrein.learner import lora  # peft is an extra

                self._adapter = lora.Adapter(
                    self.network.module, model.folder, config.lora, seed, self._published.prefix
                )
            elif reference:
                self._networks["reference"] = self._load(replace(model, folder=reference), device, torch.float32)
                self._networks["reference"].share_tower(self.network)
            if teacher:
                self._networks["teacher"] = self._load(replace(model, folder=teacher), device, self._dtype)
            for network in self._networks.values():
                self._settle(network)
        self._parameters = {name: w for name, w in self.network.module.named_parameters() if w.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self._parameters.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        self.why_no_tree, self.device_type = self.network.why_no_tree, device.type

    def forward(self, batch: Sequence[Example], scorer: Scorer = "policy") -> Logprobs:
        adapter = self._adapter if scorer == "reference" else None
        with self._busy, adapter.off() if adapter else nullcontext():
            logprobs: Logprobs = self._pass(self.network if adapter else self._networks[scorer], batch)[0]
        release_memory(self.network.device)
        return logprobs

    def forward_backward(self, batch: Sequence[Example], loss: Loss) -> tuple[Logprobs, dict[str, float]]:
        on_device, entropy = MinibatchLoss(loss, batch, self.network.device), "entropy" in loss.needs
        with self._busy:
            objective: Objective = on_device.in_chunks
            if not loss.per_token:
                objective = on_device.linearised(self._pass(self.network, batch, entropy=entropy))
            scores = self._pass(self.network, batch, objective, entropy)
        # The metrics are computed on the CPU, to wait for a GPU only once.
        return scores[0], MinibatchLoss(loss, batch, torch.device("cpu")).metrics(scores)

    def optim_step(self, lr: float, scale: float = 1.0) -> float:
        with self._busy:
            if scale != 1:
                torch._foreach_mul_(self._gradients(), scale)
            clipped = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._config.max_grad_norm)
            if math.isfinite(norm := float(full_tensor(clipped))):
                self._optimizer.param_groups[0]["lr"] = lr
                self._updates += 1
                with self.planner.holding_state():
                    self._optimizer.step()
            self._optimizer.zero_grad()
        release_memory(self.network.device)
        self._trimmer.after_step()
        return norm

    def reset_optimizer(self) -> None:
        self._optimizer.state.clear()
        release_memory(self.network.device)

    def weights(self, version: int = 0) -> Weights:
        unmerged = self._adapter.unmerged() if self._adapter else None
        return Weights(version, self._tensors(), partial(self._write, self._updates), self._send, unmerged)

    def save(self, model: Path, optimizer: Path, adapter: Path | None = None) -> None:
        norm = torch.nn.utils.get_total_norm(weight.detach() for weight in self._parameters.values())
        if not torch.isfinite(full_tensor(norm)):
            raise JobError(f"the weights are no longer finite. {DIVERGED}")
        # A run with LoRA resumes from the adapter, so its merged model is only for serving.
        self._save_model(model, self._dtype if self._adapter else torch.float32)
        if self._adapter and adapter:
            self._adapter.save(adapter)
        state = self._optimizer.state
        tensors = {f"{key}/{name}": t for name, w in self._parameters.items() for key, t in state.get(w, {}).items()}
        self._save_tensors(tensors, optimizer)

    def restore(self, optimizer: Path, adapter: Path | None = None) -> None:
        if self._adapter and adapter:
            self._adapter.load(adapter)
        for entry, tensor in load_tensors(optimizer).items():
            key, _, name = entry.partition("/")
            weight = self._parameters[name]
            self._optimizer.state[weight][key] = shard_like(weight, tensor)

    def _write(self, updates: int, folder: Path) -> None:
        write = self._adapter.save if self._adapter else partial(self._save_model, dtype=self._dtype, served=True)
        with self._busy:
            if updates == self._updates:
                write(folder)

    def _send(self, sender: Callable[[Iterator[Mapping[str, Tensor]]], Any]) -> Any:
        """Every rank gathers each layer, and the first one sends it."""
        layers = by_layer(ChainMap(dict(self.network.buffers), cast(Any, self._tensors())))
        buckets = (self.network.as_published(layer, self._dtype) for layer in layers)
        result = sender(buckets) if is_rank_zero() else None
        for _ in layers:
            pass
        return result

    def _load(self, model: Model, device: torch.device, dtype: torch.dtype) -> Network:
        return Network(model, device, dtype)

    def _settle(self, network: Network) -> None:
        """The network has all its weights now, an adapter's too."""
        compile_parts(network, self._dtype)

    def _pass(
        self, network: Network, batch: Sequence[Example], objective: Objective | None = None, entropy: bool = False
    ) -> Scores:
        def attempt(plan: Plan) -> Scores:
            if objective:
                self._optimizer.zero_grad()
            return run_pass(network, self._dtype, batch, plan, objective, entropy)

        if objective and self._gradients():  # A second attempt would lose the gradient of the earlier passes.
            return run_pass(network, self._dtype, batch, self.planner.plan_for(batch), objective, entropy)
        return self.planner.retrying(attempt, batch)

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._parameters.values() if weight.grad is not None]

    def _tensors(self) -> Mapping[str, Tensor]:
        return self._adapter or {name: weight.detach() for name, weight in self._parameters.items()}

    def _save_model(self, folder: Path, dtype: torch.dtype, *, served: bool = False) -> None:
        """A server gets a tied weight under each of its names, since vLLM on a CPU would keep its old output layer."""
        layers = by_layer(self._tensors())
        if not is_rank_zero():
            for _ in layers:  # Every rank takes part in gathering them.
                pass
            return
        if self._adapter and dtype == torch.bfloat16:
            layers = rounded_stochastically(layers, self.network.device)
        else:
            layers = saving.cast(layers, dtype)
        saving.write_model(self.network, layers, folder, self.network.tied if served else self._published.names)
        self._published.complete(folder, dtype)

    def _save_tensors(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        saving.write_parts(by_layer(tensors), path, save_file)
