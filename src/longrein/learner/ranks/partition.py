"""Dividing a batch among ranks."""

from bisect import bisect_left
from collections.abc import Iterable

from longrein.core.tokens import Tokens
from longrein.learner.tree import depth_first


def partition(sequences: Iterable[Tokens], ranks: int) -> list[list[int]]:
    """For each rank, the numbers of its sequences.

    Each gets neighbours in the token tree, so it loses only one path's sharing. The largest tree is as small as can be.
    """
    leaves = [(len(sequence), shared, numbers) for sequence, shared, numbers in depth_first(sequences)]
    lengths = [length for length, _, _ in leaves]

    def fill(most: int) -> list[list[int]]:
        shares: list[list[int]] = []
        nodes = 0
        for length, shared, numbers in leaves:
            if not shares or (nodes := nodes + length - shared) > most:
                shares.append([])
                nodes = length
            shares[-1] += numbers
        return shares

    sizes = range(max(lengths), sum(lengths) + 1)
    shares = fill(sizes[bisect_left(sizes, True, key=lambda most: len(fill(most)) <= ranks)])
    return shares + [[] for _ in range(ranks - len(shares))]
