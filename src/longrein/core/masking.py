"""The secrets that this process knows, and hiding them in text, as CI services do. Loading a config adds its own."""

import base64
import json
import re
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

from longrein.core.images import rewritten

T = TypeVar("T")

MASK = "***"
_FRAGMENT = 12
"""Where a text was cut within a long key, this much of its start or of its end is still recognised."""
_LONG_KEY = re.compile(r"[\w+/=-]{24,}")

Secret = tuple[str, str, str]
"""The text that comes before a secret's value, the value, and the text that follows it."""

_known: list[Secret] = []
"""The longest come first, since one may hold another."""


def add_secrets(secrets: Iterable[Secret]) -> None:
    """A value that could be an ordinary word is hidden only between its two texts, and any other wherever it is."""
    forms = set(_known)
    for before, value, after in secrets:
        if not _could_be_a_word(value):
            forms |= {("", form, "") for form in _spellings(value) if not _could_be_a_word(form)}
        elif before and value:
            forms.add((before, value, after))
    _known[:] = sorted(forms, key=lambda secret: (-len(secret[1]), secret))


def known_secrets() -> list[Secret]:
    return list(_known)


def mask(text: str, marker: str = MASK) -> str:
    for before, value, after in _known:
        text = text.replace(before + value + after, before + marker + after)
    for _, value, _ in _known:
        if _LONG_KEY.fullmatch(value):
            if value[:_FRAGMENT] in text:
                text = _without_starts(text, value, marker)
            if value[-_FRAGMENT:] in text:
                text = _without_starts(text[::-1], value[::-1], marker[::-1])[::-1]
    return text


def masked(data: T) -> T:
    """Mask every text in plain data."""
    return cast(T, _masked(data)) if _known else data


def _masked(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {_masked(key): _masked(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return (list if isinstance(data, list) else tuple)(map(_masked, data))
    return rewritten(data, mask) if isinstance(data, str) else data


def _could_be_a_word(value: str) -> bool:
    """Hiding every `postgres` or `1234` would spoil the tasks that have them."""
    is_plain = value.isdigit() or (value.isalpha() and (value[1:].islower() or value.isupper()))
    return len(value) < 6 or (is_plain and len(value) <= 8)


def _spellings(value: str) -> set[str]:
    """The value as programs print it: in JSON, in a URL, in base64, and line by line."""
    data = value.encode(errors="replace")
    encoded = base64.b64encode(data[: len(data) // 3 * 3]).decode()
    lines = [line for line in value.splitlines() if _LONG_KEY.fullmatch(line)]
    return {value, json.dumps(value)[1:-1], quote(data, safe=""), unquote(value), encoded, *lines}


def _without_starts(text: str, value: str, marker: str) -> str:
    first, *others = text.split(value[:_FRAGMENT])
    pieces = [first]
    for other in others:
        pairs = enumerate(zip_longest(other, value[_FRAGMENT:]))
        pieces.append(other[next((place for place, (a, b) in pairs if a != b), len(other)) :])
    return marker.join(pieces)
