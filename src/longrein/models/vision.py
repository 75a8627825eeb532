"""How a vision-language model takes an image: what its processor makes of one, and which tokens stand for it.

An architecture is taken if its tower's features only replace some tokens' embeddings, and its attention stays causal.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

import PIL.Image
import transformers

from longrein.core.errors import InputError
from longrein.core.images import BadImage, Image

_KEY = "rollout.processor_args"
_HELD_SIZES = 4096


class Vision(ABC):
    """It reads the model's files at once, and builds the processor for the first image."""

    processor_class: ClassVar[str]
    """It is always the one on Pillow, so that the pixels do not depend on whether torchvision is installed."""
    text_model: ClassVar[str]
    """The text model's name within the whole model."""

    def __init__(self, folder: Path, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        self.config = config
        self._settings = _read(folder / "processor_config.json").get("image_processor")
        self._settings = self._settings or _read(folder / "preprocessor_config.json")
        self._folder, self._arguments = folder, arguments
        self._grid_of = lru_cache(_HELD_SIZES)(self._measure)
        if arguments:
            self._check_arguments()

    @cached_property
    def placeholder(self) -> int:
        """The token that a chat template writes for an image, and whose embeddings the features replace."""
        return int(self.settled_config.image_token_id)

    @cached_property
    def settled_config(self) -> Any:
        return transformers.AutoConfig.for_model(**json.loads(json.dumps(self.config)))

    def grid(self, image: Image) -> tuple[int, int]:
        """Count the rows and columns into which the processor cuts the image. Raises BadImage."""
        return self._grid_of(image.size())

    def inputs(self, image: Image) -> Mapping[str, Any]:
        """Give the arguments of the model's `get_image_features`."""
        inputs: Mapping[str, Any] = self._processor([image.pixels()], return_tensors="pt")
        return inputs

    @abstractmethod
    def expansion(self, image: Image, placeholder: str) -> str:
        """Write the text with which the model's processor replaces the image's placeholder."""

    def rope_grid(self, image: Image) -> tuple[int, int] | None:
        """With M-RoPE, give the rows and columns of the image's tokens. Otherwise a position is the token's depth."""
        return None

    @abstractmethod
    def _cut(self, pixels: PIL.Image.Image) -> tuple[int, int]: ...

    def _measure(self, size: tuple[int, int]) -> tuple[int, int]:
        """The processor itself is tried, so a size that it cannot take is refused before any engine meets it."""
        try:
            return self._cut(PIL.Image.new("RGB", size))
        except (ValueError, ArithmeticError) as error:
            raise BadImage(f"the image has {size[0]} by {size[1]} pixels, which the model refuses: {error}") from None

    @cached_property
    def _processor(self) -> Any:
        if not self._settings:
            raise BadImage(f"the image cannot be prepared, since {self._folder} has no preprocessor_config.json")
        return getattr(transformers, self.processor_class).from_dict({**self._settings, **self._arguments})

    def _check_arguments(self) -> None:
        known = getattr(transformers, self.processor_class).valid_kwargs.__annotations__
        for name in sorted(self._arguments.keys() - known.keys()):
            raise InputError(f"{_KEY}.{name}: the model's image processor takes only {', '.join(sorted(known))}")
        try:
            self._cut(PIL.Image.new("RGB", (64, 64)))
        except Exception as error:
            raise InputError(f"{_KEY}: the model's image processor fails with them: {error}") from None


class _Idefics3(Vision):
    """SmolVLM. An image is a grid of tiles, which may be empty, and then one tile that shows all of it."""

    processor_class = "Idefics3ImageProcessorPil"
    text_model = "text_model"

    def expansion(self, image: Image, placeholder: str) -> str:
        config, (rows, columns) = self.settled_config, self.grid(image)
        side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        edge, tile = "<fake_token_around_image>", placeholder * side**2
        lines = ["".join(f"{edge}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        return "\n".join([*lines, *([""] if lines else []), f"{edge}<global-img>{tile}{edge}"])

    def _cut(self, pixels: PIL.Image.Image) -> tuple[int, int]:
        cut = self._processor([pixels], return_row_col_info=True, do_rescale=False, do_normalize=False)
        return int(cut["rows"][0][0]), int(cut["cols"][0][0])


class _Qwen35(Vision):
    """An image keeps its shape, and has a token for each square of patches."""

    processor_class = "Qwen2VLImageProcessorPil"
    text_model = "language_model"

    def expansion(self, image: Image, placeholder: str) -> str:
        rows, columns = self.grid(image)
        return placeholder * (rows * columns)

    def rope_grid(self, image: Image) -> tuple[int, int]:
        return self.grid(image)

    def _cut(self, pixels: PIL.Image.Image) -> tuple[int, int]:
        _, rows, columns = self._processor([pixels], do_rescale=False, do_normalize=False)["image_grid_thw"][0]
        return int(rows) // self._processor.merge_size, int(columns) // self._processor.merge_size


_ARCHITECTURES: dict[str, type[Vision]] = {"idefics3": _Idefics3, "qwen3_5": _Qwen35, "qwen3_5_moe": _Qwen35}


def multimodal_type(folder: Path) -> str | None:
    """Name the model's architecture, if it has a vision tower."""
    config = _read(folder / "config.json")
    return str(config.get("model_type")) if config.get("vision_config") else None


def load_vision(folder: Path, arguments: Mapping[str, Any]) -> Vision | None:
    """Give None for a model without a tower, and for one whose images cannot be taken exactly."""
    kind = multimodal_type(folder)
    if kind in _ARCHITECTURES:
        return _ARCHITECTURES[kind](folder, _read(folder / "config.json"), arguments)
    if arguments:
        raise InputError(f"{_KEY}: {why_no_images(kind)}")
    return None


def why_no_images(kind: str | None) -> str:
    if kind is None:
        return "the model has no vision tower"
    return f"longrein cannot give images to the architecture {kind} exactly, but only to {', '.join(_ARCHITECTURES)}"


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"model: {path} is not valid JSON: {error}") from None
