"""Sequences of token ids."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Indices = NDArray[np.int64]
Logprobs = NDArray[np.float32]

RECENT = 16
"""How many earlier calls of an episode are searched for the one that a call continues."""


def as_tokens(ids: Sequence[int] | NDArray[Any]) -> Tokens:
    return np.asarray(ids, dtype=np.int32)


def common_prefix(a: NDArray[Any], b: NDArray[Any]) -> int:
    """The number of leading items that two arrays share."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


class Prefixes:
    """Holds sequences so that one which continues a recent one shares its memory."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Tokens, int]] = deque(maxlen=RECENT)  # buffers, and how far each is filled

    def hold(self, tokens: Tokens) -> Tokens:
        """Return an equal array that may share memory with others, so nobody may write to it."""
        buffer, filled = tokens, len(tokens)
        for place, (held, length) in enumerate(self._recent):
            if common_prefix(held[:length], tokens) == length:
                del self._recent[place]
                buffer, filled = (held, length) if len(tokens) <= len(held) else (np.empty(2 * filled, np.int32), 0)
                if filled < len(tokens):
                    buffer[filled : len(tokens)] = tokens[filled:]
                break
        self._recent.appendleft((buffer, len(tokens)))
        return buffer[: len(tokens)]
