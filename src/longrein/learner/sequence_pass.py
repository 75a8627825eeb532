"""Forward and backward one sequence at a time, for models that cannot take a tree."""

from collections.abc import Sequence

import numpy as np

from longrein.core.tokens import Indices, Tokens
from longrein.core.tree import TokenTree
from longrein.learner.advantages import Example
from longrein.learner.head import Head
from longrein.learner.plan import Plan
from longrein.learner.terms import Terms
from longrein.models.device import upload


def backward_leaves(head: Head, tree: TokenTree, terms: Terms, plan: Plan) -> None:
    """A sequence from the root to each leaf. It trains the terms of its own branch, so each is trained once."""
    for branch in tree.branches(range(len(tree))):
        path, here = tree.path(branch[-1]), terms.within(branch)
        _backward(head, tree.tokens[path], np.searchsorted(path, here.node), here, plan)


def backward_calls(head: Head, batch: Sequence[Example], terms: Terms, plan: Plan) -> None:
    """A sequence for each call, where later tokens would change the positions of earlier ones."""
    for number, example in enumerate(batch):
        tokens = example.call.tokens[:-1]
        rows = np.arange(len(example.call.prompt) - 1, len(tokens))
        _backward(head, tokens, rows, terms[terms.call == number], plan)


def _backward(head: Head, tokens: Tokens, rows: Indices, terms: Terms, plan: Plan) -> None:
    network = head.network
    with network.checkpointing(plan.checkpointing or len(tokens) > plan.budget), head.autocast():
        hidden = network.plain(upload(tokens, network.device).long())
    gradient = head.backward(hidden, rows, terms)
    if hidden.requires_grad:
        hidden.backward(gradient)
