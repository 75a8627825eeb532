"""Loss terms: one record for each sampled token, tied to the node of the token tree that predicts it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longrein.core.tokens import Indices, Logprobs
from longrein.core.tree import TokenTree
from longrein.learner.advantages import Example


@dataclass(frozen=True, eq=False)
class Terms:
    """Columns of equal length. Several terms share a node where episodes shared a context."""

    index: Indices
    """The token's place among all sampled tokens of the batch."""
    call: Indices
    node: Indices
    target: Indices
    temperature: NDArray[np.float32]
    sampled: Logprobs
    """NaN if a teacher wrote the token."""
    proximal: Logprobs
    """NaN where the Example has none, as in `initial`."""
    initial: Logprobs
    advantage: NDArray[np.float32]
    weight: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Terms":
        return Terms(**{name: column[rows] for name, column in vars(self).items()})

    def within(self, nodes: range) -> "Terms":
        """Terms lie in the order of their nodes."""
        return self[slice(*np.searchsorted(self.node, [nodes.start, nodes.stop]))]


def sampled_logprobs(batch: Sequence[Example]) -> Logprobs:
    return _column(batch, lambda example: example.call.reply.logprobs)


def sampled_versions(batch: Sequence[Example]) -> NDArray[np.int32]:
    return np.concatenate([example.call.reply.versions for example in batch])


def _column(batch: Sequence[Example], part_of: Callable[[Example], Logprobs | None]) -> Logprobs:
    parts = [(part_of(example), len(example.call.reply.ids)) for example in batch]
    return np.concatenate([p if p is not None and len(p) else np.full(n, np.nan, np.float32) for p, n in parts])


def pack(batch: Sequence[Example]) -> tuple[TokenTree, Terms]:
    """All calls as one tree. A reply's last token predicts nothing, so it needs no node."""
    tree = TokenTree.of(example.call.tokens[:-1] for example in batch)
    replies = [example.call.reply for example in batch]
    lengths = [len(reply.ids) for reply in replies]
    terms = Terms(
        index=np.arange(sum(lengths)),
        call=np.repeat(np.arange(len(batch)), lengths),
        node=np.concatenate([tree.path(end)[-length:].copy() for end, length in zip(tree.ends, lengths, strict=True)]),
        target=np.concatenate([reply.ids for reply in replies], dtype=np.int64),
        temperature=np.repeat([example.call.temperature for example in batch], lengths).astype(np.float32),
        sampled=sampled_logprobs(batch),
        proximal=_column(batch, lambda example: example.proximal),
        initial=_column(batch, lambda example: example.initial),
        advantage=np.repeat([example.advantage for example in batch], lengths).astype(np.float32),
        weight=np.repeat([example.weight for example in batch], lengths).astype(np.float32),
    )
    return tree, terms[np.argsort(terms.node, kind="stable")]
