"""Models from the Hugging Face hub. Its library is slow to import, and a model in a folder does not need it."""

from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from longrein.core.errors import InputError

_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_IN_FOLDERS = "*/*"
_CONFIG = "config.json"


def cached(name: str) -> Path | None:
    """Return a model's folder in the cache, or None if its weights have not been downloaded."""
    try:
        folder = _snapshot(name, offline=True)
    except (OSError, ValueError):
        return None
    return folder if any(folder.glob("*.safetensors")) else None


def download(name: str) -> Path:
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        with suppress(LocalEntryNotFoundError):
            _snapshot(name)
        return cached(name) or _file_by_file(name)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model: {name} is no folder here, and cannot be fetched from the hub: {cause}") from None


def _snapshot(name: str, *, offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=_IN_FOLDERS, local_files_only=offline))


def _file_by_file(name: str) -> Path:
    """For a mirror that serves a model's files, but not the listing that a snapshot needs."""
    from huggingface_hub import hf_hub_download, model_info

    model = model_info(name)
    for file in (sibling.rfilename for sibling in model.siblings or []):
        if any(fnmatch(file, pattern) for pattern in _FILES) and not fnmatch(file, _IN_FOLDERS):
            hf_hub_download(name, file, revision=model.sha)
    # Only this points the cache's `main` at the files, so a download that was cut off is not taken for a model.
    return Path(hf_hub_download(name, _CONFIG)).parent
