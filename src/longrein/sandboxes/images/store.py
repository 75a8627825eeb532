"""The cache of built images. Jobs share it, and lock what they are building."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import AsyncFileLock

from longrein.core.errors import Fault
from longrein.core.sandbox import Passed
from longrein.sandboxes.images import builder, host
from longrein.sandboxes.images.dockerfile import HEREDOCS, mode_of
from longrein.sandboxes.images.recipe import SOURCE, Recipe
from longrein.sandboxes.scratch import remove
from longrein.system.files import cache_folder

_OPTIONS = (
    "--isolation=chroot --network=host --format=docker --pull=missing --layers=false --force-rm --http-proxy=false"
)


def require_buildah(image: str) -> None:
    if not shutil.which("buildah"):
        raise Fault(f"building {image} needs buildah: run `sudo apt-get install buildah`")


class Store:
    def __init__(self, scratch: Path, passed: Passed) -> None:
        self._scratch, self._passed = scratch, passed
        self._folder = cache_folder("images")
        self._folder.chmod(0o700)  # Images hold setuid programs.
        self._bases: set[str] = set()

    async def built(self, recipe: Recipe, timeout: float) -> Path:
        """Return a folder that holds the image's `root` and `config.json`."""
        folder = self._folder / recipe.key
        if not folder.exists():
            async with AsyncFileLock(folder.with_suffix(".lock"), run_in_executor=False):
                if not folder.exists():
                    # It gets its name only when it is whole, so a killed build is never taken for an image.
                    partial = folder.with_suffix(".partial")
                    await remove(partial)
                    partial.mkdir()
                    try:
                        await self._build(recipe, partial, timeout)
                        partial.rename(folder)
                    finally:
                        await remove(partial)
        return folder

    async def push(self, recipe: Recipe, name: str, timeout: float) -> None:
        """Build the image, and push it under this name."""
        await self._build(recipe, None, timeout, name)

    async def _build(self, recipe: Recipe, output: Path | None, timeout: float, push: str | None = None) -> None:
        require_buildah(recipe.name)
        for base in recipe.bases:
            async with AsyncFileLock(self._folder / f"{base.key}.base.lock", run_in_executor=False):
                if base.key not in self._bases:
                    await self._build(base, None, timeout)
                    self._bases.add(base.key)

        log = self._folder / f"{recipe.key}.log"
        work = Path(tempfile.mkdtemp(prefix="build-", dir=self._scratch))
        try:
            async with asyncio.timeout(timeout):
                status = await self._run_builder(self._request(recipe, work, output, push), work, log)
        except TimeoutError:
            limit = f"{timeout:g} s (sandbox.build_timeout)"
            raise Fault(f"{recipe.name} did not build within {limit}; its log is {log}") from None
        finally:
            await remove(work)
        if status:
            raise Fault(f"{recipe.name} did not build: {_last_lines(log)}; its log is {log}")

    def _request(self, recipe: Recipe, work: Path, output: Path | None, push: str | None) -> builder.BuildRequest:
        (work / "Dockerfile").write_text(recipe.text, encoding="utf-8", errors="surrogateescape")
        for name in ("context", "heredocs", "empty", "tmp"):
            (work / name).mkdir()
        for name, text in recipe.heredocs.items():
            (work / "heredocs" / name).parent.mkdir()
            (work / "heredocs" / name).write_text(text, encoding="utf-8", errors="surrogateescape")
            (work / "heredocs" / name).chmod(mode_of(name))

        pack = []
        if recipe.source and recipe.source.is_dir():
            pack = ["tar", "--numeric-owner", "--xattrs", "-C", str(recipe.source), "-cf", SOURCE, "."]
        elif recipe.source:
            pack = ["cp", "--reflink=auto", str(recipe.source), SOURCE]

        volumes = {inside: str(source) for inside, source in self._passed.files.items()}
        if recipe.on_host:
            volumes |= {folder: folder for folder in host.system_folders()}
            volumes |= dict.fromkeys(host.private_folders(), str(work / "empty"))
        options = [*_OPTIONS.split(), *recipe.options, f"--build-context={HEREDOCS}={work / 'heredocs'}"]
        options += [f"--volume={source}:{inside}:ro" for inside, source in volumes.items()]
        options += [f"--build-arg={name}={value}" for name, value in self._passed.env.items() if recipe.context]
        options += ["--omit-history"] * bool(push)  # It has the values of the build's arguments, which may be secrets.
        options += [f"--file={work / 'Dockerfile'}", str(recipe.context.absolute() if recipe.context else ".")]
        # A stand-in that is also run as it is must keep its tag.
        tag = f"{recipe.tag}-output" if output or push else recipe.tag
        store = str(self._folder / "store")
        return builder.BuildRequest(
            store=store, tag=tag, options=options, pack=pack, output=str(output) if output else None, push=push
        )

    async def _run_builder(self, request: builder.BuildRequest, work: Path, log: Path) -> int:
        argv = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", sys.executable, "-I", builder.__file__]
        argv = argv if os.geteuid() == 0 else ["buildah", "unshare", *argv]
        variables = {**os.environ, "TMPDIR": str(work / "tmp")}
        if not os.path.isfile(os.path.join(variables.get("DOCKER_CONFIG", ""), "config.json")):
            variables.pop("DOCKER_CONFIG", None)  # buildah would fail for want of logins there
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=work / "context",
                env=variables,
                start_new_session=True,
            )
        assert process.stdin
        try:
            process.stdin.write(json.dumps(request).encode() + b"\n")
            return await process.wait()
        finally:
            process.stdin.close()
            await process.wait()


def _last_lines(log: Path) -> str:
    """Return the cause from a build's log. The last line names the step, and those before are usually its error."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2**16))
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith(("STEP ", "subprocess exited with status"))]
    return " | ".join(line if len(line) <= 240 else f"{line[:120]}...{line[-120:]}" for line in lines[-3:])
