"""The services of one pod: the agent's, and those beside it in a Compose task.

Each has its own files and processes, and all share the pod's network, where every service's name means 127.0.0.1.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path

from longrein.core.errors import Fault
from longrein.core.sandbox import Blueprint, Sandbox, SandboxConfig
from longrein.sandboxes.commands import in_the_background
from longrein.sandboxes.docker.compose import Model, Project, read_project, unescape
from longrein.sandboxes.images import Image, Images
from longrein.sandboxes.kubernetes.pod_side import AGENT

_KEYS = frozenset(
    {"command", "container_name", "depends_on", "entrypoint", "env_file", "environment", "expose", "healthcheck"}
    | {"hostname", "image", "init", "labels", "mem_limit", "memswap_limit", "networks", "pids_limit", "restart"}
    | {"stdin_open", "stop_grace_period", "stop_signal", "tty", "user", "volumes", "working_dir"}
)
_RESTARTING = ("/bin/sh", "-c", 'until "$@"; do sleep 1; done', "restart")


@dataclass(frozen=True)
class Service:
    id: str
    """AGENT, or a number. A service's own name need not be one that Kubernetes takes."""
    image: Image
    names: Sequence[str] = ()
    copies: Sequence[tuple[Path, str]] = ()
    folders: Sequence[str] = ()
    """Where it has a volume of its own."""
    shared: Mapping[str, tuple[str, bool]] = field(default_factory=dict)
    """By their paths, the volumes that it shares, and whether each begins with what its image has there."""
    health: Sequence[str] = ()
    """The command that must succeed before the next service starts."""
    must_complete: bool = False
    restarts: bool = False

    async def begin(self, sandbox: Sandbox) -> None:
        if self.folders:
            await sandbox.clear((), make=self.folders)
        for source, target in self.copies:
            await sandbox.put(source, target)
        main = self.image.entrypoint + self.image.command
        if self.must_complete:
            if (done := await sandbox.run(main)).status:
                raise Fault(f"its service {self.names[0]} ended with status {done.status}: {done.output[-300:]}")
        elif main:
            await sandbox.run(in_the_background(_RESTARTING * self.restarts + main))
        while self.health and (await sandbox.run(self.health, timeout=30)).status != 0:
            await asyncio.sleep(0.5)


async def read_services(blueprint: Blueprint, images: Images, config: SandboxConfig) -> list[Service]:
    """Return them in the order in which they start. Raises Fault with all that one pod cannot give."""
    if not blueprint.compose:
        copies = [(source, target) for target, source in config.passed().files.items()]
        return [Service(AGENT, await images.get(blueprint), copies=copies)]
    project = await read_project(blueprint, images, config, trust=True)  # More is refused here than it would refuse.
    models: dict[str, Model] = unescape(project.services)
    awaited = {(name, need["condition"]) for model in models.values() for name, need in _needs(model).items()}
    if beyond := list(_beyond_a_pod(project, awaited)):
        raise Fault(f"it needs {', '.join(beyond)}, which one pod cannot give; sandbox.kind=docker would run it")
    uses = Counter(mount.get("source") for model in models.values() for mount in model["volumes"])
    services: list[Service] = []
    for name in TopologicalSorter({name: _needs(model) for name, model in models.items()}).static_order():
        model, is_the_agents = models[name], name == blueprint.compose.service
        aliases = [alias for network in model["networks"].values() for alias in (network or {}).get("aliases", ())]
        shared = {
            mount["target"]: (mount["source"], not mount.get("volume", {}).get("nocopy"))
            for mount in model["volumes"]
            if mount.get("source") and uses[mount["source"]] > 1
        }
        service = Service(
            id=AGENT if is_the_agents else str(len(services)),
            image=await images.get(blueprint if is_the_agents else _blueprint(model)),
            names=[name, *aliases, *(model[key] for key in ("container_name", "hostname") if key in model)],
            copies=[(source, target) for owner, source, target in project.copies if owner == name],
            folders=[mount["target"] for mount in model["volumes"]],
            shared=shared,
            health=_health(model) if (name, "service_healthy") in awaited else (),
            must_complete=(name, "service_completed_successfully") in awaited,
            restarts=model.get("restart", "no") != "no",
        )
        services.append(service)
    return services


def _needs(model: Model) -> Model:
    return dict(model.get("depends_on", {}))


def _health(model: Model) -> Sequence[str]:
    kind, *words = model.get("healthcheck", {}).get("test") or ["NONE"]
    return ["/bin/sh", "-c", *words] if kind == "CMD-SHELL" else words


def _blueprint(model: Model) -> Blueprint:
    entrypoint, command = (None if model.get(key) is None else tuple(model[key]) for key in ("entrypoint", "command"))
    env = {name: value for name, value in model["environment"].items() if value is not None}
    return Blueprint(model["image"], model.get("working_dir"), model.get("user"), env, entrypoint, command)


def _beyond_a_pod(project: Project, awaited: set[tuple[str, str]]) -> Iterator[str]:
    for name, model in project.services.items():
        keys = [key for key in model if key not in _KEYS and key[:2] != "x-" and model[key] != "shareable"]
        yield from (f"the key {key} of the service {name}" for key in keys)
        for mount in model["volumes"]:
            if mount["type"] != "volume" or project.volumes.get(mount.get("source"), {}).get("driver_opts"):
                yield f"the mount {mount.get('source') or mount['target']} of the service {name}"
        if (name, "service_healthy") in awaited and not _health(model):
            yield f"the HEALTHCHECK in the image of the service {name}"
    yield from (f"the fixed addresses of the network {name}" for name in project.fixed_networks)
    if len({frozenset(model["networks"]) for model in project.services.values() if "networks" in model}) > 1:
        yield "networks that keep its services apart"
