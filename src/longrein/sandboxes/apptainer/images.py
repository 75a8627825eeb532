"""SIF files, run as they are, and registries' images, kept as SIF files. buildah builds the rest, as root folders."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from filelock import AsyncFileLock

from longrein.core.errors import Fault
from longrein.core.sandbox import HOST, Blueprint, SandboxConfig
from longrein.sandboxes.apptainer.command import Command
from longrein.sandboxes.commands import check_output, time_limit
from longrein.sandboxes.images import Image, Images
from longrein.system.cache import cache_folder

# What Apptainer and its shell add to the image's own variables.
_ADDED = re.compile(r"(APPTAINER|SINGULARITY)_.*|HOME|PWD|OLDPWD|SHLVL|PS1|PROMPT_COMMAND|USER_PATH|_")


class ApptainerImages(Images):
    def __init__(self, config: SandboxConfig, command: Command) -> None:
        super().__init__(config, command.scratch)
        self._command = command

    async def find(self, blueprint: Blueprint) -> Image:
        source = self._config.stand_in(blueprint.image) if isinstance(blueprint.image, str) else HOST
        is_file = source.endswith(".sif") and "://" not in source
        if source == HOST or (os.path.isabs(source) and not is_file and not Path(source, ".singularity.d").is_dir()):
            return await super().find(blueprint)
        limit = self._config.time_to_build(blueprint)
        async with time_limit(limit, "build_timeout", f"Apptainer cannot use {source}", Fault):
            path = Path(source).absolute() if is_file or os.path.isabs(source) else await self._pulled(source)
            return await self._read(path)

    async def _pulled(self, name: str) -> Path:
        address = name if "://" in name else f"docker://{name}"
        path = cache_folder("apptainer") / f"{hashlib.sha256(address.encode()).hexdigest()[:24]}.sif"
        async with AsyncFileLock(path.with_suffix(".lock"), run_in_executor=False):
            if not path.exists():
                # It gets its name only when it is whole. The user's environment holds logins and proxies.
                partial = path.with_suffix(".partial")
                env = {**os.environ, "APPTAINER_TMPDIR": str(self._command.scratch)}
                await check_output(
                    self._command.program, "--silent", "pull", "--force", "--", partial, address, env=env
                )
                partial.rename(path)
        return path

    async def _read(self, path: Path) -> Image:
        if not path.exists():
            raise Fault("there is no such file")
        # The variables are set by scripts in the image, so only running it tells them.
        listed = await check_output(*self._command.exec, path, "cat", "/proc/self/environ", env=self._command.env)
        pairs = (entry.partition("=")[::2] for entry in listed.split("\0") if entry)
        env = {name: value for name, value in pairs if not _ADDED.fullmatch(name)}
        return Image.from_config(await self._docker_settings(path) if path.is_file() else {}, env, root=path)

    async def _docker_settings(self, path: Path) -> dict[str, Any]:
        """A SIF that was made from a Docker image keeps that image's settings, though Apptainer ignores some."""
        sif, env = (self._command.program, "sif"), self._command.env
        for number in re.findall(r"(?m)^(\d+)\s.*\|JSON\.Generic", await check_output(*sif, "list", path, env=env)):
            found = json.loads(await check_output(*sif, "dump", number, path, env=env))
            if isinstance(found, dict) and not {"Env", "WorkingDir", "Entrypoint", "Cmd"}.isdisjoint(found):
                return found
        return {}
