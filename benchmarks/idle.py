"""How long eight ranks would wait for each other on the long agent workloads:  python -m benchmarks.idle

The real partition and the real walk over each rank's tree give the passes. Their times come from the FLOPs of Qwen3-8B,
and communication takes none.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from benchmarks.gpu.workloads import Long
from longrein.algorithms.examples import Example
from longrein.learner.context_parallel import ALONE
from longrein.learner.passes import backward_tree
from longrein.learner.ranks.partition import shares_of
from longrein.learner.sizing import Plan
from longrein.learner.tree import pack

RANKS, BUDGET = 8, 16384
WEIGHTS, ATTENTION = 2 * 6.9e9, 4 * 4096 * 36
"""Forward FLOPs for a token, and for a token and each key that it sees."""


def passes(share, budget):
    """Whether each pass has a gradient, and its FLOPs."""
    found = []

    def forward_tree(tokens, positions, *_):
        flops = WEIGHTS * len(tokens) + ATTENTION * float(positions.sum())
        found.append((torch.is_grad_enabled(), flops * (3 if torch.is_grad_enabled() else 1)))
        return tokens

    network = SimpleNamespace(device=torch.device("cpu"), checkpointing=nullcontext, forward_tree=forward_tree)
    head = SimpleNamespace(network=network, dtype=torch.float32, autocast=nullcontext, backward=lambda *_: None)
    backward_tree(head, *pack([example for example in share if len(example.call.prompt)]), Plan(budget, 1), ALONE)
    return found


def idle_share(batch, context_parallel, reshards):
    """Ranks that reshard take their passes together, and those without a gradient first."""
    queues = [passes(share, BUDGET * context_parallel) for share in shares_of(batch, RANKS // context_parallel)]
    busy = [sum(flops for _, flops in queue) for queue in queues]
    elapsed = 0 if reshards else max(busy)
    while reshards and any(queues):
        kind = min(queue[0][0] for queue in queues if queue)
        elapsed += max(queue.pop(0)[1] for queue in queues if queue and queue[0][0] == kind)
    return 1 - sum(busy) / len(busy) / elapsed


def main():
    for spread in (0, 0.5):
        for kind in ("append", "comb"):
            batch = [Example(call, 1, 1) for calls in Long(spread=spread).sequences(kind, 150_000) for call in calls]
            cases = {
                "whole layers": (1, False),
                "resharded": (1, True),
                **{f"split {n} ways": (n, True) for n in (4, 8)},
            }
            shares = (f"{name} {idle_share(batch, *case):.1%}" for name, case in cases.items())
            print(f"{kind}, lengths within {spread:.0%}: {', '.join(shares)}")


if __name__ == "__main__":
    main()
