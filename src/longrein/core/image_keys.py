"""Telling images apart where only tokens are compared: on the token tree, and in the prefix cache."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from weakref import WeakValueDictionary

import numpy as np

from longrein.core.images import Image, PromptImage
from longrein.core.tokens import Indices, Tokens


class ImageKeys:
    """Replaces placeholders with negative ids, one for each row of each distinct image's features.

    They are counted out and not hashed, so no two images ever share one. They mean something only to this object, and
    only while the images are alive.
    """

    def __init__(self) -> None:
        self._firsts: dict[str, int] = {}
        self._bounds = [0]
        self._images = WeakValueDictionary[int, Image]()  # by their first rows

    def __bool__(self) -> bool:
        """Whether it has met an image."""
        return bool(self._firsts)

    def keyed(self, tokens: Tokens, images: Sequence[PromptImage]) -> Tokens:
        """`tokens` start with the prompt that has these images. Any other placeholder stays an ordinary token."""
        keyed = tokens.copy() if images else tokens
        for each in images:
            places = each.start + np.flatnonzero(tokens[each.start : each.stop] == each.placeholder)
            first = self._firsts.setdefault(each.image.hash, self._bounds[-1])
            if first == self._bounds[-1]:
                self._bounds.append(first + len(places))
            self._images[first] = each.image
            keyed[places] = ~np.arange(first, np.int32(first + len(places)))
        return keyed

    def found_in(self, keyed: Tokens | Indices) -> Iterator[tuple[Image, Indices, Indices, int]]:
        """Yield each image among these ids, with their places, their rows, and the number of rows that it has."""
        places = np.flatnonzero(keyed < 0)
        while len(places):
            rows = ~keyed[places].astype(np.int64)
            number = bisect_right(self._bounds, rows[0]) - 1
            first, stop = self._bounds[number : number + 2]
            is_own = (first <= rows) & (rows < stop)
            yield self._images[first], places[is_own], rows[is_own] - first, stop - first
            places = places[~is_own]
