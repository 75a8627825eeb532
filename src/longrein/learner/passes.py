"""Running a batch through a network: on the token tree, or a sequence at a time if the model cannot take a tree.

The tree is cut into runs of nodes that fit a budget, which are taken last to first. Each sees its outside ancestors,
its context, as stored keys and values, and leaves a gradient on them. That gradient is carried back to the run that
computes those keys, and so is that of a hybrid's recurrent states. So each node has one backward pass, only a node that
is context for another run has a second forward pass, and memory holds one run and one path.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from longrein.algorithms.examples import Example
from longrein.core.tokens import Indices, Tokens, common_prefix
from longrein.learner.context_parallel import ALONE, ContextGroup
from longrein.learner.objective import Head, Objective
from longrein.learner.run_attention import Context, RunAttention
from longrein.learner.run_states import RunStates
from longrein.learner.sizing import Plan
from longrein.learner.tree import Scores, TokenBatch, TokenTree, pack
from longrein.models.attention import Attend, AttentionScoring, Paths
from longrein.models.attention.blocks import Span
from longrein.models.device import upload
from longrein.models.network import Network
from longrein.models.recurrent import Mix


def run_pass(
    network: Network,
    dtype: torch.dtype,
    batch: Sequence[Example],
    plan: Plan,
    objective: Objective | None = None,
    entropy: bool = False,
    ranks: ContextGroup = ALONE,
) -> Scores:
    """Score each sampled token. With an objective, its gradient is added to the weights'.

    Of several `ranks`, one scores each token, and the others give it 0.
    """
    tree, batch_tokens = pack(batch)
    if tree.keys and network.why_no_tree:
        raise network.no_images()
    head = Head(network, dtype, objective, len(batch_tokens), plan.logit_rows, entropy)
    if ranks.size > 1:
        head.scores.zero_()
    with torch.set_grad_enabled(objective is not None):
        if network.length_matters:
            _backward_calls(head, batch, batch_tokens, plan)
        elif network.why_no_tree:
            _backward_leaves(head, tree, batch_tokens, plan)
        else:
            backward_tree(head, tree, batch_tokens, plan, ranks)
    return head.scores.numpy(force=True)


def _backward_leaves(head: Head, tree: TokenTree, batch_tokens: TokenBatch, plan: Plan) -> None:
    """A sequence from the root to each leaf. It trains the tokens of its own branch, so each is trained once."""
    for branch in tree.branches(range(len(tree))):
        path, here = tree.path(branch[-1]), batch_tokens.within(branch)
        _backward_sequence(head, tree.tokens[path], np.searchsorted(path, here.node), here, plan)


def _backward_calls(head: Head, batch: Sequence[Example], batch_tokens: TokenBatch, plan: Plan) -> None:
    """A sequence for each call, where later tokens would change the positions of earlier ones."""
    for number, example in enumerate(batch):
        tokens = example.call.tokens[:-1]
        rows = np.arange(len(example.call.prompt) - 1, len(tokens))
        _backward_sequence(head, tokens, rows, batch_tokens[batch_tokens.call == number], plan)


def _backward_sequence(head: Head, tokens: Tokens, rows: Indices, batch_tokens: TokenBatch, plan: Plan) -> None:
    network = head.network
    with network.checkpointing(plan.checkpointing or len(tokens) > plan.budget), head.autocast():
        hidden = network.forward_sequence(upload(tokens, network.device).long())
    _backward(head, hidden, rows, batch_tokens)


def backward_tree(head: Head, tree: TokenTree, batch_tokens: TokenBatch, plan: Plan, ranks: ContextGroup) -> None:
    """Add the loss's gradient to the model's weights."""
    runs = tree.split(plan.budget)
    walk = _Walk(head, tree, plan, runs, ranks)
    for run in reversed(runs):
        here = batch_tokens.within(run)
        rows, owners = np.divmod(here.node - run.start, ranks.size)
        _backward(head, walk.forward(run), rows[owners == ranks.rank], here[owners == ranks.rank])


def _backward(head: Head, hidden: Tensor, rows: Indices, batch_tokens: TokenBatch) -> None:
    gradient = head.backward(hidden, rows, batch_tokens)
    if hidden.requires_grad:
        hidden.backward(gradient)


class _Walk:
    """Moves the context from one run to the one before it."""

    def __init__(self, head: Head, tree: TokenTree, plan: Plan, runs: Sequence[range], ranks: ContextGroup) -> None:
        self._head, self._tree, self._plan, self._device = head, tree, plan, head.network.device
        deepest = max(len(tree.path(run.start)) - 1 for run in runs)
        self._context = Context(deepest, torch.device("cpu") if plan.offload else self._device)
        self._states, self._starts = RunStates(tree, runs, self._device, ranks.size), [run.start for run in runs]
        self._ranks = ranks
        self._nodes: Indices = np.arange(0)
        """The nodes of the context."""
        self._positions = _rope_positions(head.network, tree) if tree.keys else None

    def forward(self, run: range) -> Tensor:
        """The run's hidden states."""
        tree, context, dtype, owed_nodes = self._tree, self._context, self._head.dtype, self._nodes
        self._states.forget_from(run.stop)
        self._move_to(tree.path(run.start)[:-1])
        length, nodes = len(self._nodes), np.concatenate([self._nodes, np.arange(run.start, run.stop)])
        spans = [Span(np.searchsorted(nodes, tree.path(piece[-1])), len(piece)) for piece in tree.branches(run)]
        paths, onward = Paths(spans, self._device), upload(np.searchsorted(nodes, owed_nodes), self._device)
        layers: dict[int, RunAttention] = {}

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: AttentionScoring) -> Tensor:
            if layer not in layers:  # a layer that is recomputed asks again
                join, settle = partial(context.joined, layer, length), partial(context.settle, layer, length, onward)
                layers[layer] = RunAttention(paths, scoring, join, settle)
            return layers[layer](queries, torch.stack([keys.to(dtype), values.to(dtype)]))

        with self._head.network.checkpointing(self._plan.checkpointing and torch.is_grad_enabled()):
            return self._forward_tree(nodes[length:], paths, attend, self._states.training(nodes[length:]))

    @torch.no_grad()
    def _move_to(self, path: Indices) -> None:
        """The walk goes down in chunks that fit the budget, and that end where the path leaves a run."""
        start, ends = common_prefix(self._nodes, path), np.append(np.searchsorted(path, self._starts), len(path))
        while start < len(path):
            new = path[start : ends[ends <= start + self._plan.budget].max()]
            paths = Paths([Span(np.arange(start + len(new)), len(new))], self._device)
            self._forward_tree(new, paths, partial(self._store, paths, start), self._states.storing(new))
            start += len(new)
        self._nodes = path

    def _store(
        self,
        paths: Paths,
        start: int,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scoring: AttentionScoring,
    ) -> Tensor:
        own = torch.stack([keys.to(self._head.dtype), values.to(self._head.dtype)])
        self._context.store(layer, start, own)
        return paths.forward([queries, *self._context.joined(layer, start, own)], scoring)[0]

    def _forward_tree(self, new: Indices, paths: Paths, attend: Attend, mix: Mix) -> Tensor:
        ranks, tokens = self._ranks, upload(self._tree.tokens[new], self._device).long()
        attend, mix = ranks.attend(attend, len(new), self._head.dtype), ranks.mix(mix, len(new))
        network, tree = self._head.network, self._tree
        positions = paths.positions if self._positions is None else upload(self._positions[new], self._device)
        features = network.tower.embeddings(tree.keys, tree.tokens[new]) if tree.keys else None
        features = features if features is None else ranks.own(features)
        with self._head.autocast():
            return network.forward_tree(ranks.own(tokens), ranks.own(positions), attend, mix, features)


def _rope_positions(network: Network, tree: TokenTree) -> Indices | None:
    """M-RoPE's positions [nodes, 3], or None if each node's position is its depth."""
    parts = []
    for branch in tree.branches(range(len(tree))):
        if (positions := network.tower.positions(tree.keys, tree.tokens[tree.path(branch[-1])])) is None:
            return None
        parts.append(positions[-len(branch) :].copy())
    return np.concatenate(parts)
