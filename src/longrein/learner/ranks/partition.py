"""Dividing a batch among ranks."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace

from longrein.algorithms.examples import Example
from longrein.core.episode import Call
from longrein.core.tokens import Tokens, as_tokens
from longrein.learner.tree import depth_first


def shares_of(batch: Sequence[Example], passes: Sequence[Sequence[Example]], ranks: int) -> list[list[Example]]:
    """For each rank, the batch without its messages, and without the prompts of the other ranks' calls."""
    owners: list[int] = []
    for examples in passes:
        shares = partition((example.call.tokens[:-1] for example in examples), ranks)
        owners += [rank for _, rank in sorted((n, rank) for rank, share in enumerate(shares) for n in share)]

    def for_rank(example: Example, is_own: bool) -> Example:
        call = example.call
        return replace(example, call=Call(call.prompt if is_own else as_tokens([]), call.reply, call.temperature))

    return [[for_rank(e, owner == rank) for e, owner in zip(batch, owners, strict=True)] for rank in range(ranks)]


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
