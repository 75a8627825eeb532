"""Images that a sandbox's machine knows by name. What we build is named by its contents, so it is built once."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import replace

from longrein.core.sandbox import HOST, Blueprint, SandboxConfig
from longrein.sandboxes.images import Image, Images
from longrein.sandboxes.images.recipe import WORKDIR, Recipe

HOST_IMAGE = "python:3.12.11-slim-bookworm"
"""What `host` stands for, since the sandbox's machine may not be ours. Our own programs there run on its Python."""


class RemoteConfig(SandboxConfig, ABC):
    def stand_in(self, image: str) -> str:
        for name in (image, HOST, HOST_IMAGE):
            if (source := super().stand_in(name)) != HOST:
                return source
        return HOST_IMAGE


class NamedImages(Images, ABC):
    async def find(self, blueprint: Blueprint) -> Image:
        recipe = await asyncio.to_thread(self._recipes.of, blueprint.image)
        timeout = self._config.time_to_build(blueprint)
        if not isinstance(blueprint.image, str):
            image = await self._made(recipe, recipe.tag, timeout)
        elif recipe.bases:
            image = await self._made(recipe.bases[0], recipe.bases[0].tag, timeout)
        else:
            image = await self._made(recipe, self._config.stand_in(blueprint.image).removeprefix("docker://"), timeout)
        return replace(image, workdir=WORKDIR, entrypoint=(), command=()) if blueprint.image == HOST else image

    @abstractmethod
    async def _made(self, recipe: Recipe, name: str, timeout: float) -> Image:
        """Return the image, fetched or built. `name` is that of a published image, or else the recipe's tag."""
