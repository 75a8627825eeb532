"""Where longrein keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """A folder under `$LONGREIN_CACHE`, which by default is `longrein` in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longrein"
    folder = Path(os.environ.get("LONGREIN_CACHE") or default).absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
