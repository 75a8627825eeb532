"""Putting a request's images into its prompt, as the model's own processor would."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from longrein.core.episode import Message
from longrein.core.images import BadImage, Image, PromptImage, images_in, with_parts
from longrein.core.session import BAD_IMAGE, Refused
from longrein.core.tokens import Tokens
from longrein.gateway.encoding import Encoder
from longrein.models.vision import load_vision, multimodal_type, why_no_images


class ImageRenderer:
    """A chat template writes one placeholder for an image, and this expands it into the image's tokens."""

    def __init__(self, folder: Path, arguments: Mapping[str, Any], tokenizer: Any, encoder: Encoder) -> None:
        self._vision = load_vision(folder, arguments)
        self._kind = multimodal_type(folder)
        self._tokenizer, self._encoder = tokenizer, encoder

    def check(self, images: Sequence[Image], context: int) -> None:
        """Do the slow work for new images: decode them, and measure them. Raises Refused. Any thread may call it."""
        tokens = 0
        for number, image in enumerate(images, 1):
            with _refusing(number):
                tokens += self._expansion(image).count(self._placeholder)
                if tokens > context:  # The prompt will be refused for its length.
                    return
                image.check()

    def for_template(self, messages: Sequence[Message]) -> list[Message]:
        """Give each message with images a list of parts. A placeholder that any text spells stays text."""
        return [
            self.defused({**message, "content": with_parts(message["content"], lambda _: {"type": "image"})})
            for message in messages
        ]

    def defused(self, data: Any) -> Any:
        if isinstance(data, str):
            return data.replace(self._placeholder, self._encoder.defuse(self._placeholder))
        if isinstance(data, Mapping):
            return {self.defused(key): self.defused(value) for key, value in data.items()}
        return list(map(self.defused, data)) if isinstance(data, list | tuple) else data

    def expanded(
        self, ids: Tokens, messages: Sequence[Message], context: int | None
    ) -> tuple[Tokens, list[PromptImage]]:
        """`ids` are those of the messages. It stops at the first image that ends past the context."""
        assert self._vision
        images = images_in(*(message["content"] for message in messages))
        places = np.flatnonzero(ids == self._vision.placeholder).tolist()
        if len(places) != len(images):
            raise Refused(f"the model's chat template shows {len(places)} of the request's {len(images)} images")
        pieces, placed, taken, length = list[Tokens](), list[PromptImage](), 0, 0
        for number, (image, place) in enumerate(zip(images, places, strict=True), 1):
            with _refusing(number):
                own = self._encoder.encode(self._expansion(image))
            start = length + place - taken
            pieces += [ids[taken:place], own]
            taken, length = place + 1, start + len(own)
            placed.append(PromptImage(image, start, length, self._vision.placeholder))
            if context and length > context:
                break
        return np.concatenate([*pieces, ids[taken:]]), placed

    def _expansion(self, image: Image) -> str:
        placeholder = self._placeholder
        assert self._vision
        return self._vision.expansion(image, placeholder)

    @cached_property
    def _placeholder(self) -> str:
        if not self._vision:
            raise Refused(f"The request has an image, and {why_no_images(self._kind)}.")
        return str(self._tokenizer.convert_ids_to_tokens(self._vision.placeholder))


@contextmanager
def _refusing(number: int) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise Refused(f"image {number} of the request: {error}", BAD_IMAGE) from None
