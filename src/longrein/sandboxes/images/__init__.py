"""Images as root folders, for the runtimes that have no image store of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from longrein.core.errors import Fault
from longrein.core.sandbox import HOST, Blueprint, SandboxConfig

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Image:
    root: Path | None
    env: Mapping[str, str]
    workdir: str
    user: str | None
    main: tuple[str, ...]


class Images:
    def __init__(self, config: SandboxConfig, scratch: Path) -> None:
        self._config = config

    async def get(self, blueprint: Blueprint) -> Image:
        if not isinstance(blueprint.image, str):
            raise Fault("building is not available")
        source = self._config.stand_in(blueprint.image)
        main = (blueprint.entrypoint or ()) + (blueprint.command or ())
        root = None if source == HOST else Path(source)
        return Image(root, {"PATH": PATH, **blueprint.env}, blueprint.workdir or "/app", blueprint.user, main)
