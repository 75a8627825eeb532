"""Speculative decoding: guessing a reply's next tokens from what followed its last ones elsewhere.

Agents copy from their context, and the replies of one step are alike. A pass computes the logits after each token of
a draft, and a token is sampled from each in turn for as long as it is the draft's. So no draft changes what is sampled.
"""

import numpy as np

from longrein.core.tokens import Tokens

_MATCHED, _SEARCHED = 3, 2**14
"""The last tokens that must match, and the most tokens that are searched, of a context and of the finished replies."""
_BYTES = np.dtype(np.int32).itemsize


class Drafter:
    def __init__(self) -> None:
        self._finished = b""

    def remember(self, tokens: Tokens, sampled: int) -> None:
        """Note a finished sequence, whose last tokens were sampled."""
        self._finished = (self._finished + tokens[-sampled - _MATCHED :].tobytes())[-_SEARCHED * _BYTES :]

    def draft(self, tokens: Tokens, most: int) -> list[int]:
        """Guess up to `most` tokens that follow these."""
        end = tokens[-_MATCHED:].tobytes()
        for text in (self._finished, tokens[-_SEARCHED:].tobytes()):
            place = text.rfind(end, 0, len(text) - _BYTES)
            if place % _BYTES == 0:  # Neither -1 nor a match between two tokens' bounds is.
                return list(np.frombuffer(text, np.int32, offset=place + len(end))[:most].tolist())
        return []
