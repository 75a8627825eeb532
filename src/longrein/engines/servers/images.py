"""Sending a prompt with images to a server, which expands each placeholder and encodes each image itself."""

import asyncio
import io
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from longrein.core.errors import Fault
from longrein.core.images import Image, PromptImage
from longrein.core.tokens import Tokens, as_tokens, common_prefix

_urls = WeakKeyDictionary[Image, str]()


def collapsed(prompt: Tokens, images: Sequence[PromptImage]) -> Tokens:
    """Give the prompt with one placeholder for each image, as the chat template wrote it."""
    pieces, taken = [], 0
    for each in images:
        pieces += [prompt[taken : each.start], as_tokens([each.placeholder])]
        taken = each.stop
    return np.concatenate([*pieces, prompt[taken:]])


async def data_urls(images: Sequence[PromptImage]) -> list[str]:
    """Servers differ in how they decode, turn and flatten an image, so each gets the learner's pixels, as a PNG."""
    for image in {each.image for each in images} - set(_urls):
        _urls[image] = await asyncio.to_thread(_as_png, image)
    return [_urls.get(each.image) or _as_png(each.image) for each in images]


def _as_png(image: Image) -> str:
    image.pixels().save(file := io.BytesIO(), "PNG", compress_level=1)
    return Image.of(file.getvalue()).url


def check_expansion(url: str, prompt: Tokens, theirs: Any, fix: str) -> None:
    """Raise Fault unless the server has made the same tokens of the prompt as the learner will train on."""
    if not np.array_equal(theirs := as_tokens(theirs or []), prompt):
        raise Fault(
            f"{url} made {len(theirs)} tokens of a prompt with images that has {len(prompt)}, and they differ from "
            f"token {common_prefix(theirs, prompt)} on. {fix}"
        )
