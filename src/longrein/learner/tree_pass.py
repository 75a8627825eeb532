"""Forward and backward over a token tree, in runs of nodes that fit a budget.

Runs are taken last to first. Each sees its outside ancestors, its context, as stored keys and values, and leaves a
gradient on them. That gradient is carried back to the run that computes those keys. So each node has one backward pass,
only a node that is context for another run has a second forward pass, and memory holds one run and one path.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices, common_prefix
from longrein.core.tree import TokenTree
from longrein.learner.head import Head
from longrein.learner.terms import Terms
from longrein.models.attention import Paths, Scoring, Span


def backward_tree(head: Head, tree: TokenTree, terms: Terms, budget: int) -> None:
    """Add the loss's gradient to the model's weights."""
    context = _Context(head, tree, budget)
    owed_nodes = np.arange(0)  # the context of the run taken before
    owed: list[Tensor] = []  # each layer's gradient on it
    for run in reversed(tree.split(budget)):
        context.move_to(tree.path(run.start)[:-1])
        nodes = np.concatenate([context.nodes, np.arange(run.start, run.stop)])
        spans = [Span(np.searchsorted(nodes, tree.path(piece[-1])), len(piece)) for piece in tree.branches(run)]
        given = [layer.detach().requires_grad_() for layer in context.layers]
        hidden, layers = _forward(head, tree, nodes[len(context.nodes) :], spans, given)

        here = terms.within(run)
        outputs, gradients = [hidden], [head.backward(hidden, here.node - run.start, here)]
        if owed:
            onward = torch.from_numpy(np.searchsorted(nodes, owed_nodes)).to(hidden.device)
            outputs += [layer.index_select(2, onward) for layer in layers]
        del layers
        # Nothing that is trained lies before the first keys under some adapters, or before anything with no loss.
        if live := [pair for pair in zip(outputs, gradients + owed, strict=True) if pair[0].requires_grad]:
            torch.autograd.backward([output for output, _ in live], [gradient for _, gradient in live])
        owed_nodes, owed = context.nodes, [layer.grad for layer in given if layer.grad is not None]


class _Context:
    """The keys and values along one path."""

    def __init__(self, head: Head, tree: TokenTree, budget: int) -> None:
        self._head, self._tree, self._budget = head, tree, budget
        self.nodes: Indices = np.arange(0)
        self.layers: list[Tensor] = []
        """[2, K, nodes, D] for each layer; none while the path is empty."""

    @torch.no_grad()
    def move_to(self, path: Indices) -> None:
        kept = common_prefix(self.nodes, path)
        self.layers = [layer[:, :, :kept] for layer in self.layers] if kept else []
        for start in range(kept, len(path), self._budget):
            new = path[start : start + self._budget]
            span = Span(np.arange(start + len(new)), len(new))
            _, self.layers = _forward(self._head, self._tree, new, [span], self.layers)
        self.nodes = path


def _forward(
    head: Head, tree: TokenTree, new: Indices, spans: Sequence[Span], context: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The new nodes' hidden states, and for each layer the context's keys and values with theirs after them."""
    network = head.network
    paths, layers = Paths(spans, network.device), []

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        own = torch.stack([keys.float(), values.float()])  # gradients add up here, which bf16 would round away
        layers.append(torch.cat([context[layer], own], 2) if context else own)
        keys, values = layers[-1].unbind()
        return paths.attend(queries, keys, values, scoring)

    with head.autocast():
        tokens = torch.from_numpy(tree.tokens[new]).to(network.device, torch.long)
        return network.along(tokens, paths.positions, attend), layers
