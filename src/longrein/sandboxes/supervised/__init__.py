"""The trainer's side of the sandboxes that a supervisor runs, which are those of bubblewrap and Apptainer.

This module starts a sandbox, whichever program makes its namespaces. The package `supervisor` is the other side.
"""

import asyncio
import itertools
import math
import os
import shutil
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from longrein.core.errors import Fault, JobError
from longrein.core.sandbox import HOST, Blueprint, Network, SandboxConfig, SandboxLost, assigned
from longrein.sandboxes.commands import allow_many_descriptors, in_the_background, time_limit
from longrein.sandboxes.images import Image, Images, host
from longrein.sandboxes.network import RESOLVER, Destinations, Reach, require_outbound
from longrein.sandboxes.scratch import ANY_JOB, remove
from longrein.sandboxes.supervised.pipes import open_channel
from longrein.sandboxes.supervised.sandbox import SupervisedSandbox
from longrein.sandboxes.supervisor.firewall import resolve
from longrein.sandboxes.supervisor.wire import Launch, Launcher

_NETWORK_FILES = {
    "/etc/hostname": "sandbox\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 ip6-localhost ip6-loopback\n",
    "/etc/resolv.conf": f"nameserver {RESOLVER}\n",
}


class SupervisedRuntime(ABC):
    mounted_files: tuple[str, ...] = ()
    """The network's files that the launcher itself mounts."""

    def __init__(self, config: SandboxConfig, scratch: Path, supervisors: socket.socket, images: Images) -> None:
        self._config = config
        self._scratch = scratch
        self._supervisors = supervisors
        self._images = images
        self._passed = config.passed()
        self._numbers = itertools.count()
        self._destinations = Destinations(config, lambda names: asyncio.to_thread(resolve, names))
        self._outbound_works = False
        self.host_root = scratch / "host"
        """The root of the image `host`, without the system folders. Its sandboxes share it, so none may write in it."""
        files = {path: text.encode() for path, text in _NETWORK_FILES.items()}
        host.write_root(self.host_root, files | {path: file.read_bytes() for path, file in self._passed.files.items()})

    @abstractmethod
    async def launcher(self, image: Image, folder: Path) -> Launcher:
        """Return how to make a sandbox's namespaces. If it makes `folder`, that is removed with the sandbox."""

    async def prepare(self, blueprint: Blueprint) -> None:
        await self._image(blueprint)
        if self._config.goes_online(blueprint) and not self._outbound_works:
            await self.probe("outbound")
            self._outbound_works = True

    @asynccontextmanager
    async def start(self, blueprint: Blueprint) -> AsyncIterator[SupervisedSandbox]:
        config = self._config.within(blueprint)
        async with self._started(await self._image(blueprint), config, blueprint.limits.cpus) as sandbox:
            sandbox.test_network = config.network_for_tests(blueprint)
            yield sandbox

    async def probe(self, network: Network = "none") -> None:
        """Raise Fault if no sandbox with this network starts on this machine."""
        config = self._config.model_copy(update={"network": network, "test_network": network})
        async with self._started(await self._images.find(Blueprint(HOST)), config, None):
            pass

    async def _image(self, blueprint: Blueprint) -> Image:
        kind = self._config.kind
        if blueprint.compose and blueprint.compose.needs:
            needs = ", ".join(blueprint.compose.needs)
            raise Fault(f"it needs {needs}, which {kind} cannot give; sandbox.kind=docker would run it")
        if self._config.goes_online(blueprint):
            require_outbound()
        image = await self._images.get(blueprint)
        users = [image.user or "0", *blueprint.other_users]
        others = [user for user in users if user.partition(":")[0] not in ("0", "root")]
        if others and os.geteuid() != 0:
            raise Fault(
                f"it runs as the user {others[0]}, and {kind} has several users only when root runs it; "
                "sandbox.kind=docker would run it"
            )
        return image

    @asynccontextmanager
    async def _started(
        self, image: Image, config: SandboxConfig, cpus: float | None
    ) -> AsyncIterator[SupervisedSandbox]:
        async with AsyncExitStack() as stack:
            limit = self._config.start_timeout
            async with time_limit(limit, "start_timeout", "the sandbox did not start", OSError, SandboxLost):
                sandbox = await self._start(stack, image, config, cpus)
            try:
                yield sandbox
            except SandboxLost:
                await stack.aclose()  # The supervisor's last message says whose doing it was.
                if not sandbox.fault:
                    raise
        if sandbox.fault:
            raise Fault(sandbox.fault)

    async def _start(
        self, stack: AsyncExitStack, image: Image, config: SandboxConfig, cpus: float | None
    ) -> SupervisedSandbox:
        number = next(self._numbers)
        cores = sorted(os.sched_getaffinity(0))
        folder = self._scratch / str(number)
        count = min(math.ceil(cpus or len(cores)), len(cores))
        stack.push_async_callback(remove, folder)
        online = "outbound" in (config.network, config.test_network)
        reach = await self._destinations.reach() if online else Reach(None, {})
        launch = Launch(
            launcher=await self.launcher(image, folder),
            files=self._network_files(image, reach),
            workdir=image.workdir,
            memory=config.memory,
            processes=config.processes,
            disk=config.disk,
            scratch=str(self._scratch.parent),
            sandboxes=f"{ANY_JOB}/[0-9]*",
            cores=[cores[(number * count + index) % len(cores)] for index in range(count)],
        )
        control = stack.enter_context(await open_channel(self._supervisors, "supervise"))
        sandbox = SupervisedSandbox(
            control, self._supervisors, image.workdir, image.user, {**image.env, **self._passed.env}
        )
        stack.push_async_callback(sandbox.close)
        await sandbox.start(launch, config.network, reach.firewall)
        for target, source in self._passed.files.items() if image.root else ():
            await sandbox.put(source, target)
        if main := image.entrypoint + image.command:
            await sandbox.run(in_the_background(main))
        return sandbox

    def _network_files(self, image: Image, reach: Reach) -> dict[str, str]:
        """Return the files to write in a new sandbox.

        Those of the image `host` are shared, and are updated from outside.
        """
        hosts = _NETWORK_FILES["/etc/hosts"] + "".join(f"{address} {name}\n" for name, address in reach.hosts.items())
        if image.root:
            files = _NETWORK_FILES | {"/etc/hosts": hosts}
            return {path: text for path, text in files.items() if path not in self.mounted_files}
        shared = self.host_root / "etc/hosts"
        if reach.hosts and shared.read_text() != hosts:
            draft = self._scratch / "hosts"
            draft.write_text(hosts)
            draft.chmod(0o644)
            draft.replace(shared)
        return {}


