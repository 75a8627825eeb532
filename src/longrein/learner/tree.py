"""A batch as a token tree, and as one row for each sampled token, tied to the node that predicts it."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longrein.algorithms.examples import Example
from longrein.core.image_keys import ImageKeys
from longrein.core.tokens import Indices, Tokens, as_tokens, common_prefix

_ROOT = -1
Scores = NDArray[np.float32]
"""A row with the logprob of each sampled token, and if the loss needs it, a second one with the entropy there."""


@dataclass(frozen=True, eq=False)
class TokenTree:
    tokens: Tokens
    """The id at each node. Those of images are negative, and `keys` knows them."""
    starts: Sequence[int]
    """The first node of each branch."""
    parents: Sequence[int]
    """The node that each branch hangs from."""
    ends: Sequence[int]
    """The last node of each sequence that the tree was made of."""
    keys: ImageKeys = field(default_factory=ImageKeys)

    @classmethod
    def of(cls, sequences: Iterable[Tokens]) -> "TokenTree":
        parts, starts, parents, ends = [as_tokens([])], [], [], dict[int, int]()
        previous, path, size = as_tokens([]), np.arange(0), 0
        for sequence, shared, lengths in depth_first(sequences):
            if shared < len(previous) or size == 0:
                starts.append(size)
                parents.append(int(path[shared - 1]) if shared else _ROOT)
            parts.append(sequence[shared:])
            path = np.concatenate([path[:shared], np.arange(size, size + len(sequence) - shared)])
            previous, size = sequence, size + len(sequence) - shared
            ends |= {number: int(path[length - 1]) for number, length in lengths.items()}
        return cls(np.concatenate(parts), starts, parents, [ends[number] for number in range(len(ends))])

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
        """Runs of at most `budget` nodes. A branch is cut only if it is longer than that.

        Its last pieces are then the full ones, which leaves the fewest nodes as context for another run.
        """
        cuts = [0]
        for branch in self.branches(range(len(self))):
            first_end = branch.start + 1 + (len(branch) - 1) % budget
            if first_end - cuts[-1] > budget:
                cuts.append(branch.start)
            cuts += range(first_end, branch.stop, budget)
        return [range(*bounds) for bounds in pairwise([*cuts, len(self)])]


def depth_first(sequences: Iterable[Tokens]) -> Iterator[tuple[Tokens, int, dict[int, int]]]:
    """The sequences in sorted order, in which each shares more with the one before it than with any earlier one.

    One that the next continues is folded into that, so a long episode is held once. Each comes with the length that it
    shares, and with the lengths, by their numbers, of those that it stands for.
    """
    kept: list[tuple[Tokens, dict[int, int]]] = []
    for number, sequence in enumerate(sequences):
        lengths = kept.pop()[1] if kept and common_prefix(kept[-1][0], sequence) == len(kept[-1][0]) else {}
        lengths[number] = len(sequence)
        kept.append((sequence, lengths))
    previous = as_tokens([])
    for sequence, lengths in sorted(kept, key=lambda each: each[0].tobytes()):
        yield sequence, common_prefix(previous, sequence), lengths
        previous = sequence


@dataclass(frozen=True, eq=False)
class TokenBatch:
    """Columns of equal length. Several rows share a node where episodes shared a context."""

    index: Indices
    """The token's place among all sampled tokens of the batch."""
    call: Indices
    node: Indices
    target: Indices
    temperature: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "TokenBatch":
        return TokenBatch(**{name: values[rows] for name, values in vars(self).items()})

    def within(self, nodes: range) -> "TokenBatch":
        """The rows lie in the order of their nodes."""
        return self[slice(*np.searchsorted(self.node, [nodes.start, nodes.stop]))]


def sequences_of(batch: Sequence[Example], keys: ImageKeys) -> Iterator[Tokens]:
    """A reply's last token predicts nothing, so it needs no node."""
    return (keys.keyed(example.call.tokens[:-1], example.call.images) for example in batch)


def pack(batch: Sequence[Example]) -> tuple[TokenTree, TokenBatch]:
    """All calls as one tree."""
    keys = ImageKeys()
    tree = replace(TokenTree.of(sequences_of(batch, keys)), keys=keys)
    replies = [example.call.reply for example in batch]
    lengths = [len(reply.ids) for reply in replies]
    batch_tokens = TokenBatch(
        index=np.arange(sum(lengths)),
        call=np.repeat(np.arange(len(batch)), lengths),
        node=np.concatenate([tree.path(end)[-length:].copy() for end, length in zip(tree.ends, lengths, strict=True)]),
        target=np.concatenate([reply.ids for reply in replies], dtype=np.int64),
        temperature=np.repeat([example.call.temperature for example in batch], lengths).astype(np.float32),
    )
    return tree, batch_tokens[np.argsort(batch_tokens.node, kind="stable")]
