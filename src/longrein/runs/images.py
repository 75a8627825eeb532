"""A run's images. Each is one file, named by its hash, and a stored message lists the hashes of those that it has."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from longrein.core.chat import dump_json, load_json
from longrein.core.episode import Message
from longrein.core.errors import JobError
from longrein.core.images import FORMATS, Image, PromptImage, images_in, restored
from longrein.core.masking import masked
from longrein.system.files import write_atomically

_KEY = "image_hashes"


class ImageFolder:
    def __init__(self, run: Path) -> None:
        self._folder = run / "images"

    def exists(self) -> bool:
        return self._folder.is_dir()

    def dump_messages(self, messages: Iterable[Message]) -> str:
        """Write messages as JSON, and store their new images."""
        messages = masked(list(messages))
        self._store(images_in(*(message.get("content") for message in messages)))
        return dump_json(list(map(with_hashes, messages))).decode()

    def load_messages(self, text: str) -> list[Any]:
        messages: list[Any] = load_json(text)
        for message in messages if _KEY in text else ():
            if hashes := message.pop(_KEY, None):
                message["content"] = restored(message["content"], {hash: self._image(hash) for hash in hashes})
        return messages

    def dump_places(self, images: Sequence[PromptImage]) -> str:
        """A replayed call has its parent's images among its tokens, whatever its messages have."""
        self._store(each.image for each in images)
        return json.dumps([[each.image.hash, each.start, each.stop, each.placeholder] for each in images])

    def load_places(self, text: str) -> list[PromptImage]:
        return [PromptImage(self._image(hash), *place) for hash, *place in json.loads(text)]

    def path_of(self, hash: str) -> Path:
        """Raises JobError if the run has no such image."""
        paths = (self._folder / f"{hash}.{format}" for format in FORMATS)
        if not (path := next(filter(Path.is_file, paths), None)):
            raise JobError(f"{self._folder} lacks the image {hash}")
        return path

    def _store(self, images: Iterable[Image]) -> None:
        for image in images:
            if not (path := self._folder / f"{image.hash}.{image.format}").exists():
                self._folder.mkdir(exist_ok=True)
                write_atomically(path, image.data)

    def _image(self, hash: str) -> Image:
        """Its file is read only when its bytes are needed."""
        return Image(hash, partial(self._read, hash))

    def _read(self, hash: str) -> bytes:
        return self.path_of(hash).read_bytes()


def with_hashes(message: Message) -> Message:
    """JSON keeps only a message's marks, so the list says that they stand for images."""
    images = images_in(message.get("content"))
    return {**message, _KEY: [image.hash for image in images]} if images else message
