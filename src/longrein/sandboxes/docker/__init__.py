"""Sandboxes on a Docker engine, which may be on another machine: they share no file and no port with us."""

import asyncio
import json
import logging
import math
import shutil
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from longrein.core.errors import Fault, JobError
from longrein.core.sandbox import Blueprint, Network, Runtime, SandboxConfig, SandboxLost
from longrein.sandboxes.commands import time_limit
from longrein.sandboxes.docker import compose
from longrein.sandboxes.docker.client import REQUEST_TIMEOUT, attach, docker, options
from longrein.sandboxes.docker.container import DockerSandbox
from longrein.sandboxes.docker.control import CORES, SHELL, ControlShell, idle_container
from longrein.sandboxes.docker.images import DockerImages
from longrein.sandboxes.docker.isolation import Isolator
from longrein.sandboxes.docker.job import Helper, Job, open_job
from longrein.sandboxes.docker.network import EndpointContainer, Outbound, start_endpoint
from longrein.sandboxes.images import Image
from longrein.sandboxes.remote.images import RemoteConfig
from longrein.sandboxes.supervisor.pace import Meter
from longrein.system.background import in_background

log = logging.getLogger(__name__)

_HAS_TURN = ContextVar("has_turn", default=False)


class Docker(RemoteConfig):
    """The engine is the one that the `docker` command talks to, by `DOCKER_HOST` or its context."""

    kind: str = "docker"
    trust_compose: bool = False
    """Whether compose files may give an agent access to the Docker host, as by `privileged`, mounts or its network."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Runtime]:
        await check_engine()
        async with (
            open_job() as job,
            aclosing(DockerRuntime(self, job, trust_compose=self.trust_compose)) as runtime,
            in_background(runtime.watch_disks()),
        ):
            yield runtime


@dataclass(frozen=True)
class Started:
    """A sandbox's containers."""

    main: str
    """The container that the agent acts in."""
    control: ControlShell
    containers: Sequence[str]
    networked: Sequence[str]
    """The containers that have a network of their own."""
    config: SandboxConfig


