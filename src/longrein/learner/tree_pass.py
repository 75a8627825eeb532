"""Forward and backward over a token tree, in runs of nodes that fit a budget.

Runs are taken last to first. Each sees its outside ancestors, its context, as stored keys and values, and leaves a
gradient on them. That gradient is carried back to the run that computes those keys. So each node has one backward pass,
only a node that is context for another run has a second forward pass, and memory holds one run and one path.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longrein.core.tokens import Indices, common_prefix
from longrein.core.tree import TokenTree
from longrein.learner.head import Head
from longrein.learner.terms import Terms
from longrein.models.attention import Attend, Paths, Scoring
from longrein.models.blocks import Span

KEPT_KEYS = 8
"""Attention keeps its keys for the backward pass up to this many budgets. Past that, it is computed again."""


def backward_tree(head: Head, tree: TokenTree, terms: Terms, budget: int) -> None:
    """Add the loss's gradient to the model's weights."""
    context = _Context(head, tree, budget)
    for run in reversed(tree.split(budget)):
        hidden = context.forward(run)
        here = terms.within(run)
        gradient = head.backward(hidden, here.node - run.start, here)
        if hidden.requires_grad:
            hidden.backward(gradient)


class _Context:
    """The keys and values along one path, and the gradient that later runs have left on them."""

    def __init__(self, head: Head, tree: TokenTree, budget: int) -> None:
        self._head, self._tree, self._budget, self._device = head, tree, budget, head.network.device
        self._nodes: Indices = np.arange(0)
        self._stored: dict[int, Tensor] = {}
        """[2, K, nodes, D] by layer, in the run's precision."""
        self._owed: dict[int, Tensor] = {}
        """The same shape, in fp32."""

    def forward(self, run: range) -> Tensor:
        """The run's hidden states."""
        tree, owed_nodes = self._tree, self._nodes
        self._move_to(tree.path(run.start)[:-1])
        nodes = np.concatenate([self._nodes, np.arange(run.start, run.stop)])
        spans = [Span(np.searchsorted(nodes, tree.path(piece[-1])), len(piece)) for piece in tree.branches(run)]
        paths = Paths(spans, self._device, self._head.dtype)
        onward = torch.from_numpy(np.searchsorted(nodes, owed_nodes)).to(self._device)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            settle = partial(self._settle, layer, onward)
            own = torch.stack([keys, values])
            keys, values = _Joined.apply(self._stored.get(layer), own, settle).unbind()  # type: ignore[no-untyped-call]
            return paths.attend(queries, keys, values, scoring)

        def within_memory(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            if torch.is_grad_enabled() and paths.kept(len(nodes), scoring) > KEPT_KEYS * self._budget:
                arguments = layer, queries, keys, values, scoring
                return cast(Tensor, checkpoint(attend, *arguments, use_reentrant=False, preserve_rng_state=False))
            return attend(layer, queries, keys, values, scoring)

        return self._along(nodes[len(self._nodes) :], paths, within_memory)

    def _settle(self, layer: int, onward: Tensor, gradient: Tensor) -> Tensor:
        """Add what is owed to the gradient on context and run. Keep the context's part, and give the run's."""
        if layer in self._owed:
            gradient = gradient.index_add(2, onward, self._owed.pop(layer))
        self._owed[layer] = gradient[:, :, : len(self._nodes)].clone()
        return gradient[:, :, len(self._nodes) :]

    @torch.no_grad()
    def _move_to(self, path: Indices) -> None:
        kept = common_prefix(self._nodes, path)
        self._stored = {layer: stored[:, :, :kept] for layer, stored in self._stored.items() if kept}
        for start in range(kept, len(path), self._budget):
            new = path[start : start + self._budget]
            paths = Paths([Span(np.arange(start + len(new)), len(new))], self._device, self._head.dtype)
            self._along(new, paths, partial(self._store, paths))
        self._nodes = path

    def _store(self, paths: Paths, layer: int, queries: Tensor, keys: Tensor, values: Tensor, how: Scoring) -> Tensor:
        own = torch.stack([keys, values]).to(self._head.dtype)
        self._stored[layer] = torch.cat([self._stored[layer], own], 2) if layer in self._stored else own
        keys, values = self._stored[layer].unbind()
        return paths.attend(queries, keys, values, how)

    def _along(self, new: Indices, paths: Paths, attend: Attend) -> Tensor:
        with self._head.autocast():
            tokens = torch.from_numpy(self._tree.tokens[new]).to(self._device, torch.long)
            return self._head.network.along(tokens, paths.positions, attend)


class _Joined(torch.autograd.Function):
    """The context's keys and values with a run's after them. In fp32, since gradients add up here."""

    @staticmethod
    def forward(state: Any, stored: Tensor | None, own: Tensor, settle: Callable[[Tensor], Tensor]) -> Tensor:
        state.settle = settle
        return torch.cat([part.float() for part in (stored, own) if part is not None], 2)

    @staticmethod
    def backward(state: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, state.settle(gradient), None
