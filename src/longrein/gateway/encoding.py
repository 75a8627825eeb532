"""From a rendered prompt to token ids, in time that grows with its new text."""

import asyncio
import re
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from cachetools import LRUCache

from longrein.core.masking import mask
from longrein.core.tokens import Tokens, as_tokens

_CACHED_TOKENS = 2**23
_SLICE = 2**14
_LONG = 2000
"""The characters from which a piece is worth a thread."""
_ROLE_TAGS = ("<tool_response>", "</tool_response>")
"""These tags delimit a role in some templates, though their tokenizers do not call them special."""


class Encoder:
    """Text between control tokens tokenises on its own, so each such piece is tokenised once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        tokenizer.encode("")  # This turns off any truncation and padding that its files have set in the backend.
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content) > 1]
        controls = [token for token in added if token.special or token.content in _ROLE_TAGS]
        self._control = _any_of(token.content for token in controls)
        # A piece starts with its control token, which keeps a tokenizer from treating it as the start of a text.
        cuts = [token.content for token in controls if not (token.lstrip or token.normalized or token.single_word)]
        self._cut = _any_of(cuts)
        self._lead = cuts[0] if cuts else ""
        self._seam = secrets.token_hex(12)
        self._pieces: LRUCache[str, Tokens] = LRUCache(_CACHED_TOKENS, getsizeof=lambda ids: len(ids) + 64)
        self._thread = ThreadPoolExecutor(1, "tokenizer")  # Several would mostly wait for each other's turn in Python.
        self._under_way: dict[str, asyncio.Future[Tokens]] = {}

    def defuse(self, text: str) -> str:
        """Mark the control tokens in a text, so that `encode` takes them as the characters that they are."""
        return self._control.sub(lambda found: found[0][0] + self._seam + found[0][1:], text)

    def encode(self, text: str) -> Tokens:
        return np.concatenate([self._piece(piece) for piece in self._cut_up(text)])

    async def encode_off_the_loop(self, text: str) -> Tokens:
        """Tokenising is half of a call's work, and the only part that another core can take from the event loop."""
        return np.concatenate(
            [
                self._piece(piece) if len(piece) < _LONG or piece in self._pieces else await self._in_thread(piece)
                for piece in self._cut_up(text)
            ]
        )

    def excess(self, text: str, most: int) -> int | None:
        """Estimate a text's tokens, if its start alone has far too many. Ordinary text is not worth this look."""
        if len(text) <= max(8 * most, 4 * _SLICE):
            return None
        tokens, text = 0, text.replace(self._seam, "")
        for number, start in enumerate(range(0, len(text), _SLICE), 1):
            tokens += len(self._ids(text[start : start + _SLICE]))
            if tokens > most + 16 * number:  # a cut may add a few
                return max(tokens, tokens * len(text) // (start + _SLICE))
        return None

    def _cut_up(self, text: str) -> Iterator[str]:
        bounds = [0, *(found.start() for found in self._cut.finditer(text)), len(text)]
        return (text[start:stop] for start, stop in pairwise(bounds))

    def _piece(self, text: str) -> Tokens:
        return self._pieces[text] if text in self._pieces else self._kept(text, self._tokenised(text))

    async def _in_thread(self, text: str) -> Tokens:
        """A group's episodes ask for the same text at once, and share the work."""
        if text not in self._under_way:
            self._under_way[text] = asyncio.get_running_loop().run_in_executor(self._thread, self._tokenised, text)
            self._under_way[text].add_done_callback(lambda _: self._under_way.pop(text))
        return self._kept(text, await asyncio.shield(self._under_way[text]))

    def _kept(self, text: str, tokens: Tokens) -> Tokens:
        if len(tokens) < _CACHED_TOKENS // 2:
            self._pieces[text] = tokens
        return tokens

    def _tokenised(self, text: str) -> Tokens:
        """A secret never becomes tokens, also if it is in a file of demonstrations or an argument of the template."""
        first, *rest = mask(text).split(self._seam)
        ids = self._ids(first)
        for part in rest:
            ids += self._ids(self._lead + part)[bool(self._lead) :]
        return as_tokens(ids)

    def _ids(self, text: str) -> list[int]:
        """transformers would have the backend work out each token's offsets, which is a third of the time."""
        if not self._tokenizer.is_fast:
            return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return list(self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
