"""What one job owns on an engine, and the removal of what dead jobs left there.

All that a job makes carries its label. The job also keeps one idle sentinel container, which ends when our end of
its standard input closes, however we end. So the engine itself knows which jobs live, whatever machine they run on.
"""

import asyncio
import itertools
import json
import logging
import re
import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from longrein.core.errors import Fault
from longrein.core.sandbox import HOST, Blueprint
from longrein.sandboxes import supervisor
from longrein.sandboxes.docker import engine_side
from longrein.sandboxes.docker.client import REQUEST_TIMEOUT, Client, copy_in, docker, temporary_container
from longrein.sandboxes.docker.control import ControlShell, idle_container
from longrein.sandboxes.images import Images
from longrein.sandboxes.remote.archives import pack

log = logging.getLogger(__name__)

LABEL = "longrein.job"
_KINDS = {"container": ["--all"], "network": [], "volume": []}
_LIVE_SENTINEL = re.compile(r"^(\S+)-beacon (?:running|created .*second)", re.MULTILINE)

_ON_THE_MACHINE = ("--privileged", *(f"--{namespace}=host" for namespace in ("pid", "network", "cgroupns", "userns")))
_REQUEST = engine_side.command("requests")


class Job:
    def __init__(self) -> None:
        self.name = f"longrein-{secrets.token_hex(5)}"
        self.label = f"--label={LABEL}={self.name}"
        self.bridge = f"br-{secrets.token_hex(6)}"
        """The device of its outbound network. A machine's own firewall may know Docker's bridges by this form."""
        self._numbers = itertools.count(1)
        self._lock = asyncio.Lock()
        self._sentinel: ControlShell | None = None
        self._sentinel_stack = AsyncExitStack()
        self._volumes: dict[Path, str] = {}

    def new_name(self) -> str:
        return f"{self.name}-{next(self._numbers)}"

    async def keep_alive(self, image: str) -> None:
        """Start the sentinel, before making anything else. Other jobs find it by the suffix `-beacon` of its name."""
        async with self._lock:
            if self._sentinel is None or not self._sentinel.running:
                self._sentinel, self._volumes = None, {}
                await self._sentinel_stack.aclose()
                sentinel = idle_container(f"{self.name}-beacon", [self.label, "--network=none"], image)
                self._sentinel = await self._sentinel_stack.enter_async_context(sentinel)

    async def volume(self, folder: Path, image: str) -> str:
        """Return the name of a volume with a copy of the folder, made once.

        The engine may not see our disk to mount it.
        """
        async with self._lock:
            if folder not in self._volumes:
                name = self.new_name()
                await docker("volume", "create", self.label, name)
                async with idle_container(name, [self.label, "--network=none", f"--volume={name}:/.volume"], image):
                    await copy_in(name, folder, "/.volume")
                self._volumes[folder] = name
        return self._volumes[folder]


@asynccontextmanager
async def open_job() -> AsyncIterator[Job]:
    await _remove_orphans()
    job = Job()
    try:
        yield job
    finally:
        await job._sentinel_stack.aclose()
        await _remove_orphans()  # Without its sentinel this job is dead too.


async def remove(label: str) -> None:
    """Remove the containers, networks and volumes that carry a label. What will not go is left to a later job."""
    try:
        async with asyncio.timeout(2 * REQUEST_TIMEOUT):
            for kind, flags in _KINDS.items():
                # A container that is already on its way out cannot be removed, only waited for.
                while found := (await docker(kind, "ls", *flags, "--quiet", f"--filter=label={label}")).split():
                    force = ["--force", "--volumes"] if kind == "container" else []
                    if set((await docker(kind, "rm", *force, *found, check=False)).split()) == set(found):
                        break
                    await asyncio.sleep(0.5)
    except (Fault, TimeoutError) as error:
        log.warning("Cannot remove what Docker holds under %s: %s", label, str(error) or "it takes too long")


async def _remove_orphans() -> None:
    # Owners are listed before sentinels, so a job that begins in between is not taken for dead.
    labelled = f"--filter=label={LABEL}"
    owner = f'--format={{{{.Label "{LABEL}"}}}}'
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT):
            owners = [await docker(kind, "ls", *flags, labelled, owner) for kind, flags in _KINDS.items()]
            states = await docker("ps", "--all", labelled, "--format={{.Names}} {{.State}} {{.RunningFor}}")
    except (Fault, TimeoutError) as error:
        log.warning("Cannot look for what was left on the Docker engine: %s", str(error) or "it does not answer")
        return
    for dead in set("".join(owners).split()) - set(_LIVE_SENTINEL.findall(states)):
        await remove(f"{LABEL}={dead}")


class Helper:
    """The job's one privileged container on the engine's machine, which does what Docker's API cannot.

    It sets up the firewall of the `outbound` network, and gives the tests mounts of their own. It shares no namespace
    with a sandbox, and runs only the programs of `engine_side`.
    """

    def __init__(self, job: Job, images: Images) -> None:
        self._job, self._images = job, images
        self._lock = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._client: Client | None = None
        self._name = ""

    async def image(self) -> str:
        return (await self._images.get(Blueprint(HOST))).name

    async def container(self) -> str:
        """Return the name of the container. It is started on first use, and again if it has ended."""
        async with self._lock:
            if self._client is None or self._client.process.returncode is not None:
                await self.aclose()
                await self._start()
        return self._name

    async def ask(self, action: str, **arguments: object) -> Any:
        """Call a function of `engine_side.requests`. Raises Fault with its error."""
        try:
            return json.loads(await docker("exec", await self.container(), *_REQUEST, action, json.dumps(arguments)))
        except Fault as error:
            raise Fault(str(error).removeprefix("docker exec failed: ")) from error

    async def aclose(self) -> None:
        client, self._client = self._client, None
        async with self._stack:
            if client:
                with suppress(TimeoutError):
                    await asyncio.wait_for(client.error_output(), REQUEST_TIMEOUT)

    async def _start(self) -> None:
        """Start the container. It removes the firewall when its input closes, which it does however the job ends."""
        self._name = self._job.new_name()
        unguard = shlex.join([*_REQUEST, "unguard", json.dumps({"bridge": self._job.bridge})])
        flags = [self._job.label, *_ON_THE_MACHINE, f"--volume={engine_side.CODE}", "--entrypoint="]
        program = [await self.image(), "/bin/sh", "-c", f"echo ready; read _; {unguard}"]
        client = await self._stack.enter_async_context(temporary_container(self._name, *flags, *program))
        await ControlShell(client).ready()
        packages = [
            (Path(package.__path__[0]), package.__name__.replace(".", "/")) for package in (supervisor, engine_side)
        ]
        async with pack(packages) as archive:
            await docker("cp", "-", f"{self._name}:{engine_side.CODE}", stdin=archive)
        self._client = client