def require_program(name: str, title: str, install: str) -> str:
    if sys.platform != "linux":
        raise JobError(f"{title} needs Linux; set sandbox.kind=docker")
    if not (program := shutil.which(name)):
        raise JobError(f"{title} is not installed: run `{install}`")
    return program


def first_program(image: Image) -> list[str]:
    """Return what a launcher runs as process 1. It only reaps orphans, which bash does even while it reads."""
    shell = "/bin/bash" if image.on_host or os.path.lexists(f"{image.root}/bin/bash") else "/bin/sh"
    return [shell, "-c", "echo; read _"]


@asynccontextmanager
async def open_supervisors() -> AsyncIterator[socket.socket]:
    """Start the server that forks supervisors."""
    allow_many_descriptors()
    program = (
        "import sys; sys.path.append(sys.argv[1]); from longrein.sandboxes.supervisor.server import serve; serve()"
    )
    argv = [sys.executable, "-I", "-S", "-X", "utf8", "-c", program, str(Path(__file__).parents[3])]
    env = assigned(["LD_LIBRARY_PATH"])
    ours, theirs = socket.socketpair()
    with theirs:
        # Its own session keeps Ctrl-C from it: sandboxes end in order, when their episodes are cancelled.
        server = subprocess.Popen(
            argv, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=env, start_new_session=True
        )
    try:
        with ours:
            ours.setblocking(False)
            yield ours
    finally:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(server.wait, 60)
