"""LoRA adapters as peft stores them: naming their base so that another machine finds it, and merging them into it."""

import hashlib
import json
import logging
import math
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from longrein.core.engine import Device, Precision
from longrein.core.errors import InputError
from longrein.models.device import choose
from longrein.models.published import SIDE_FILES, weight_files
from longrein.system.files import cache_folder

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SNAPSHOT = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})")
_FACTOR = re.compile(r"base_model\.model\.(?P<layer>.+)\.lora_[AB]\.weight")
_DECODER = re.compile(r"^(model\.language_model|model\.text_model|language_model\.model|backbone)\.")
"""What some architectures' files have in place of the `model.` of a loaded text model."""
_VARIANTS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "fan_in_fan_out",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
)


def portable_name(model: Path) -> tuple[str, str | None]:
    """Return the hub's name and revision of a folder in its cache. Any other folder has only its path."""
    if found := _SNAPSHOT.fullmatch(model.as_posix()):
        return found["name"].replace("--", "/"), found["revision"]
    return str(model), None


def base_of(adapter: Path) -> tuple[str, str | None]:
    """Return the name and the revision of an adapter's base model."""
    config = _config(adapter)
    name, revision = portable_name(Path(config["base_model_name_or_path"]))
    return name, revision or config.get("revision")


def merged(adapter: Path, base: Path, device: Device, precision: Precision) -> Path:
    """Return a folder in the cache that has the base model with the adapter merged in, in the job's precision."""
    dtype = choose(device, precision)[1]
    sources = sorted(path for folder in (adapter, base) for path in folder.iterdir() if path.is_file())
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    folder = cache_folder("merged") / hashlib.sha256(ascii([dtype, stamps]).encode()).hexdigest()[:16]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            log.info("Merging the adapter %s into its base model, in %s.", adapter, folder)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (partial := Path(scratch, "model")).mkdir()
                _merge(adapter, base, partial, dtype)
                partial.rename(folder)
    return folder


def _merge(adapter: Path, base: Path, folder: Path, dtype: torch.dtype) -> None:
    """It goes file by file, which takes little memory, and keeps the base's layout. The adapter's tokenizer wins."""
    config, factors = _config(adapter), _factors(adapter)
    if "quantization_config" in json.loads((base / "config.json").read_bytes()):
        raise InputError(f"model: the base of {adapter} is quantised, so name its checkpoint's merged model instead")
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])

    def changed(path: Path) -> dict[str, Tensor]:
        tensors = load_file(path)
        for name, weight in tensors.items():
            if pair := factors.pop(_DECODER.sub("model.", name), None):
                if (change := pair[1].float() @ pair[0].float()).shape != weight.shape:
                    raise InputError(f"model: {adapter} does not fit {base}, whose {name} has another shape")
                tensors[name] = weight.float() + scale * change
        return tensors

    paths = sorted(weight_files(base))
    files: Iterable[dict[str, Tensor]] = map(changed, paths)
    if dtype == torch.bfloat16:
        files = rounded_stochastically(files, torch.device("cpu"))
    for path, tensors in zip(paths, files, strict=True):
        save_file(tensors, folder / path.name, {"format": "pt"})
    if factors:
        raise InputError(f"model: {adapter} does not fit {base}, which has no weight {min(factors)}")
    for path in (*base.iterdir(), *adapter.iterdir()):
        if path.suffix in SIDE_FILES and not path.name.startswith("adapter_"):
            shutil.copyfile(path, folder / path.name)


def _config(adapter: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads((adapter / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"model: {adapter / CONFIG} is no JSON object: {error}") from None
    for key in (key for key in ("base_model_name_or_path", "r", "lora_alpha") if not config.get(key)):
        raise InputError(f"model: {adapter / CONFIG} has no {key}")
    for key in filter(config.get, _VARIANTS):
        raise _not_plain(adapter, key)
    return config


def _factors(adapter: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """Read LoRA's A and B, by the name that their weight has in the text model."""
    try:
        tensors = load_file(adapter / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise InputError(f"model: {adapter / WEIGHTS} cannot be read: {error}") from None
    factors = {}
    for name in tensors:
        down, up = (re.sub(r"lora_[AB]", f"lora_{part}", name) for part in "AB")
        if not ((found := _FACTOR.fullmatch(name)) and down in tensors and up in tensors):
            raise _not_plain(adapter, name)
        factors[_DECODER.sub("model.", f"{found['layer']}.weight")] = tensors[down], tensors[up]
    return factors


def _not_plain(adapter: Path, sign: str) -> InputError:
    return InputError(f"model: {adapter} has {sign}, so it is no plain LoRA. Merge it with peft, and name the result.")


def rounded_stochastically(layers: Iterable[Mapping[str, Tensor]], device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Round fp32 matrices to bf16 without a bias, and the same way each time.

    A base weight is a bf16 number, and an adapter often moves it by less than half the way to the next one. Rounding to
    the nearest would undo every such change. Here the weight takes the next number with a probability that equals the
    share of the way, so the change survives in each sum over many weights.
    """
    generator = torch.Generator(device).manual_seed(0)

    def rounded(weight: Tensor) -> Tensor:
        if weight.dtype != torch.float32 or weight.ndim < 2:
            return weight
        # bf16 is the upper half of fp32's bits, so noise in the lower half carries over with that probability.
        bits = torch.randint(2**16, weight.shape, generator=generator, dtype=torch.int32, device=device)
        return bits.add_(weight.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()

    for layer in layers:
        yield {name: rounded(weight) for name, weight in layer.items()}
