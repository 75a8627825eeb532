"""A model as a config names it: finding or downloading it, and reading its context length and vocabulary size."""

import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longrein.core.chat import ChatBackend
from longrein.core.engine import Device, EngineConfig, Model, Precision
from longrein.core.errors import InputError
from longrein.runs.checkpoints import Checkpoint
from longrein.runs.folder import RunFolder

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from longrein.gateway.template import ChatTemplate


_UNSTATED_CONTEXT = 8192
_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_IN_FOLDERS = "*/*"
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
_IN_A_RUN = re.compile(r"(?P<run>.*?)(?:/checkpoints)?(?:/(?P<step>step-\d+)(?:/model|/adapter)?)?")


@dataclass(frozen=True)
class ModelSpec:
    """A model that answers, and how it is run. It may be the policy, an auxiliary model or a teacher."""

    name: str | None
    """A Hugging Face name, or the absolute path of a model, adapter, checkpoint or run. A chat backend needs none."""
    engine: EngineConfig | ChatBackend
    out: Path
    """The job's folder, for an engine's own files."""
    device: Device = "auto"
    precision: Precision = "auto"
    fp32_lm_head: bool = False
    max_context: int | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    tool_format: str | dict[str, Any] = "auto"
    processor_args: Mapping[str, Any] = field(default_factory=dict)

    def find(self) -> Path | None:
        """Return the model's folder, or None for a Hugging Face name that has not been downloaded."""
        return self._folder_of(self._given_name(), None, downloads=False)

    def fetch(self) -> Path:
        """The hub is asked only for a model that is not in its cache, so a prepared job runs offline."""
        folder = self._folder_of(self._given_name(), None, downloads=True)
        assert folder
        return folder

    def _given_name(self) -> str:
        if self.name is None:
            raise InputError("model: must be given, as a hub name, a model folder or a run folder")
        return self.name

    def _folder_of(
        self, name: str, revision: str | None, *, downloads: bool, adapter: Path | None = None
    ) -> Path | None:
        """An adapter stands for its base with the adapter merged in. With `adapter`, the name is that one's base."""
        folder = (
            Path(name).absolute() if _is_path(name) or (adapter and os.path.isdir(name)) else cached(name, revision)
        )
        if not (folder := folder or (download(name, revision) if downloads else None)):
            return None
        if (folder := _local(folder)).joinpath(_CONFIG).is_file():
            return folder
        if adapter:
            raise InputError(f"model: {folder} is an adapter too")
        from longrein.models.adapters import base_of, merged  # imports torch

        base_name, revision = base_of(folder)
        try:
            base = self._folder_of(base_name, revision, downloads=downloads, adapter=folder)
        except InputError as error:
            advice = f"Give its place as base_model_name_or_path in {folder / _ADAPTER}"
            raise InputError(f"{error}. It is the base of the adapter in {folder}. {advice}") from None
        return base and merged(folder, base, self.device, self.precision)

    def fetch_if_sampled(self) -> Path | None:
        """Return None if a chat backend answers, since that needs no model."""
        return None if isinstance(self.engine, ChatBackend) else self.fetch()

    def describe(self, folder: Path, vocabulary: int = 2**31) -> Model:
        """Describe the model in this folder. `vocabulary` is the size of its tokenizer, if that is known."""
        path = folder / "config.json"
        try:
            data = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"model: {path} is not valid JSON: {error}") from None
        data = data.get("text_config") or data
        native = data.get("max_position_embeddings") or data.get("n_positions")
        if native and self.max_context and self.max_context > native:
            warning = "rollout.max_context is %d, but the model's context holds %d tokens, so that applies."
            log.warning(warning, self.max_context, native)
        context = min(filter(None, [native, self.max_context]), default=_UNSTATED_CONTEXT)
        vocabulary = min(vocabulary, data.get("vocab_size") or vocabulary)
        model = Model(folder, vocabulary, context, self.device, self.precision, self.out)
        return replace(model, fp32_lm_head=self.fp32_lm_head, processor_args=self.processor_args)

    def load_template(self, folder: Path) -> "ChatTemplate":
        from longrein.gateway.template import ChatTemplate  # imports transformers

        arguments = self.template_args, self.tool_format, self.processor_args
        return ChatTemplate(folder, *arguments, sees_images=self.sees_images(folder))

    def sees_images(self, folder: Path) -> bool:
        """Whether the model in this folder has a vision tower, and its engine takes images."""
        from longrein.models.vision import multimodal_type  # imports transformers

        return bool(multimodal_type(folder)) and (isinstance(self.engine, ChatBackend) or self.engine.takes_images)


def _is_path(name: str) -> bool:
    """A config makes a path absolute only if it exists, which `RUN/step-10` does not. A hub's name has one slash."""
    is_in_a_run = "/step-" in name and os.path.isdir(os.path.dirname(name))
    return os.path.isabs(name) or name.count("/") > 1 or is_in_a_run


def _local(path: Path) -> Path:
    """Return the folder of a model or of an adapter. A run stands for its latest whole checkpoint."""
    if path.is_file() and (path.suffix == ".safetensors" or path.name in (_CONFIG, _ADAPTER)):
        path = path.parent
    parts = _IN_A_RUN.fullmatch(path.as_posix())
    if parts and (run := RunFolder(Path(parts["run"]))).job():
        if model := run.checkpoints.model_of(parts["step"]) if parts["step"] else run.checkpoints.latest_model():
            return model
        raise InputError(f"model: the run in {run.path} has no checkpoint")
    if not path.is_dir():
        raise InputError(f"model: there is no folder {path}")
    copied = Checkpoint(0, path)  # It may be a checkpoint that has been copied out of its run.
    for folder, file in ((path, _CONFIG), (path, _ADAPTER), (copied.model, _CONFIG), (copied.adapter, _ADAPTER)):
        if (folder / file).is_file():
            return folder
    raise InputError(f"model: {path} has no config.json, so it is no model, and it is no adapter, checkpoint or run")


def cached(name: str, revision: str | None = None) -> Path | None:
    """Return a model's folder in the cache, or None if its weights have not been downloaded."""
    try:
        folder = _snapshot(name, revision, offline=True)
    except (OSError, ValueError):
        return None
    return folder if any(folder.glob("*.safetensors")) else None


def download(name: str, revision: str | None = None) -> Path:
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        with suppress(LocalEntryNotFoundError):
            _snapshot(name, revision)
        return cached(name, revision) or _file_by_file(name, revision)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model: {name} is no folder here, and cannot be fetched from the hub: {cause}") from None


def _snapshot(name: str, revision: str | None, *, offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    patterns: dict[str, Any] = {"allow_patterns": _FILES, "ignore_patterns": _IN_FOLDERS}
    return Path(snapshot_download(name, revision=revision, local_files_only=offline, **patterns))


def _file_by_file(name: str, revision: str | None) -> Path:
    """For a mirror that serves a model's files, but not the listing that a snapshot needs."""
    from huggingface_hub import hf_hub_download, model_info

    model = model_info(name, revision=revision)
    files = [sibling.rfilename for sibling in model.siblings or []]
    for file in files:
        if any(fnmatch(file, pattern) for pattern in _FILES) and not fnmatch(file, _IN_FOLDERS):
            hf_hub_download(name, file, revision=model.sha)
    # Only this points the cache's `main` at the files, so a download that was cut off is not taken for a model.
    return Path(hf_hub_download(name, _ADAPTER if _ADAPTER in files else _CONFIG, revision=revision)).parent
