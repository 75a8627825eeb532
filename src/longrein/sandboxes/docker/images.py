"""Images in the engine's own store."""

import json
import re
import secrets
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from longrein.core.errors import Fault
from longrein.core.sandbox import SandboxConfig
from longrein.sandboxes.commands import time_limit
from longrein.sandboxes.docker.client import docker, options, run_logged
from longrein.sandboxes.images import Image
from longrein.sandboxes.images.dockerfile import HEREDOCS, mode_of
from longrein.sandboxes.images.recipe import PATH, WORKDIR, Recipe
from longrein.sandboxes.remote.archives import pack
from longrein.sandboxes.remote.images import NamedImages
from longrein.system.files import cache_folder


class DockerImages(NamedImages):
    def __init__(self, config: SandboxConfig) -> None:
        super().__init__(config, cache_folder("docker"))
        self._passed = config.passed()

    async def _made(self, recipe: Recipe, name: str, timeout: float) -> Image:
        async with self._locks[name]:
            if image := await _inspect(name):
                return image
            for base in recipe.bases:
                await self._made(base, base.tag, timeout)
            log = cache_folder("docker") / f"{recipe.key}.log"
            async with time_limit(timeout, "build_timeout", f"{recipe.name} did not build", Fault):
                if recipe.context:
                    await self._build(recipe, log)
                elif recipe.source:
                    await _load(recipe, recipe.source)
                else:
                    await docker("pull", "--quiet", name)
            if image := await _inspect(name):
                return image
        raise Fault(f"{recipe.name} was built, but not into the engine's store; run `docker buildx use default`")

    async def _build(self, recipe: Recipe, log: Path) -> None:
        # Files reach a build through an image of their own, which both of Docker's builders can copy from.
        files = {name: text.encode(errors="surrogateescape") for name, text in recipe.heredocs.items()}
        files |= {f"certificates{inside}": file.read_bytes() for inside, file in self._passed.files.items()}
        async with _image_of(files) as extras:
            text = recipe.text.replace(f"from={HEREDOCS}", f"from={extras}")
            copies = "".join(f"\nCOPY --from={extras} /certificates{path} {path}" for path in self._passed.files)
            text = re.sub(r"(?m)^FROM .*", lambda line: line[0] + copies, text)
            flags = ["--force-rm", f"--tag={recipe.tag}", *recipe.options, *options("--build-arg", self._passed.env)]
            stdin = text.encode(errors="surrogateescape")
            await run_logged(log, "build", *flags, "--file=-", str(recipe.context), stdin=stdin)


async def _inspect(name: str) -> Image | None:
    found = await docker("image", "inspect", "--format={{json .Config}}", name, check=False)
    return Image.from_config(json.loads(found) or {}, {}, name=name) if found.strip() else None


async def _load(recipe: Recipe, source: Path) -> None:
    """Load a stand-in, which is a root folder, an archive of one, or a saved image."""
    importing = ["import", f"--change=ENV PATH={PATH}", f"--change=WORKDIR {WORKDIR}", "-", recipe.tag]
    if source.is_dir():
        async with pack([(child, child.name) for child in source.iterdir()], keep_owners=True) as archive:
            await docker(*importing, stdin=archive)
        return
    with source.open("rb") as file:
        if recipe.text.startswith("FROM scratch"):
            await docker(*importing, stdin=file)
        else:
            loaded = await docker("load", "--quiet", stdin=file)  # "Loaded image: NAME", or "Loaded image ID: ID"
            await docker("tag", loaded.split()[-1], recipe.tag)


@asynccontextmanager
async def _image_of(files: Mapping[str, bytes]) -> AsyncIterator[str]:
    name = f"localhost/longrein-files:{secrets.token_hex(8)}"
    if not files:
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="longrein-files-") as folder:
        for path, data in files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(data)
            Path(folder, path).chmod(mode_of(path))
        async with pack([(child, child.name) for child in Path(folder).iterdir()]) as archive:
            await docker("import", "-", name, stdin=archive)
    try:
        yield name
    finally:
        await docker("rmi", name, check=False)
