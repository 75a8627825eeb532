"""Running a batch through a network, by the quickest path that the model allows."""

from collections.abc import Sequence

import torch

from longrein.core.tokens import Logprobs
from longrein.learner.advantages import Example
from longrein.learner.head import Head, Loss
from longrein.learner.plan import Plan
from longrein.learner.sequence_pass import backward_calls, backward_leaves
from longrein.learner.terms import pack
from longrein.learner.tree_pass import backward_tree
from longrein.models.network import Network


def run_pass(
    network: Network,
    dtype: torch.dtype,
    batch: Sequence[Example],
    plan: Plan,
    loss: Loss | None = None,
) -> Logprobs:
    """The logprob of each sampled token. With a loss, its gradient is added to the weights'."""
    tree, terms = pack(batch)
    head = Head(network, dtype, loss, len(terms), plan.logit_rows)
    with torch.set_grad_enabled(loss is not None):
        if network.length_matters:
            backward_calls(head, batch, terms, plan)
        elif network.why_no_tree:
            backward_leaves(head, tree, terms, plan)
        else:
            backward_tree(head, tree, terms, plan)
    return head.logprobs.numpy(force=True)
