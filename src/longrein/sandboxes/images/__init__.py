"""Images as root folders, for the runtimes that have no image store of their own. buildah builds them."""

import asyncio
import json
import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from longrein.core.errors import Fault
from longrein.core.sandbox import HOST, Blueprint, SandboxConfig
from longrein.sandboxes.images.recipe import PATH, WORKDIR, Recipes
from longrein.sandboxes.images.store import Store


@dataclass(frozen=True)
class Image:
    env: Mapping[str, str]
    workdir: str
    user: str | None = None
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    name: str = ""
    """Its name in a Docker engine's store, or in a registry. The other runtimes use `root`."""
    root: Path | None = None
    """A folder or SIF file that must not be changed. It is None for `host` itself."""
    on_host: bool = False
    """Whether the host's system folders belong in it, as they do in `host` and in what is built on that."""
    mounts: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], env: Mapping[str, str], **location: Any) -> Self:
        """Read the settings of an OCI image config."""
        entrypoint, command = (tuple(config.get(key) or ()) for key in ("Entrypoint", "Cmd"))
        return cls(env, config.get("WorkingDir") or "/", config.get("User") or None, entrypoint, command, **location)


class Images:
    """One job's images. Each is looked up, fetched or built once, and one that failed is not tried again."""

    def __init__(self, config: SandboxConfig, scratch: Path) -> None:
        self._config, self._scratch = config, scratch
        self._recipes = Recipes(config, scratch)
        self._store: Store | None = None
        self._found: dict[str, Image | Fault] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, blueprint: Blueprint) -> Image:
        """Return the image, with the blueprint's settings over its own as Docker puts them.

        Raises Fault with the cause.
        """
        key = repr(blueprint.image)
        async with self._locks[key]:
            if key not in self._found:
                try:
                    self._found[key] = await self.find(blueprint)
                except Fault as fault:
                    self._found[key] = fault
        if isinstance(image := self._found[key], Fault):
            raise Fault(str(image))
        if blueprint.entrypoint is not None:
            image = replace(image, entrypoint=blueprint.entrypoint, command=())
        return replace(
            image,
            env={**image.env, **blueprint.env},
            workdir=posixpath.normpath(posixpath.join(image.workdir, blueprint.workdir or "")),
            user=blueprint.user or image.user,
            command=image.command if blueprint.command is None else blueprint.command,
            mounts=blueprint.mounts,
        )

    async def find(self, blueprint: Blueprint) -> Image:
        """Return the image as it is, built unless the cache has it."""
        if isinstance(blueprint.image, str):
            source = self._config.stand_in(blueprint.image)
            if source == HOST:
                return Image({"PATH": PATH, "LANG": "C.UTF-8"}, WORKDIR, on_host=True)
            if os.path.isabs(source) and os.path.isdir(source):
                return Image({"PATH": PATH}, WORKDIR, root=_usable_root(Path(source)))
        recipe = await asyncio.to_thread(self._recipes.of, blueprint.image)
        self._store = self._store or Store(self._scratch, self._config.passed())
        folder = await self._store.built(recipe, self._config.time_to_build(blueprint))
        settings = json.loads((folder / "config.json").read_text())
        env = dict(entry.partition("=")[::2] for entry in settings.get("Env") or ())
        return Image.from_config(settings, {"PATH": PATH, **env}, root=folder / "root", on_host=recipe.on_host)


def _usable_root(folder: Path) -> Path:
    if not os.path.lexists(folder / "bin/sh"):
        raise Fault(f"sandbox.images: {folder} is not a root folder: it has no bin/sh")
    if os.geteuid() not in (0, folder.stat().st_uid):
        raise Fault(f"sandbox.images: {folder} is another user's, so a sandbox could not write in it; use a copy")
    return folder
