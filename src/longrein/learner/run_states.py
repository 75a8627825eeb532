"""The states of a hybrid's recurrent layers, handed from run to run of a tree, and their gradient handed back."""

from bisect import bisect_right
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longrein.core.tokens import Indices
from longrein.learner.tree import TokenTree
from longrein.models.recurrent import Mix, Mixer, Segment, State, scan


class RunStates:
    """Segments end at forks and where runs do, so a node's state is the same in both of its forward passes."""

    def __init__(self, tree: TokenTree, runs: Sequence[range], pieces: int = 1) -> None:
        """With several `pieces`, a run keeps the activations of only one piece at a time, and recomputes them."""
        self._piece = -(-max(map(len, runs)) // pieces) if pieces > 1 else None
        starts = [run.start for run in runs]
        self._parents = {start: start - 1 for start in starts} | dict(zip(tree.starts, tree.parents, strict=True))
        self._ends = np.array(list(self._parents.values()))
        self._crossing = {
            above for node, above in self._parents.items() if bisect_right(starts, above) != bisect_right(starts, node)
        }
        """The nodes that have a child in another run."""
        self._stored: defaultdict[Mixer, dict[int, State]] = defaultdict(dict)
        """Leaves in fp32. Their gradient is what later runs have left on them."""

    def storing(self, nodes: Indices) -> Mix:
        """For a forward pass over nodes of the context."""
        return partial(self._store, self._segments(nodes))

    def training(self, nodes: Indices) -> Mix:
        """For a run's own pass."""
        return partial(self._train, self._segments(nodes))

    def forget_from(self, node: int) -> None:
        for states in self._stored.values():
            for later in [known for known in states if known >= node]:
                del states[later]

    def _segments(self, nodes: Indices) -> list[Segment]:
        cuts = np.isin(nodes[:-1], self._ends) | np.isin(nodes[1:], list(self._parents))
        pieces = np.split(nodes, 1 + np.flatnonzero(cuts | (nodes[1:] % self._piece == 0) if self._piece else cuts))
        return [Segment(self._parents.get(int(p[0]), int(p[0]) - 1), int(p[-1]), len(p)) for p in pieces]

    def _store(self, segments: Sequence[Segment], mixer: Mixer, hidden: Tensor) -> Tensor:
        output = scan(mixer.trainable_step, hidden, segments, ChainMap(new := dict[int, State](), self._stored[mixer]))
        for node in new.keys() & self._crossing:
            self._stored[mixer][node] = {
                name: part.to(torch.float32, copy=True).requires_grad_() for name, part in new[node].items()
            }
        return output

    def _train(self, segments: Sequence[Segment], mixer: Mixer, hidden: Tensor) -> Tensor:
        stored, step = self._stored[mixer], mixer.trainable_step
        if self._piece and torch.is_grad_enabled():
            step = partial(checkpoint, step, use_reentrant=False, preserve_rng_state=False)
        output = scan(step, hidden, segments, ChainMap(new := dict[int, State](), stored))
        owed = [(new[node][name], leaf.grad) for node in new if node in stored for name, leaf in stored[node].items()]
        result: Tensor = _HandOver.apply(output, [gradient for _, gradient in owed], *(state for state, _ in owed))  # type: ignore[no-untyped-call]
        return result


class _HandOver(torch.autograd.Function):
    """The identity on a mixer's output. Its backward pass also gives the states their gradients."""

    @staticmethod
    def forward(state: Any, output: Tensor, gradients: Sequence[Tensor | None], *_: Tensor) -> Tensor:
        state.gradients = gradients
        return output.view_as(output)

    @staticmethod
    def backward(state: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *state.gradients
