"""Starts a job's sandboxes on a cluster."""

import asyncio
import platform
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from longrein.core.errors import Fault, JobError
from longrein.core.sandbox import HOST, Blueprint, SandboxConfig, SandboxLost
from longrein.sandboxes.commands import time_limit
from longrein.sandboxes.kubernetes import link
from longrein.sandboxes.kubernetes.api import Api
from longrein.sandboxes.kubernetes.images import RegistryImages
from longrein.sandboxes.kubernetes.manifest import PROGRAMS, merged, pod_spec
from longrein.sandboxes.kubernetes.pod_side import AGENT
from longrein.sandboxes.kubernetes.pods import Limit, Pods
from longrein.sandboxes.kubernetes.sandbox import Connection, PodSandbox
from longrein.sandboxes.kubernetes.services import Service, read_services
from longrein.sandboxes.network import Destinations, Reach
from longrein.sandboxes.supervisor.wire import Firewall
from longrein.system.background import in_background

_RIGHTS = {
    ("", "pods", ""): ("create", "get", "watch", "delete"),
    ("", "pods", "exec"): ("create", "get"),
    ("batch", "jobs", ""): ("create", "patch", "delete"),
}
_NEEDS = "docs/sandboxes.md says what it needs"


class KubernetesRuntime:
    def __init__(
        self, config: SandboxConfig, pod: Mapping[str, Any], api: Api, pods: Pods, images: RegistryImages
    ) -> None:
        self._config, self._pod = config, pod
        self.api, self._pods, self._images = api, pods, images
        self._passed = config.passed()
        self._read: dict[str, list[Service]] = {}
        self._probing = asyncio.Lock()
        self._is_probed = False
        self._has_our_processor = True

    async def prepare(self, blueprint: Blueprint) -> None:
        await self.probe()
        await self._services(blueprint)

    async def probe(self) -> None:
        """Raise JobError unless a sandbox starts here, has its network closed, and can isolate its tests."""
        async with self._probing:
            if self._is_probed:
                return
            limit = Limit(self._config.start_timeout, "start_timeout")
            try:
                async with self._started(Blueprint(HOST), limit) as sandbox, sandbox.isolate(["/tests"]):
                    machine = (await sandbox.connection.ask("describe"))["machine"]
            except (Fault, SandboxLost) as error:
                raise JobError(f"No sandbox starts in {self.api}: {error}. {_NEEDS}.") from error
            self._is_probed = True
            self._has_our_processor = _is_arm(machine) == _is_arm(platform.machine())

    @asynccontextmanager
    async def start(self, blueprint: Blueprint) -> AsyncIterator[PodSandbox]:
        async with self._started(blueprint, Limit(self._config.time_to_build(blueprint), "build_timeout")) as sandbox:
            yield sandbox

    async def _services(self, blueprint: Blueprint) -> list[Service]:
        if (key := repr(blueprint := replace(blueprint, mounts={}))) not in self._read:
            self._read[key] = await read_services(blueprint, self._images, self._config)
        return self._read[key]

    @asynccontextmanager
    async def _started(self, blueprint: Blueprint, limit: Limit) -> AsyncIterator[PodSandbox]:
        services, config = await self._services(blueprint), self._config.within(blueprint)
        programs, mounts = await self._images.host_with(blueprint.mounts if self._has_our_processor else {})
        files = {service.id: service.image.name for service in services}
        spec = merged(pod_spec(config, blueprint.limits.cpus, files, programs), self._pod)
        async with self._pods.running(spec, limit) as pod, AsyncExitStack() as stack:
            connection = Connection(pod)
            socket = await self.api.exec(pod.name, PROGRAMS, link.COMMAND)
            stack.push_async_callback(link.close, socket)
            connection.link = link.Link(socket, connection.note)
            await stack.enter_async_context(in_background(connection.link.run()))
            async with time_limit(config.start_timeout, "start_timeout", "the sandbox did not start", SandboxLost):
                if not (await connection.ask("describe"))["own_users"] and spec.get("hostUsers") is False:
                    raise Fault("the cluster has ignored `hostUsers: false`, so it gives pods no user namespace")
                await _set_up_network(connection, config, [name for service in services for name in service.names])
                for service in services:
                    image, is_the_agents = service.image, service.id == AGENT
                    env = {**image.env, **self._passed.env}
                    side = PodSandbox(connection, stack, config, image.workdir, image.user, env, service.id)
                    await side.start(mounts if is_the_agents else {}, service.shared, blueprint.limits.cpus)
                    await service.begin(side)
                    if is_the_agents:
                        sandbox = side
            try:
                yield sandbox
            except Exception as error:
                if fault := await connection.fault():
                    raise fault from error
                raise
            if fault := await connection.fault():
                raise fault


async def _set_up_network(connection: Connection, config: SandboxConfig, services: Sequence[str]) -> None:
    async def resolve(names: Sequence[str]) -> Mapping[str, Sequence[str]]:
        """The cluster knows other names than we do, such as those of its services."""
        return dict(await connection.ask("resolve", names=names))

    online = "outbound" in (config.network, config.test_network)
    reach = await Destinations(config, resolve).reach() if online else Reach(None, {})
    node = [entry["ip"] for entry in connection.pod.status.get("hostIPs", ()) if ":" not in entry["ip"]]
    rules = reach.firewall and Firewall(open=reach.firewall["open"], closed=[*reach.firewall["closed"], *node])
    await connection.ask("close_network", rules=rules, hosts={**reach.hosts, **dict.fromkeys(services, "127.0.0.1")})
    if config.network == "outbound":
        await connection.ask("connect", outbound=True)


def _is_arm(machine: str) -> bool:
    return machine.lower() in ("aarch64", "arm64")


async def check_rights(api: Api) -> None:
    """Raise Fault if the cluster does not answer, or a right is missing."""

    async def lacks(verb: str, group: str, resource: str, subresource: str) -> str | None:
        wanted = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        review = {"spec": {"resourceAttributes": {"namespace": api.namespace, **wanted}}}
        answer = await api.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review, patience=0)
        return None if answer["status"]["allowed"] else f"{verb} {resource}/{subresource}".rstrip("/")

    if missing := [lack for what, verbs in _RIGHTS.items() for verb in verbs if (lack := await lacks(verb, *what))]:
        raise Fault(f"this account may not {', '.join(missing)}: give it the Role of deploy/kubernetes/role.yaml")