class DockerRuntime:
    def __init__(self, config: SandboxConfig, job: Job, *, trust_compose: bool) -> None:
        self._config = config
        self._job = job
        self._trust_compose = trust_compose
        self._images = DockerImages(config)
        self._helper = Helper(job, self._images)
        self._outbound = Outbound(config, job, self._helper)
        self._passed = config.passed()
        self._projects: dict[str, compose.Project] = {}
        self._running: dict[str, Started] = {}
        self._turn = asyncio.Lock()

    async def prepare(self, blueprint: Blueprint) -> None:
        await self._project(blueprint)
        image = await self._images.get(blueprint)
        if self._config.goes_online(blueprint):
            await self._job.keep_alive(image.name)
            await self._outbound.ready()

    async def aclose(self) -> None:
        await self._helper.aclose()

    @asynccontextmanager
    async def start(self, blueprint: Blueprint) -> AsyncIterator[DockerSandbox]:
        project = await self._project(blueprint)
        image = await self._images.get(blueprint)
        if self._config.goes_online(blueprint):
            await self._helper.image()  # Pulling it must not count towards the time to start.
        async with AsyncExitStack() as stack:
            # An engine gives a subnet to one network at a time. The sandbox of an episode's tests shares its turn.
            if project and project.fixed_networks and not _HAS_TURN.get():
                await stack.enter_async_context(self._turn)
                _HAS_TURN.set(True)
                stack.callback(_HAS_TURN.set, False)
            async with time_limit(
                self._config.start_timeout, "start_timeout", "the sandbox did not start", SandboxLost
            ):
                container = await self._start(stack, blueprint, image, project)
            async with in_background(container.watch_pace()):
                yield container

    async def watch_disks(self) -> None:
        """Docker limits a container's disk on few file systems, so end a sandbox that is seen past the limit."""
        pause = 2.0
        while True:
            await asyncio.sleep(pause)
            began = time.monotonic()
            sandboxes = list(self._running.values())
            names = [name for started in sandboxes for name in started.containers]
            if not names:
                continue
            with suppress(Fault):
                sizes = await docker("inspect", "--size", "--format={{.Name}} {{json .SizeRw}}", *names, check=False)
                written = {name[1:]: json.loads(size) for name, size in map(str.split, sizes.strip().splitlines())}
                for started in sandboxes:
                    if sum(written.get(name) or 0 for name in started.containers) > started.config.disk:
                        started.control.cause = f"it wrote more than {started.config.disk >> 20} MiB (sandbox.disk)"
                        await docker("kill", *started.containers, check=False)
            pause = max(2.0, 5 * (time.monotonic() - began))

    async def _project(self, blueprint: Blueprint) -> compose.Project | None:
        if not blueprint.compose:
            return None
        if (key := repr(blueprint)) not in self._projects:
            trust = self._trust_compose
            self._projects[key] = await compose.read_project(blueprint, self._images, self._config, trust=trust)
        return self._projects[key]

    async def _start(
        self, stack: AsyncExitStack, blueprint: Blueprint, image: Image, project: compose.Project | None
    ) -> DockerSandbox:
        await self._job.keep_alive(image.name)
        volumes = {target: await self._job.volume(source, image.name) for target, source in image.mounts.items()}
        config = self._config.within(blueprint)
        hosts = await self._outbound.ready() if self._config.goes_online(blueprint) else {}
        if project and blueprint.compose:
            service = blueprint.compose.service
            project = project.with_volumes(service, volumes).with_hosts(hosts)
            started = await self._start_services(stack, project, service, config)
        else:
            started = await self._start_alone(stack, image, volumes, hosts, config)
        cores = await started.control.count(CORES, 1)
        if (blueprint.limits.cpus or cores) < cores:
            await docker("update", f"--cpus={blueprint.limits.cpus}", started.main)
        self._running[started.main] = started
        stack.callback(self._running.pop, started.main)
        container = DockerSandbox(
            name=started.main,
            control=started.control,
            workdir=image.workdir,
            user=image.user or "0",
            env={**blueprint.env, **self._passed.env},
            switch_network=partial(self._switch, started, config.network_for_tests(blueprint), bool(project)),
            start_endpoint=partial(self._start_endpoint, started.main),
            stack=stack,
            meter=Meter(min(cores, math.ceil(blueprint.limits.cpus or cores))),
            isolator=Isolator(
                self._job,
                self._helper,
                started.main,
                size=int(min(config.memory, config.disk)),
                own_network=(config.network, config.test_network) == ("none", "outbound"),
            ),
        )
        if not project:  # Compose has done this for its services.
            for target, source in self._passed.files.items():
                await container.put(source, target)
            if main := image.entrypoint + image.command:
                flags = [f"--user={container.user}", *options("--env", container.env)]
                await docker("exec", "--detach", *flags, started.main, *main)
        return container

    async def _start_alone(
        self,
        stack: AsyncExitStack,
        image: Image,
        volumes: Mapping[str, str],
        hosts: Mapping[str, str],
        config: SandboxConfig,
    ) -> Started:
        name = self._job.new_name()
        flags = [
            self._job.label,
            f"--network={self._outbound.name if config.network == 'outbound' else 'none'}",
            *(f"--{limit}={int(config.memory)}" for limit in ("memory", "memory-swap")),
            f"--shm-size={min(config.memory, config.disk):d}",
            f"--pids-limit={config.processes}",
            f"--workdir={image.workdir}",
            "--hostname=sandbox",
            "--ipc=shareable",
            *(f"--add-host={host}:{address}" for host, address in {"sandbox": "127.0.0.1", **hosts}.items()),
            *(f"--volume={volume}:{target}:ro,nocopy" for target, volume in volumes.items()),
        ]
        control = await stack.enter_async_context(idle_container(name, flags, image.name))
        return Started(name, control, [name], [name], config)

    async def _start_services(
        self, stack: AsyncExitStack, project: compose.Project, service: str, config: SandboxConfig
    ) -> Started:
        name = self._job.new_name()
        containers = await stack.enter_async_context(compose.create(project, name, self._job.name))
        networked = [containers[key] for key, model in project.services.items() if "network_mode" not in model]
        for container in networked if config.network == "outbound" else ():
            await docker("network", "connect", self._outbound.name, container)
        await docker("compose", "--project-name", name, "start")  # This follows the order of `depends_on`.
        shell = attach("exec", "--interactive", "--user=0", "--workdir=/", containers[service], *SHELL)
        control = ControlShell(await stack.enter_async_context(shell))
        await control.ready()
        return Started(containers[service], control, list(containers.values()), networked, config)

    async def _switch(self, started: Started, network: Network, composed: bool, testing: bool) -> None:
        if network == started.config.network:
            return
        outbound = (network if testing else started.config.network) == "outbound"
        if outbound:
            await self._outbound.ready()
        for container in started.networked:
            if outbound and not composed:
                await docker("network", "disconnect", "none", container, check=False)
            await docker("network", "connect" if outbound else "disconnect", self._outbound.name, container)

    @asynccontextmanager
    async def _start_endpoint(self, container: str) -> AsyncIterator[EndpointContainer]:
        image = await self._helper.image()
        flags = [self._job.label, f"--network=container:{container}", "--cap-drop=ALL", "--read-only"]
        async with start_endpoint(self._job.new_name(), flags, image) as endpoint:
            yield endpoint


async def check_engine() -> None:
    linux = sys.platform == "linux"
    if not shutil.which("docker"):
        install = "run `sudo apt-get install docker.io`" if linux else "install Docker Desktop"
        raise JobError(f"Docker is not installed: {install}")
    try:
        system = await asyncio.wait_for(docker("version", "--format={{.Server.Os}}"), REQUEST_TIMEOUT / 4)
    except (Fault, TimeoutError) as error:
        said = str(error).removeprefix("docker version failed: ") or "it takes too long"
        if "permission denied" in said:
            raise JobError(
                "this user may not use Docker: run `sudo usermod -aG docker $USER`, and log in anew"
            ) from None
        start = "run `sudo systemctl start docker`" if linux else "start Docker Desktop"
        raise JobError(f"no Docker engine answers: {start}, or set DOCKER_HOST ({said})") from None
    if system.strip() != "linux":
        raise JobError("the Docker engine runs Windows containers: switch it to Linux containers")
