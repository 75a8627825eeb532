"""Running a batch through a network, by the quickest path that the model allows."""

from collections.abc import Sequence

import torch

from longrein.algorithms.advantages import Example
from longrein.core.tokens import Logprobs
from longrein.learner.head import Head, Loss
from longrein.learner.plan import Plan
from longrein.learner.sequence_pass import backward_calls, backward_leaves
from longrein.learner.token_batch import pack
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
    tree, batch_tokens = pack(batch)
    head = Head(network, dtype, loss, len(batch_tokens), plan.logit_rows)
    with torch.set_grad_enabled(loss is not None):
        if network.length_matters:
            backward_calls(head, batch, batch_tokens, plan)
        elif network.why_no_tree:
            backward_leaves(head, tree, batch_tokens, plan)
        else:
            backward_tree(head, tree, batch_tokens, plan)
    return head.logprobs.numpy(force=True)
