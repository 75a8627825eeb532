"""The images of a row of data: in its column `image` or `images`, as in TRL and verl, or in its messages' parts."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from longrein.core.errors import InputError
from longrein.core.images import MAX_IMAGE_BYTES, PART_TYPES, BadImage, Image
from longrein.envs.rows import Row, nested
from longrein.system.files import read_bytes

Json = dict[str, Any]

_IMAGE_NAME = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|svg|heic|avif)$", re.IGNORECASE)
_URL = re.compile(r"(data:|https?://)", re.IGNORECASE)
_TAG = "<image>"
"""verl and LLaVA write this where an image stands in a text."""


def with_images(messages: Sequence[Mapping[str, Any]], row: Row) -> list[Json]:
    """Give each image as a part `{"type": "image", "image": Image}`. Raises InputError.

    The column's images fill the parts that name none, or else the tags in the texts. If there are neither, they go
    before the first user message's text.
    """
    try:
        return _placed([_with_own_images(dict(message), row.folder) for message in messages], _of_columns(row))
    except ValueError as error:
        raise InputError(f"{row.place}: {error}") from None


def _of_columns(row: Row) -> list[Image]:
    """A text that is no image's name, such as that of a container image, stays a value like any other."""
    cell = nested(row.cells.get("images", row.cells.get("image")))
    items = [item.strip() if isinstance(item, str) else item for item in (cell if isinstance(cell, list) else [cell])]
    return [_read(item, row.folder) for item in items if item] if any(_is_image(i, row.folder) for i in items) else []


def _is_image(item: Any, folder: Path) -> bool:
    if isinstance(item, str):
        return bool(_URL.match(item) or _IMAGE_NAME.search(item)) or os.path.isfile(folder / item)
    return isinstance(item, bytes) or (isinstance(item, dict) and _source(item) is not None)


def _source(given: Json) -> Any:
    """Find the bytes, the path or the URL in an image of Hugging Face's datasets, or in a part of any chat format."""
    if given.get("type") == "base64" and given.get("data"):
        return f"data:;base64,{given['data']}"
    found = next(filter(None, map(given.get, ("bytes", "path", "url", "image", "image_url", "source"))), None)
    return _source(found) if isinstance(found, dict) else found


def _read(given: Any, folder: Path) -> Image:
    source = _source(given) if isinstance(given, dict) else given
    try:
        if isinstance(source, bytes):
            image = Image.of(source)
        elif not isinstance(source, str):
            raise BadImage(f"an image is a path, a data URL or a file's bytes, and not {source!r:.40}")
        elif _URL.match(source):
            image = Image.of_url(source)
        else:
            image = Image.of(read_bytes(folder / source.replace("\\", "/"), MAX_IMAGE_BYTES + 1))
        image.size()
    except BadImage as error:
        raise BadImage(f"{source:.80}: {error}" if isinstance(source, str) else str(error)) from None
    return image


def _with_own_images(message: Json, folder: Path) -> Json:
    if not isinstance(content := message.get("content"), list):
        return message
    parts = [_part(_read(part, folder)) if _is_image_part(part) and _source(part) else part for part in content]
    return {**message, "content": parts}


def _placed(messages: list[Json], images: list[Image]) -> list[Json]:
    users = [message for message in messages if message.get("role") == "user"]
    if images and users and not _open_parts(messages):
        for message in users:
            if isinstance(text := message.get("content"), str):
                parts = [part for piece in text.split(_TAG) for part in (_part(None), {"type": "text", "text": piece})]
                message["content"] = [part for part in parts[1:] if part.get("text") != ""]
        if not _open_parts(messages):
            with suppress(TypeError):  # A content of another type is refused by whoever reads the messages.
                users[0]["content"] = [*(_part(None) for _ in images), *users[0].get("content", ())]
    if len(places := _open_parts(messages)) != len(images):
        raise ValueError(f"its columns have {len(images)} images, and its messages have places for {len(places)}")
    for parts, place in reversed(places):
        parts[place] = _part(images.pop())
    return messages


def _open_parts(messages: Sequence[Json]) -> list[tuple[list[Any], int]]:
    lists = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return [(parts, n) for parts in lists for n, part in enumerate(parts) if _is_image_part(part) and not _source(part)]


def _is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in PART_TYPES


def _part(image: Image | None) -> Json:
    return {"type": "image", "image": image}
