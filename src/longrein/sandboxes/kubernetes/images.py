"""Images in registries. The nodes pull them, and we read only their settings, with skopeo."""

import asyncio
import hashlib
import json
import logging
import shutil
import tarfile
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

from longrein.core.errors import Fault
from longrein.core.sandbox import HOST, Blueprint, SandboxConfig
from longrein.sandboxes.commands import check_output, time_limit
from longrein.sandboxes.images import Image
from longrein.sandboxes.images.recipe import PATH, Recipe, fingerprint, qualified
from longrein.sandboxes.images.store import Store
from longrein.sandboxes.remote.images import NamedImages
from longrein.system.files import cache_folder, write_atomically

log = logging.getLogger(__name__)

_MOUNTS = "longrein-mounts"


class RegistryImages(NamedImages):
    def __init__(self, config: SandboxConfig, scratch: Path, registry: str | None) -> None:
        super().__init__(config, scratch)
        self._registry = registry
        self._by_name: dict[str, Image] = {}
        self._with_mounts: dict[tuple[Path, ...], str | None] = {}

    async def host_with(self, mounts: Mapping[str, Path]) -> tuple[str, dict[str, str]]:
        """Return the image `host` with these folders in it, and where it has each.

        A node then fetches them once. Without a registry they are left out, and each sandbox is sent a copy.
        """
        host = (await self.get(Blueprint(HOST))).name
        folders = tuple(mounts.values())
        if not folders:
            return host, {}
        async with self._locks[repr(folders)]:
            if folders not in self._with_mounts:
                try:
                    self._with_mounts[folders] = await self._add_layer(host, folders)
                except Fault as error:
                    log.warning("The agent is copied into each pod, which is slow: %s", error)
                    self._with_mounts[folders] = None
        if name := self._with_mounts[folders]:
            return name, {target: f"/{_MOUNTS}/{number}" for number, target in enumerate(mounts)}
        return host, {}

    async def find(self, blueprint: Blueprint) -> Image:
        """A Compose project names its services' images as we have named them."""
        known = isinstance(blueprint.image, str) and self._by_name.get(blueprint.image)
        return known or await super().find(blueprint)

    async def _made(self, recipe: Recipe, name: str, timeout: float) -> Image:
        async with self._locks[name]:
            if name != recipe.tag:
                async with time_limit(timeout, "build_timeout", f"the image {name} cannot be pulled", Fault):
                    image = await _published(qualified(name))
            else:
                self._store = self._store or Store(self._scratch, self._config.passed())
                image = await self._pushed(recipe.name, recipe.key, partial(self._store.push, recipe, timeout=timeout))
        self._by_name[image.name] = image
        return image

    async def _pushed(self, what: str, key: str, push: Callable[[str], Awaitable[None]]) -> Image:
        """Return the image that has this key in `sandbox.registry`. It is pushed unless an earlier job has done so."""
        if not self._registry:
            raise Fault(f"{what} has to be built into an image: set sandbox.registry to a repository to push that to")
        name = f"{self._registry}:{key}"
        try:
            return _image(*await _look_up(name))
        except Fault as error:
            if not any(words in str(error).lower() for words in ("manifest unknown", "name unknown", "not found")):
                raise Fault(f"sandbox.registry: {error}") from error
        await push(name)
        return _image(*await _look_up(name))

    async def _add_layer(self, base: str, folders: tuple[Path, ...]) -> str:
        """This runs no builder, so it also works where the trainer has no privileges."""

        async def push(name: str) -> None:
            with tempfile.TemporaryDirectory(dir=self._scratch) as copy:
                await _skopeo("copy", "--format=oci", f"docker://{base}", f"dir:{copy}")
                await asyncio.to_thread(_append, Path(copy), folders)
                await _skopeo("copy", f"dir:{copy}", f"docker://{name}")

        contents = [await asyncio.to_thread(fingerprint, folder, contents=True) for folder in folders]
        key = hashlib.sha256(json.dumps([base, contents]).encode()).hexdigest()[:24]
        async with time_limit(self._config.time_to_build(Blueprint(HOST)), "build_timeout", "it was not pushed"):
            return (await self._pushed("it", key, push)).name


async def _published(name: str) -> Image:
    """A tag is looked up once, since registries limit how often one may ask."""
    file = cache_folder("kubernetes") / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.json"
    if not file.exists():
        write_atomically(file, json.dumps(await _look_up(name)).encode())
    return _image(*json.loads(file.read_bytes()))


async def _look_up(name: str) -> tuple[str, str]:
    """Return an image's name by its digest, and its config. A node may have another image under the same tag."""
    manifest = await _skopeo("inspect", "--raw", f"docker://{name}")
    repository = name.partition("@")[0]
    repository = repository.rpartition(":")[0] if ":" in repository.rpartition("/")[2] else repository
    pinned = f"{repository}@sha256:{hashlib.sha256(manifest.encode()).hexdigest()}"
    return pinned, await _skopeo("inspect", "--config", f"docker://{pinned}")


def _image(name: str, config: str) -> Image:
    settings = json.loads(config).get("config") or {}
    env = dict(entry.partition("=")[::2] for entry in settings.get("Env") or ())
    return Image.from_config(settings, {"PATH": PATH, **env}, name=name)


def require_skopeo() -> None:
    if not shutil.which("skopeo"):
        raise Fault("skopeo is not installed: run `sudo apt-get install skopeo`, or `brew install skopeo`")


async def _skopeo(action: str, *arguments: str) -> str:
    try:
        return await check_output("skopeo", "--override-os=linux", action, "--retry-times=3", *arguments)
    except Fault as error:
        raise Fault(str(error).rpartition('msg="')[2].removesuffix('"').replace('\\"', '"')) from None


def _append(image: Path, folders: tuple[Path, ...]) -> None:
    """Add a layer with these folders to an image in skopeo's format `dir`."""

    def add(draft: Path, media_type: str) -> dict[str, object]:
        with draft.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        size = draft.replace(image / digest).stat().st_size
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": size}

    def for_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.mode |= 0o555 if member.mode & 0o100 else 0o444
        return member

    draft = image / "draft"
    with tarfile.open(draft, "w") as layer:
        for number, folder in enumerate(folders):
            layer.add(folder.resolve(), f"{_MOUNTS}/{number}", filter=for_all)
    manifest = json.loads((image / "manifest.json").read_bytes())
    manifest["layers"].append(add(draft, "application/vnd.oci.image.layer.v1.tar"))
    config = json.loads((image / manifest["config"]["digest"].partition(":")[2]).read_bytes())
    config["rootfs"]["diff_ids"].append(manifest["layers"][-1]["digest"])
    config.pop("history", None)
    draft.write_text(json.dumps(config))
    manifest["config"] = add(draft, manifest["config"]["mediaType"])
    (image / "manifest.json").write_text(json.dumps(manifest))
