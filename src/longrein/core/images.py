"""Images, the texts that hold them, and their places among a prompt's tokens.

A message's content stays a text, in which a mark with its hash stands for each image. So whatever reads, compares or
hashes messages needs to know nothing of images.
"""

import base64
import hashlib
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGE_BYTES = 20 * 1024**2
MAX_PIXELS = 2**25
"""An 8K screen has a little less."""
NOTE = "[An image is here, and cannot be shown.]"
PART_TYPES = ("image", "image_url", "input_image")
"""What the APIs call a part of a message that is an image."""
FORMATS = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"RIFF....WEBP"}
"""The formats that the APIs take, each with how its files start."""

_MARK = re.compile(r"\[image ([0-9a-f]{64})\]")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_ORIENTATION = 0x0112
"""The EXIF tag. Its values from 5 to 8 turn an image on its side."""


class BadImage(ValueError):
    """An image that no model is shown. The message speaks of it as "the image"."""


class Image:
    """The bytes of an image file, which are checked only when they are read. Images of equal bytes are equal."""

    _alive: "WeakValueDictionary[str, Image]" = WeakValueDictionary()

    def __init__(self, hash: str, read: Callable[[], bytes]) -> None:
        self.hash = hash
        """The SHA-256 of its bytes."""
        self._read = read
        self._is_whole = False

    @classmethod
    def of(cls, data: bytes) -> "Image":
        """Each request repeats the earlier images, so all that are equal are one object."""
        hash = hashlib.sha256(data).hexdigest()
        return cls._alive.setdefault(hash, cls(hash, lambda: data))

    @classmethod
    def of_base64(cls, text: str) -> "Image":
        try:
            return cls.of(base64.b64decode(text))
        except ValueError:
            raise BadImage("the image is not valid base64") from None

    @classmethod
    def of_url(cls, url: str) -> "Image":
        if not (head := _DATA_URL.match(url)):
            raise BadImage("the image is given by its address, and none is ever fetched; give its bytes, in base64")
        return cls.of_base64(url[head.end() :])

    @classmethod
    def of_pixels(cls, pixels: "PIL.Image.Image") -> "Image":
        file = io.BytesIO()
        is_savable = pixels.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
        (pixels if is_savable else pixels.convert("RGBA")).save(file, "PNG", exif=pixels.info.get("exif", b""))
        return cls.of(file.getvalue())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and other.hash == self.hash

    def __hash__(self) -> int:
        return hash(self.hash)

    def __reduce__(self) -> tuple[Any, ...]:
        return Image.of, (self.data,)

    @property
    def data(self) -> bytes:
        return self._read()

    @cached_property
    def format(self) -> str | None:
        data = self.data
        return next((name for name, start in FORMATS.items() if re.match(start, data, re.DOTALL)), None)

    @property
    def media_type(self) -> str:
        return f"image/{self.format}" if self.format else "application/octet-stream"

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"

    def size(self) -> tuple[int, int]:
        """Read its width and height, as it is shown, from its header alone. Raises BadImage."""
        return self._header[0]

    def check(self) -> None:
        """Raise BadImage unless all of it can be decoded."""
        if not self._is_whole:
            self.pixels()

    def pixels(self) -> "PIL.Image.Image":
        """Decode it as a browser shows it: upright, in RGB, on white. Raises BadImage."""
        import PIL.Image
        import PIL.ImageOps

        _, is_turned = self._header
        with self._opened() as file:
            found = PIL.ImageOps.exif_transpose(file) if is_turned else file
            if found.mode.startswith("I"):  # Converting 16 bits would clip them.
                found = found.convert("I").point(lambda value: value / 257).convert("L")
            pixels = PIL.Image.new("RGB", found.size, "white")
            pixels.paste(found := found.convert("RGBA"), mask=found)
        self._is_whole = True
        return pixels

    @cached_property
    def _header(self) -> tuple[tuple[int, int], bool]:
        import PIL.Image

        if len(self.data) > MAX_IMAGE_BYTES:
            raise BadImage(f"the image is larger than {MAX_IMAGE_BYTES >> 20} MiB, which is the limit")
        if not self.format:
            raise BadImage("the image is no PNG, JPEG, GIF or WebP file")
        with self._opened() as file:
            width, height = file.size
            orientation = PIL.Image.Image.getexif(file).get(_ORIENTATION, 1)  # A PNG's own method would decode it.
        if width * height > MAX_PIXELS:
            raise BadImage(f"the image has {width} by {height} pixels, and the limit is {MAX_PIXELS:,} in all")
        return (height, width) if orientation in (5, 6, 7, 8) else (width, height), orientation != 1

    @contextmanager
    def _opened(self) -> Iterator["PIL.Image.Image"]:
        import PIL.Image

        data = io.BytesIO(self.data)
        try:
            with PIL.Image.open(data, formats=[str(self.format)]) as file:
                yield file
        except PIL.Image.DecompressionBombError:
            raise BadImage(f"the image has far more than {MAX_PIXELS:,} pixels, which is the limit") from None
        except PIL.UnidentifiedImageError:
            raise BadImage("the image is corrupt: its header cannot be read") from None
        except Exception as error:  # The decoders raise errors of many kinds.
            raise BadImage(f"the image is corrupt: {error}") from None


