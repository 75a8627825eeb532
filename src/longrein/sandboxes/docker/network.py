"""A container's ways out: the job's `outbound` network, and a tunnel to one address of ours."""

import asyncio
import inspect
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from ipaddress import IPv4Network

from longrein.core.errors import Fault
from longrein.core.sandbox import SandboxConfig
from longrein.sandboxes.docker.client import Client, docker, options, temporary_container
from longrein.sandboxes.docker.job import Helper, Job
from longrein.sandboxes.network import WITHOUT_FIREWALL, Destinations, Reach
from longrein.sandboxes.remote import tunnel_endpoint

CLOSED = {"com.docker.network.bridge.inhibit_ipv4": "true"}
"""With this option the engine's machine has no address on a network, and no route to it."""
_SUBNETS = list(IPv4Network("198.19.0.0/17").subnets(new_prefix=26))
"""Docker's own pools hold only 31 networks. This range is set aside for benchmarks, so it hides no real machine."""


async def create_closed(name: str, labels: Mapping[str, str]) -> None:
    """Make a network that leads nowhere. Other jobs draw from the same subnets, so only the engine knows a free one."""
    flags = ["--internal", "--ipv6=false", *options("--opt", CLOSED), *options("--label", labels)]
    for subnet in random.SystemRandom().sample(_SUBNETS, 50):
        try:
            await docker("network", "create", f"--subnet={subnet}", *flags, name)
            return
        except Fault as error:
            if "overlap" not in str(error):
                raise
    raise Fault("the Docker engine has no free subnet left in 198.19.0.0/17; lower rollout.concurrency")


class Outbound:
    """The job's `outbound` network is a bridge, with a firewall on the engine's machine that no container can lift."""

    def __init__(self, config: SandboxConfig, job: Job, helper: Helper) -> None:
        self.name = job.name
        self._job, self._helper = job, helper
        self._destinations = Destinations(config, self._resolve)
        self._lock = asyncio.Lock()
        self._applied: tuple[Reach, str] | None = None
        """What the firewall holds, and the helper that set it up. A helper that ends takes the firewall with it."""

    async def ready(self) -> Mapping[str, str]:
        """Make the network, or bring its firewall up to date. Returns the entries for a container's /etc/hosts."""
        async with self._lock:
            reach = await self._destinations.reach()
            try:
                helper = await self._helper.container() if reach.firewall else ""
                if not self._applied or self._applied[0] is not reach or self._applied[1] != helper:
                    await self._apply(reach)
                    self._applied = reach, helper
            except Fault as error:
                raise Fault(
                    f"the outbound network cannot be set up ({error}). Its firewall needs an engine with nftables that "
                    f"runs privileged containers, and Python 3.11 in the image for `host`; or else {WITHOUT_FIREWALL}"
                ) from error
        return reach.hosts

    async def _apply(self, reach: Reach) -> None:
        if not await docker("network", "ls", "--quiet", f"--filter=name=^{self.name}$"):
            bridge = {"name": self._job.bridge, "enable_icc": "false"}
            settings = options("--opt", {f"com.docker.network.bridge.{key}": value for key, value in bridge.items()})
            await docker("network", "create", "--ipv6=false", *settings, self._job.label, self.name)
        if reach.firewall:
            await self._helper.ask("guard", bridge=self._job.bridge, rules=reach.firewall)

    async def _resolve(self, names: Sequence[str]) -> Mapping[str, Sequence[str]]:
        """Resolve names on the engine's machine, which may know others than ours, such as host.docker.internal."""
        return dict(await self._helper.ask("resolve", names=names))


class EndpointContainer(Client):
    async def failure(self) -> Exception:
        return Fault(f"the tunnel did not start; the image for `host` needs python3: {await self.error_output()}")


@asynccontextmanager
async def start_endpoint(name: str, flags: Sequence[str], image: str) -> AsyncIterator[EndpointContainer]:
    """Run the tunnel's endpoint in a small second container, so that the task's image needs nothing.

    That container shares the first one's network and nothing else. `flags` are for its `docker run`.
    """
    program = ["--entrypoint=python3", image, "-c", inspect.getsource(tunnel_endpoint)]
    async with temporary_container(name, *flags, *program) as client:
        yield EndpointContainer(client.process)
