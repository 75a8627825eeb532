"""Images as root folders, for the runtimes that have no image store of their own. buildah builds them."""

import asyncio
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from longrein.core.errors import Fault
from longrein.core.sandbox import HOST, Blueprint, SandboxConfig
from longrein.sandboxes.images.lookups import Lookups
from longrein.sandboxes.images.recipe import PATH, WORKDIR, Recipes
from longrein.sandboxes.images.store import Store


@dataclass(frozen=True)
class Image:
    root: Path | None
    """A folder that must not be changed. None for `host` itself."""
    on_host: bool
    """Whether the host's system folders belong in it, as they do in `host` and in what is built on that."""
    env: Mapping[str, str]
    workdir: str
    user: str | None = None
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()

    @property
    def main(self) -> tuple[str, ...]:
        """What a container would run first."""
        return self.entrypoint + self.command


class Images:
    """One job's images."""

    def __init__(self, config: SandboxConfig, scratch: Path) -> None:
        self._config, self._scratch = config, scratch
        self._recipes = Recipes(config, scratch)
        self._store: Store | None = None
        self._lookups = Lookups(self.find)

    async def get(self, blueprint: Blueprint) -> Image:
        """The image, with the blueprint's settings over its own as Docker puts them. Raises Fault with the cause."""
        image = await self._lookups.get(blueprint)
        if blueprint.entrypoint is not None:
            image = replace(image, entrypoint=blueprint.entrypoint, command=())
        return replace(
            image,
            env={**image.env, **blueprint.env},
            workdir=os.path.normpath(os.path.join(image.workdir, blueprint.workdir or "")),
            user=blueprint.user or image.user,
            command=image.command if blueprint.command is None else blueprint.command,
        )

    async def find(self, blueprint: Blueprint) -> Image:
        """The image as it is, built unless the cache has it."""
        if isinstance(blueprint.image, str):
            source = self._config.stand_in(blueprint.image)
            if source == HOST:
                return Image(None, True, {"PATH": PATH, "LANG": "C.UTF-8"}, WORKDIR)
            if os.path.isabs(source) and os.path.isdir(source):
                return Image(_usable_root(Path(source)), False, {"PATH": PATH}, WORKDIR)
        recipe = await asyncio.to_thread(self._recipes.of, blueprint.image)
        self._store = self._store or Store(self._scratch, self._config.passed())
        folder = await self._store.built(recipe, self._config.time_to_build(blueprint))
        settings = json.loads((folder / "config.json").read_text())
        env = dict(entry.partition("=")[::2] for entry in settings.get("Env") or ())
        return Image(
            root=folder / "root",
            on_host=recipe.on_host,
            env={"PATH": PATH, **env},
            workdir=settings.get("WorkingDir") or "/",
            user=settings.get("User") or None,
            entrypoint=tuple(settings.get("Entrypoint") or ()),
            command=tuple(settings.get("Cmd") or ()),
        )


def _usable_root(folder: Path) -> Path:
    if not os.path.lexists(folder / "bin/sh"):
        raise Fault(f"sandbox.images: {folder} is not a root folder: it has no bin/sh")
    if os.geteuid() not in (0, folder.stat().st_uid):
        raise Fault(f"sandbox.images: {folder} is another user's, so a sandbox could not write in it; use a copy")
    return folder
