"""A model's frozen vision tower, and what the text model gets from it: embeddings, and with M-RoPE, positions."""

import copy
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from cachetools import LRUCache
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModel
from transformers.initialization import no_init_weights

from longrein.core.engine import Model
from longrein.core.errors import InputError
from longrein.core.image_keys import ImageKeys
from longrein.core.images import Image
from longrein.core.tokens import Indices, Tokens
from longrein.models.device import choose, fit_threads
from longrein.models.published import weight_files
from longrein.models.vision import Vision, load_vision

_CACHE_BYTES = 4 * 1024**3
"""The features of the latest images stay in the host's memory, up to this size."""
_towers = WeakValueDictionary[str, "Tower"]()


def tower_of(model: Model) -> "Tower | None":
    """A process has one tower for a model, so that its sampler and its learner encode an image once between them."""
    if not (vision := load_vision(model.folder, model.processor_args)):
        return None
    files = [(path, path.stat().st_mtime_ns) for path in sorted(weight_files(model.folder))]
    key = repr([files, model.processor_args, choose(model.device, model.precision)])
    return _towers.get(key) or _towers.setdefault(key, Tower(model, vision))


class Tower:
    def __init__(self, model: Model, vision: Vision) -> None:
        """Its weights are mapped now, since a checkpoint may be pruned, and are read only for the first image."""
        self._vision = vision
        self._folder = model.folder
        self._device, self._dtype = choose(model.device, model.precision)
        self._weights = _mapped(model.folder, f"model.{vision.text_model}.")
        self._features = LRUCache[str, Tensor](_CACHE_BYTES, getsizeof=lambda features: features.nbytes)
        self._busy = threading.Lock()
        self.encoded = 0
        """How many images it has had to encode."""

    def embeddings(self, keys: ImageKeys, keyed: Tokens | Indices) -> Tensor | None:
        """Return [n, hidden] on the host, with the features of the negative ids, or None if there are none."""
        found = None
        for image, places, rows, count in keys.found_in(keyed):
            features = self._encode(image)
            if len(features) != count:
                raise InputError(f"model: {self._folder} makes {len(features)} tokens of an image that has {count}")
            found = features.new_zeros(len(keyed), features.shape[1]) if found is None else found
            found[places] = features[rows]
        return found

    def positions(self, keys: ImageKeys, path: Tokens) -> Indices | None:
        """Return M-RoPE's positions [n, 3] along a path from the root, or None if each position is the token's depth.

        An image's tokens share one time, and add their row and their column to it. The text after it goes on from the
        greatest of those.
        """
        steps, offsets = np.ones(len(path), np.int64), np.zeros((len(path), 3), np.int64)
        for image, places, rows, count in keys.found_in(path):
            if not (grid := self._vision.rope_grid(image)):
                return None
            steps[places] = np.where(rows == count - 1, max(grid), 0)
            offsets[places, 1], offsets[places, 2] = np.divmod(rows, grid[1])
        return (np.cumsum(steps) - steps)[:, None] + offsets

    def _encode(self, image: Image) -> Tensor:
        with self._busy:
            if (features := self._features.get(image.hash)) is None:
                fit_threads(self._device)
                with torch.inference_mode(), torch.autocast(self._device.type, enabled=False):
                    inputs = {name: tensor.to(self._device) for name, tensor in self._vision.inputs(image).items()}
                    [features] = self._module.get_image_features(**inputs, return_dict=True).pooler_output
                    features = self._features[image.hash] = features.cpu()
                self.encoded += 1
            return features

    @cached_property
    def _module(self) -> Any:
        """The stock model, around a text model of no size."""
        config = copy.deepcopy(self._vision.settled_config)
        config.text_config.update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
        with no_init_weights():
            module = AutoModel.from_config(config, dtype=torch.float32)
        delattr(module, self._vision.text_model)
        if missing := module.state_dict().keys() - self._weights.keys():
            raise InputError(f"model: the weights in {self._folder} lack model.{min(missing)}")
        weights = {name: self._weights[name].to(self._device, self._dtype) for name in module.state_dict()}
        module.load_state_dict(weights, assign=True)
        return module.to(self._device).eval()


def _mapped(folder: Path, text_model: str) -> Mapping[str, Tensor]:
    """Map the tensors of the model's body that are not the text model's."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            names = [
                name for name in list(file.keys()) if name.startswith("model.") and not name.startswith(text_model)
            ]
            tensors |= {name.removeprefix("model."): file.get_tensor(name) for name in names}
    return tensors
