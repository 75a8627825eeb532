"""Running a batch through a network, by the quickest path that the model allows."""

from collections.abc import Sequence

import torch

from longrein.algorithms.examples import Example
from longrein.learner.context_parallel import ALONE, ContextGroup
from longrein.learner.head import Head
from longrein.learner.objective import Objective
from longrein.learner.plan import Plan
from longrein.learner.sequence_pass import backward_calls, backward_leaves
from longrein.learner.token_batch import Scores, pack
from longrein.learner.tree_pass import backward_tree
from longrein.models.network import Network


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
    head = Head(network, dtype, objective, len(batch_tokens), plan.logit_rows, entropy)
    if ranks.size > 1:
        head.scores.zero_()
    with torch.set_grad_enabled(objective is not None):
        if network.length_matters:
            backward_calls(head, batch, batch_tokens, plan)
        elif network.why_no_tree:
            backward_leaves(head, tree, batch_tokens, plan)
        else:
            backward_tree(head, tree, batch_tokens, plan, ranks)
    return head.scores.numpy(force=True)
