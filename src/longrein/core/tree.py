"""The token tree: sequences of ids with each shared prefix held once.

Nodes are numbered depth first. So a branch is a run of consecutive nodes, and any run of nodes has all its outside
ancestors on one path, the one above its first node.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from longrein.core.tokens import Indices, Tokens, as_tokens, common_prefix

_ROOT = -1


@dataclass(frozen=True, eq=False)
class TokenTree:
    tokens: Tokens
    """The id at each node."""
    starts: Sequence[int]
    """The first node of each branch."""
    parents: Sequence[int]
    """The node that each branch hangs from."""
    ends: Sequence[int]
    """The last node of each sequence that the tree was made of."""

    @classmethod
    def of(cls, sequences: Sequence[Tokens]) -> "TokenTree":
        """In sorted order, a sequence shares more with the one before it than with any earlier one."""
        parts, starts, parents, ends = [as_tokens([])], [], [], [0] * len(sequences)
        previous, path, size = as_tokens([]), np.arange(0), 0
        for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
            sequence = sequences[index]
            shared = common_prefix(previous, sequence)
            if shared < len(previous) or size == 0:
                starts.append(size)
                parents.append(int(path[shared - 1]) if shared else _ROOT)
            parts.append(sequence[shared:])
            path = np.concatenate([path[:shared], np.arange(size, size + len(sequence) - shared)])
            previous, size = sequence, size + len(sequence) - shared
            ends[index] = int(path[-1])
        return cls(np.concatenate(parts), starts, parents, ends)

    def __len__(self) -> int:
        return len(self.tokens)

    def path(self, node: int) -> Indices:
        """The nodes from the root down to this one. A node's place in its path is its position."""
        parts = []
        while node != _ROOT:
            branch = bisect_right(self.starts, node) - 1
            parts.append(np.arange(self.starts[branch], node + 1))
            node = self.parents[branch]
        return np.concatenate(parts[::-1])

    def branches(self, nodes: range) -> list[range]:
        """A run of nodes, cut into its unbranched pieces."""
        inside = self.starts[bisect_right(self.starts, nodes.start) : bisect_right(self.starts, nodes.stop - 1)]
        return [range(*bounds) for bounds in pairwise([nodes.start, *inside, nodes.stop])]

    def split(self, budget: int) -> list[range]:
        """Runs of at most `budget` nodes. A branch is cut only if it is longer than that."""
        cuts = [0]
        for branch in self.branches(range(len(self))):
            if branch.stop - cuts[-1] > budget and branch.start > cuts[-1]:
                cuts.append(branch.start)
            cuts += range(cuts[-1] + budget, branch.stop, budget)
        return [range(*bounds) for bounds in pairwise([*cuts, len(self)])]
