"""Forward and backward one sequence at a time, for models that cannot take a tree."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from longrein.core.tokens import Indices, Tokens
from longrein.core.tree import TokenTree
from longrein.learner.advantages import Example
from longrein.learner.head import Head
from longrein.learner.terms import Terms


def backward_leaves(head: Head, tree: TokenTree, terms: Terms, budget: int) -> None:
    """A sequence from the root to each leaf. It trains the terms of its own branch, so each is trained once."""
    for branch in tree.branches(range(len(tree))):
        path, here = tree.path(branch[-1]), terms.within(branch)
        _backward(head, tree.tokens[path], np.searchsorted(path, here.node), here, budget)


def backward_calls(head: Head, batch: Sequence[Example], terms: Terms, budget: int) -> None:
    """A sequence for each call, where later tokens would change the positions of earlier ones."""
    for number, example in enumerate(batch):
        tokens = example.call.tokens[:-1]
        rows = np.arange(len(example.call.prompt) - 1, len(tokens))
        _backward(head, tokens, rows, terms[terms.call == number], budget)


def _backward(head: Head, tokens: Tokens, rows: Indices, terms: Terms, budget: int) -> None:
    network = head.network
    with _recomputing(network.module, len(tokens) > budget), head.autocast():
        hidden = network.plain(torch.from_numpy(tokens).to(network.device, torch.long))
    gradient = head.backward(hidden, rows, terms)
    if hidden.requires_grad:
        hidden.backward(gradient)


@contextmanager
def _recomputing(module: nn.Module, wanted: bool) -> Iterator[None]:
    """transformers recomputes activations only in training mode, which would also switch on dropout."""
    layers = [layer for layer in module.modules() if wanted and isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
