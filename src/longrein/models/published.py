"""What a model's folder holds beside the weights that are trained, so that a checkpoint is that model again.

Of a multimodal model only the text model is loaded. A checkpoint gets the rest back: its architecture, its vision
weights, its layers for multi-token prediction, and files such as the image processor's.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

SIDE_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken")
_INDEX = "model.safetensors.index.json"
_TEXT_MODELS = ("model.language_model.", "model.text_model.")


class Published:
    """The untrained parts of a model's folder, held in memory, since it may be a checkpoint that is pruned later."""

    def __init__(self, folder: Path, module: Any, unexpected: Collection[str]) -> None:
        """`unexpected` names the tensors that transformers found and did not load."""
        side_files = (path for path in folder.iterdir() if path.suffix in SIDE_FILES and "index" not in path.name)
        self._files = {path.name: path.read_bytes() for path in side_files if not path.name.startswith("adapter_")}
        ignored = module._keys_to_ignore_on_load_unexpected or ()
        tensors = {name: tensor for path in weight_files(folder) for name, tensor in load_file(path).items()}
        loaded = module.state_dict().keys()
        unloaded = (
            name for name in tensors.keys() - loaded if name in unexpected or any(re.search(p, name) for p in ignored)
        )
        self._untrained = {name: tensors[name].clone() for name in unloaded}
        self.names = set(tensors)
        renamed = tensors.keys() - loaded
        self.prefix = next((p for p in _TEXT_MODELS if any(name.startswith(p) for name in renamed)), "model.")
        """What stands for `model.` in the names of the published architecture's modules."""

    def complete(self, folder: Path, dtype: torch.dtype) -> None:
        """Add what was kept to a checkpoint.

        `folder` has the trained weights in this dtype, as transformers saves them.
        """
        is_quantized = "quantization_config" in json.loads((folder / "config.json").read_bytes())
        for name, data in self._files.items():
            (folder / name).write_bytes(data)
        config = json.loads(self._files["config.json"])
        config.setdefault("dtype")
        for section in filter(None, [config, config.get("text_config")]):
            section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, str(dtype).removeprefix("torch."))
            if not is_quantized:
                section.pop("quantization_config", None)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        if self._untrained:
            save_file(self._untrained, folder / "model-untrained.safetensors", {"format": "pt"})
            if (folder / "model.safetensors").exists():  # a loader would read that one alone
                (folder / "model.safetensors").rename(folder / "model-trained.safetensors")
        if not (folder / "model.safetensors").exists():
            index: dict[str, str] = {}
            for path in sorted(folder.glob("*.safetensors")):
                with safe_open(path, "pt") as file:
                    index |= dict.fromkeys(file.keys(), path.name)
            (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files that transformers reads. Mistral's folders also hold some in a format of their own."""
    if (folder / _INDEX).exists():
        return [folder / name for name in set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())]
    return list(folder.glob("model.safetensors"))
