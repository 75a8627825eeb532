"""Finding or downloading the config's `model`, and reading its context length and vocabulary size."""

import json
import logging
import os
from pathlib import Path

from longrein.config.schema import Config
from longrein.core.engine import Model
from longrein.core.errors import InputError
from longrein.inference import hub
from longrein.runs.folder import RunFolder

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 8192


def fetch_model(config: Config) -> Path:
    """The hub is asked only for a model that is not in its cache, so a prepared job runs offline."""
    return find_model(config) or _usable(hub.download(str(config.model)))


def find_model(config: Config) -> Path | None:
    """Return the model's folder, or None for a Hugging Face name that has not been downloaded."""
    if config.model is None:
        raise InputError("model: must be given, as a hub name, a model folder or a run folder")
    if os.path.isabs(config.model):
        return _usable(Path(config.model))
    return _usable(folder) if (folder := hub.cached(config.model)) else None


def _usable(folder: Path) -> Path:
    """A run folder stands for its latest whole checkpoint."""
    if not folder.is_dir():
        raise InputError(f"model: there is no folder {folder}")
    if (run := RunFolder(folder)).job():
        if (model := run.checkpoints.latest_model()) is None:
            raise InputError(f"model: the run in {folder} has no checkpoint")
        return model
    if not (folder / "config.json").is_file():
        raise InputError(f"model: {folder} has no config.json, so it is neither a model nor a run")
    return folder


def describe_model(config: Config, folder: Path, vocabulary: int) -> Model:
    path = folder / "config.json"
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"model: {path} is not valid JSON: {error}") from None
    data = data.get("text_config") or data
    native, wanted = data.get("max_position_embeddings") or data.get("n_positions"), config.rollout.max_context
    if native and wanted and wanted > native:
        log.warning(
            "rollout.max_context is %d, but the model's context holds %d tokens, so that applies.", wanted, native
        )
    context = min(filter(None, [native, wanted]), default=_UNSTATED_CONTEXT)
    vocabulary = min(vocabulary, data.get("vocab_size") or vocabulary)
    return Model(
        folder, vocabulary, context, config.device, config.precision, config.out, fp32_lm_head=config.fp32_lm_head
    )