Part = str | Image


class Content(str):
    """A text with images. A method of `str` gives a plain text, so change one with `concatenated` or `rewritten`."""

    parts: tuple[Part, ...]

    def __new__(cls, parts: Iterable[Part] = ()) -> Self:
        parts = tuple(parts)
        # A text that spells a mark must not be taken for one where the images are put back by their hashes.
        texts = (_MARK.sub(r"[image: \1]", p) if isinstance(p, str) else f"[image {p.hash}]" for p in parts)
        content = super().__new__(cls, "".join(texts))
        content.parts = parts
        return content

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.parts,)


def parts_of(text: str) -> tuple[Part, ...]:
    return text.parts if isinstance(text, Content) else (text,)


def images_in(*texts: object) -> list[Image]:
    return [part for text in texts if isinstance(text, Content) for part in text.parts if isinstance(part, Image)]


def concatenated(pieces: Iterable[Part]) -> str:
    """Join texts, which may hold images, and images. Without an image, the result is a plain text."""
    parts: list[Part] = []
    for part in (part for piece in pieces for part in (parts_of(piece) if isinstance(piece, str) else [piece]) if part):
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return Content(parts) if any(isinstance(part, Image) for part in parts) else "".join(map(str, parts))


def as_lines(pieces: Sequence[Part]) -> str:
    """Join a message's parts. Two texts in a row get a line each, and nothing is put beside an image."""
    if all(type(piece) is str for piece in pieces):
        return "\n".join(map(str, pieces))
    spaced: list[Part] = []
    for piece in pieces:
        if spaced and isinstance(piece, str) and isinstance(spaced[-1], str):
            spaced.append("\n")
        spaced.append(piece)
    return concatenated(spaced)


def rewritten(text: str, change: Callable[[str], str]) -> str:
    """Change the text between the images."""
    if not isinstance(text, Content):
        return change(text)
    return concatenated(change(part) if isinstance(part, str) else part for part in text.parts)


def restored(text: str, images: Mapping[str, Image]) -> str:
    """Put the images back into what was a Content, by their hashes."""
    return concatenated(images[piece] if place % 2 else piece for place, piece in enumerate(_MARK.split(text)))


def with_notes(text: str) -> str:
    """Give what a reader gets that takes no images."""
    if not isinstance(text, Content):
        return text
    return "\n".join(part if isinstance(part, str) else NOTE for part in text.parts)


def with_parts(text: str, write: Callable[[Image], Any]) -> Any:
    """Give a plain text as it is, and one with images as the list of parts that chat formats have."""
    if not images_in(text):
        return text
    return [{"type": "text", "text": part} if isinstance(part, str) else write(part) for part in parts_of(text)]


def for_chat_completions(text: str) -> Any:
    return with_parts(text, lambda image: {"type": "image_url", "image_url": {"url": image.url}})


def with_image_urls(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give a message as Chat Completions takes it."""
    content = message.get("content")
    return {**message, "content": for_chat_completions(content)} if isinstance(content, Content) else message


def as_content(value: Any) -> Any:
    """Turn one of Pillow's images, or a list of texts and such images, into a Content. Anything else stays as it is."""
    pillow = sys.modules.get("PIL.Image")
    items = value if isinstance(value, list | tuple) else [value]
    if not (pillow and any(isinstance(item, pillow.Image) for item in items)):
        return value
    kept = (item if isinstance(item, str | pillow.Image) else str(item) for item in items)
    return as_lines([item if isinstance(item, str) else Image.of_pixels(item) for item in kept])


@dataclass(frozen=True)
class PromptImage:
    """An image in a prompt. The model's processor has expanded one `placeholder` into the tokens from `start` up to
    `stop`, and the image's features take the place of each `placeholder` among them."""

    image: Image
    start: int
    stop: int
    placeholder: int
