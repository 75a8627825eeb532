"""Dividing a batch among ranks."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from longrein.algorithms.examples import Example
from longrein.core.episode import Call
from longrein.core.image_keys import ImageKeys
from longrein.core.tokens import Indices, Tokens, as_tokens
from longrein.learner.tree import depth_first, sequences_of

_ATTENTION_EQUALS_WEIGHTS = 24_000
"""The position at which a token's attention takes as many FLOPs as the weights do, in a dense 8B model."""


def shares_of(batch: Sequence[Example], ranks: int) -> list[list[Example]]:
    """For each rank, the batch without its messages, and without the prompts of the other ranks' calls."""

    def for_rank(example: Example, is_own: bool) -> Example:
        call = example.call
        prompt, images = (call.prompt, call.images) if is_own else (as_tokens([]), ())
        return replace(example, call=Call(prompt, call.reply, call.temperature, images=images))

    shares = map(set, partition(sequences_of(batch, ImageKeys()), ranks))
    return [[for_rank(example, number in share) for number, example in enumerate(batch)] for share in shares]


def partition(sequences: Iterable[Tokens], ranks: int) -> list[list[int]]:
    """For each rank, the numbers of its sequences. The most work that any rank has is kept small."""
    leaves = list(depth_first(sequences))
    whole, shared = [_work(len(sequence)) for sequence, _, _ in leaves], np.array([_work(n) for _, n, _ in leaves])

    def work_of(share: Sequence[int]) -> int:
        common = (shared[before + 1 : leaf + 1].min() for before, leaf in pairwise(share))
        return sum(whole[leaf] for leaf in share) - int(sum(common))

    splits = (_neighbours(whole, shared, ranks), _largest_first(whole, shared, ranks))
    shares = min(splits, key=lambda shares: max(map(work_of, shares)))
    return [[number for leaf in share for number in leaves[leaf][2]] for share in shares]


def _work(length: int) -> int:
    """Estimate a path's work, in tokens at its start. Attention makes the later ones cost more."""
    return length + length**2 // (2 * _ATTENTION_EQUALS_WEIGHTS)


def _neighbours(whole: Sequence[int], shared: Indices, ranks: int) -> list[list[int]]:
    """The best split into runs of neighbours in the token tree. Each rank loses only one path's sharing."""

    def fill(most: int) -> list[list[int]]:
        shares: list[list[int]] = []
        work = 0
        for leaf, own in enumerate(whole):
            if not shares or (work := work + own - shared[leaf]) > most:
                shares.append([])
                work = own
            shares[-1].append(leaf)
        return shares

    sizes = range(max(whole), sum(whole) + 1)
    shares = fill(sizes[bisect_left(sizes, True, key=lambda most: len(fill(most)) <= ranks)])
    return shares + [[] for _ in range(ranks - len(shares))]


def _largest_first(whole: Sequence[int], shared: Indices, ranks: int) -> list[list[int]]:
    """Longest-processing-time scheduling, which is better for a few long episodes that share little."""
    shares, loads = [list[int]() for _ in range(ranks)], [0] * ranks

    def load_with(leaf: int, rank: int) -> int:
        place = bisect_left(shares[rank], leaf)
        beside = (sorted([leaf, other]) for other in shares[rank][max(place - 1, 0) : place + 1])
        return loads[rank] + whole[leaf] - int(max((shared[a + 1 : b + 1].min() for a, b in beside), default=0))

    for leaf in sorted(range(len(whole)), key=lambda leaf: -whole[leaf]):
        load, rank = min((load_with(leaf, rank), rank) for rank in range(ranks))
        insort(shares[rank], leaf)
        loads[rank] = load
    return shares
