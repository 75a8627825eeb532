"""Sequences of token ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Indices = NDArray[np.int64]
Logprobs = NDArray[np.float32]


def as_tokens(ids: Sequence[int] | NDArray[Any]) -> Tokens:
    return np.asarray(ids, dtype=np.int32)


def common_prefix(a: NDArray[Any], b: NDArray[Any]) -> int:
    """The number of leading items that two arrays share."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
