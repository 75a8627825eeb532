"""The learner: a batch in; metrics and new weights out."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file

from longrein.core.engine import Model, Weights
from longrein.core.errors import JobError
from longrein.learner.advantages import Example
from longrein.learner.config import LearnerConfig
from longrein.learner.head import Head
from longrein.learner.loss import policy_loss
from longrein.learner.sequence_pass import backward_calls, backward_leaves
from longrein.learner.terms import pack, sampled_logprobs
from longrein.learner.tree_pass import backward_tree
from longrein.models.device import choose, keep_freed_memory
from longrein.models.network import Network

log = logging.getLogger(__name__)


class Learner:
    def __init__(self, config: LearnerConfig, model: Model, version: int = 0) -> None:
        self._config, self._version = config, version
        device, self._dtype = choose(model.device, model.precision)
        if device.type == "cpu":
            keep_freed_memory()
        self.network = Network(model, device, torch.float32)  # bf16 would round a small update away
        self._parameters = dict(self.network.module.named_parameters())
        self._optimizer = torch.optim.AdamW(
            self._parameters.values(), lr=config.lr, betas=config.betas, weight_decay=0.0, fused=True
        )
        if self.network.why_no_tree:
            log.info("Training on whole sequences, not on a token tree: %s.", self.network.why_no_tree)

    def step(self, batch: Sequence[Example]) -> dict[str, float]:
        """One update. An empty batch changes nothing but the version."""
        metrics = self._update(batch) if batch else {}
        self._version += 1
        if self._version == self._config.warm_steps:
            self._optimizer.state.clear()  # the moments of another loss would set the size of RL's first steps
        return metrics

    def backward(self, batch: Sequence[Example]) -> NDArray[np.float32]:
        """Add the batch's gradient to the weights', and give the logprob of each sampled token."""
        tree, terms = pack(batch)
        head = Head(self.network, self._dtype, partial(policy_loss, config=self._config), len(terms))
        if self.network.length_matters:
            backward_calls(head, batch, terms, self._config.token_budget)
        elif self.network.why_no_tree:
            backward_leaves(head, tree, terms, self._config.token_budget)
        else:
            backward_tree(head, tree, terms, self._config.token_budget)
        return head.logprobs

    def weights(self) -> Weights:
        return Weights(self._version, {name: weight.detach() for name, weight in self._parameters.items()})

    def save(self, model: Path, optimizer: Path) -> None:
        """Write a folder that transformers loads, and the optimiser's state as a file."""
        self.network.module.save_pretrained(model)
        state = self._optimizer.state
        tensors = {f"{key}/{name}": t for name, w in self._parameters.items() for key, t in state.get(w, {}).items()}
        save_file(tensors, optimizer)

    def restore(self, optimizer: Path) -> None:
        """Take up the optimiser's state that `save` wrote beside these weights."""
        for entry, tensor in load_file(optimizer, str(self.network.device)).items():
            key, _, name = entry.partition("/")
            self._optimizer.state[self._parameters[name]][key] = tensor.clone()  # the file may be pruned

    def _update(self, batch: Sequence[Example]) -> dict[str, float]:
        logprobs = self.backward(batch)
        gap = float(np.abs(logprobs - sampled_logprobs(batch)).mean())  # NaN on a teacher's tokens
        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._config.max_grad_norm))
        if not math.isfinite(norm):
            raise JobError(f"the gradient of step {self._version + 1} is not finite; lower learner.lr")
        if gap > self._config.max_gap:
            raise JobError(
                f"sampler and learner differ by {gap:.3f} in mean logprob at step {self._version + 1}, which is past "
                f"learner.max_gap ({self._config.max_gap}); precision=fp32 shows whether rounding is the cause"
            )
        self._optimizer.param_groups[0]["lr"] = self._config.lr_of(self._version + 1)
        self._optimizer.step()
        self._optimizer.zero_grad()
        fit = {"warm_start_loss": -float(logprobs.mean())} if math.isnan(gap) else {"gap": gap}
        return {**fit, "grad_norm": norm, "trained_tokens": len(logprobs)}
