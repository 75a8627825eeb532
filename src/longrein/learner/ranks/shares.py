"""Dividing a batch among ranks."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from longrein.core.tokens import Tokens, common_prefix


def share_out(sequences: Sequence[Tokens], ranks: int) -> list[list[int]]:
    """For each rank, the numbers of its sequences.

    Each gets neighbours in the token tree, so it loses only one path's sharing. The largest tree is as small as can be.
    """
    order = sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes())
    lengths = [len(sequences[number]) for number in order]
    shared = [0, *(common_prefix(sequences[a], sequences[b]) for a, b in pairwise(order))]

    def fill(most: int) -> list[list[int]]:
        shares: list[list[int]] = []
        nodes = 0
        for number, length, common in zip(order, lengths, shared, strict=True):
            if not shares or (nodes := nodes + length - common) > most:
                shares.append([])
                nodes = length
            shares[-1].append(number)
        return shares

    sizes = range(max(lengths), sum(lengths) + 1)
    shares = fill(sizes[bisect_left(sizes, True, key=lambda most: len(fill(most)) <= ranks)])
    return shares + [[] for _ in range(ranks - len(shares))]
