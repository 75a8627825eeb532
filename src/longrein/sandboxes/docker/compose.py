"""Tasks of several services. Compose reads the task's file, and we rewrite its model so that many can run at once."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from longrein.core.errors import Fault
from longrein.core.sandbox import Blueprint, Compose, Dockerfile, SandboxConfig, assigned
from longrein.sandboxes.docker import job
from longrein.sandboxes.docker.client import copy_in, docker
from longrein.sandboxes.docker.network import CLOSED, create_closed
from longrein.sandboxes.images import Images

Model = dict[str, Any]
"""A part of Compose's model, in which a literal `$` is written `$$`."""

LOGS = "/longrein-logs"
"""Stands for the host's folders in which the task formats' own harnesses collect logs. Nothing is kept from them."""

_PROJECT = "com.docker.compose.project"
# These would clash between sandboxes, need more than the engine may have, or are the `sandbox` section's to set.
_DROPPED = ("build", "ports", "pull_policy", "deploy", "cpus", "mem_reservation", "logging", "platform", "scale")
_HOST_KEYS = ("privileged", "devices", "device_cgroup_rules", "security_opt", "cgroup_parent", "use_api_socket")
_NAMESPACES = ("network_mode", "pid", "ipc", "uts", "userns_mode", "cgroup")
_HOST_CAPABILITIES = {"ALL", "BPF", "DAC_READ_SEARCH", "SYS_ADMIN", "SYS_BOOT", "SYS_MODULE", "SYS_RAWIO", "SYS_TIME"}
# What the client needs to find its plugins. A compose file can read all that Compose's environment holds.
_CLIENT_VARIABLES = ("PATH", "HOME", "DOCKER_CONFIG", "USERPROFILE", "SYSTEMROOT", "PROGRAMDATA", "PROGRAMFILES")


@dataclass(frozen=True)
class Project:
    """A task's services, with their images built and nothing mounted from the host."""

    services: Mapping[str, Model]
    networks: dict[str, Model]
    volumes: dict[str, Model]
    copies: list[tuple[str, Path, str]]
    """What stands in for the mounts of the task's own files: a service, a source and a target."""
    external: tuple[str, ...] = ()
    """The volumes that belong to the job, and outlast the project."""

    @property
    def fixed_networks(self) -> dict[str, Model]:
        """The networks whose addresses the task has chosen, and may rely on."""
        return {key: network for key, network in self.networks.items() if network.get("ipam", {}).get("config")}

    def with_volumes(self, service: str, volumes: Mapping[str, str]) -> "Project":
        """`volumes` are the job's, by their paths in the service, which can only read them."""
        mounts = [*self.services[service]["volumes"], *(f"{name}:{at}:ro,nocopy" for at, name in volumes.items())]
        services = {**self.services, service: {**self.services[service], "volumes": mounts}}
        return replace(self, services=services, external=tuple(volumes.values()))

    def with_hosts(self, hosts: Mapping[str, str]) -> "Project":
        """`hosts` are addresses by name, for /etc/hosts. The names of the task's own services stay theirs."""
        entries = [f"{name}:{address}" for name, address in hosts.items() if name not in self.services]
        services = dict(self.services)
        for name, service in self.services.items():
            if entries and "network_mode" not in service:
                own = service.get("extra_hosts", [])
                own = [f"{host}:{address}" for host, address in own.items()] if isinstance(own, dict) else own
                services[name] = {**service, "extra_hosts": [*own, *entries]}
        return replace(self, services=services)


async def read_project(blueprint: Blueprint, images: Images, config: SandboxConfig, *, trust: bool) -> Project:
    compose = blueprint.compose
    assert compose
    model = await _resolve(compose)
    project = Project(model["services"], model.get("networks", {}), model.get("volumes", {}), [])
    for name, service in project.services.items():
        _replace_mounts(name, project, model, compose.path.parent)
        _replace_engine_network(service, project)
        if not trust and (asked := list(_reaches_host(service, project))):
            raise Fault(
                f"its service {name} asks for {', '.join(asked)}, which opens the engine's machine to the agent; "
                "sandbox.trust_compose=true would run it"
            )

    # A service may name the image that another builds.
    builders = {service.get("image"): service for service in project.services.values() if "build" in service}
    sources = {name: _source(service, builders) for name, service in project.services.items()}
    limits = {"mem_limit": int(config.memory), "memswap_limit": int(config.memory), "pids_limit": config.processes}
    for name, source in (sources | {compose.service: blueprint.image}).items():
        service = project.services[name]
        service |= {"image": (await images.get(replace(blueprint, image=source))).name, **limits}
        service["environment"] = {**service.get("environment", {}), **_escape(config.passed().env)}
        project.copies.extend((name, file, target) for target, file in config.passed().files.items())
        for key in _DROPPED:
            service.pop(key, None)

    main = project.services[compose.service]
    if main.get("ipc", "private") == "private":
        main["ipc"] = "shareable"  # with the container of its tests
    main["environment"] |= _escape(blueprint.env)
    main |= dict.fromkeys(["mem_limit", "memswap_limit"], int(config.within(blueprint).memory))
    own = {"entrypoint": blueprint.entrypoint, "command": blueprint.command, "working_dir": blueprint.workdir}
    main |= _escape({key: value for key, value in own.items() if value is not None})
    return project


@asynccontextmanager
async def create(project: Project, name: str, owner: str) -> AsyncIterator[Mapping[str, str]]:
    """Make the containers, and give each service's. Their networks lead nowhere, not even to the engine's machine."""
    labels = {"labels": {job.LABEL: owner}}
    closed = {"internal": True, "driver_opts": CLOSED, **labels}
    ours = {key: f"{name}_{key}" for key in project.networks if key not in project.fixed_networks}
    containers = {service: f"{name}-{service}" for service in project.services}
    model = {
        "services": {
            key: {**service, **labels, **_aliases(service), "container_name": containers[key]}
            for key, service in project.services.items()
        },
        # Without their own names, Compose names them after the project.
        "networks": {key: {"ipam": network["ipam"], **closed} for key, network in project.fixed_networks.items()}
        | {key: {"name": network, "external": True} for key, network in ours.items()},
        "volumes": {key: {"driver_opts": v.get("driver_opts", {}), **labels} for key, v in project.volumes.items()}
        | {key: {"external": True} for key in project.external},
    }
    try:
        for network in ours.values():
            await create_closed(network, {job.LABEL: owner, _PROJECT: name})
        await docker("compose", "--project-name", name, "--file", "-", "create", stdin=json.dumps(model).encode())
        for service, source, target in project.copies:
            await copy_in(containers[service], source, target)
        yield containers
    finally:
        await job.remove(f"{_PROJECT}={name}")


def is_the_tasks_own(source: Path, folder: Path) -> bool:
    """Return whether a bind mount can do without the host: its source is in the task's folder, or is for logs."""
    return source.resolve().is_relative_to(folder.resolve()) or (LOGS in source.as_posix() and not source.exists())


async def require_compose(why: str) -> None:
    env = assigned(_CLIENT_VARIABLES)
    if not shutil.which("docker") or not await docker("compose", "version", env=env, check=False):
        raise Fault(f"{why}: install Docker's Compose plugin, as with `sudo apt-get install docker-compose-plugin`")


async def _resolve(compose: Compose) -> Model:
    """The file as Compose understands it. Harbor's files only add to the agent's service, so one is put under them."""
    await require_compose(f"it needs {', '.join(compose.needs)}")
    env = assigned(_CLIENT_VARIABLES)
    # The task's variables go in a file: in the client's environment they could change what runs on this machine.
    lines = (f"{name}={json.dumps(value, ensure_ascii=False)}\n" for name, value in _escape(compose.variables).items())
    with tempfile.TemporaryDirectory(prefix="longrein-compose-") as scratch:
        variables = Path(scratch, "variables")
        variables.write_text("".join(lines), encoding="utf-8")
        files = [f"--env-file={variables}", f"--project-directory={compose.path.parent}", "-f-", f"-f{compose.path}"]
        base = json.dumps({"services": {compose.service: {"image": "longrein"}}}).encode()
        text = await docker("compose", "--project-name=task", *files, "config", "--format=json", stdin=base, env=env)
    return dict(json.loads(text))


def _replace_mounts(name: str, project: Project, model: Model, folder: Path) -> None:
    """A mounted file becomes a copy. A folder becomes a volume, shared by the services that mount it."""
    service = project.services[name]
    for kind, home in (("secrets", "/run/secrets"), ("configs", "/")):
        for use in service.pop(kind, []):
            if "file" not in (declared := model[kind][use["source"]]):
                raise Fault(f"of {kind}, only those from a file work, and {use['source']} is not")
            target = f"{home}/{use.get('target', use['source'])}" if use.get("target", " ")[0] != "/" else use["target"]
            service.setdefault("volumes", []).append({"type": "bind", "source": declared["file"], "target": target})
    mounts = []
    for mount in service.get("volumes", []):
        source = Path(unescape(mount.get("source", "")))
        if mount["type"] != "bind" or not is_the_tasks_own(source, folder):
            mounts.append(mount)
            continue
        if source.exists():
            project.copies.append((name, source, unescape(mount["target"])))
        if not source.is_file():
            volume = "mount-" + hashlib.sha256(os.fsencode(source)).hexdigest()[:12]
            project.volumes[volume] = {}
            mounts.append({"type": "volume", "source": volume, "target": mount["target"], "volume": {"nocopy": True}})
    service["volumes"] = mounts


def _replace_engine_network(service: Model, project: Project) -> None:
    """A `network_mode` such as `bridge` names one of the engine's networks, which has no firewall."""
    if service.get("network_mode", "none").partition(":")[0] not in ("none", "host", "service", "container"):
        del service["network_mode"]
        service["networks"] = {"default": None}
        project.networks.setdefault("default", {})


def _reaches_host(service: Model, project: Project) -> Iterator[str]:
    yield from (key for key in _HOST_KEYS if service.get(key))
    yield from (f"the host's {key}" for key in _NAMESPACES if service.get(key) == "host")
    foreign = [*(service.get(key, "") for key in _NAMESPACES), *service.get("volumes_from", [])]
    yield from (f"the {name}" for name in foreign if name.startswith("container:"))
    yield from (name for name in service.get("cap_add", []) if name.upper().removeprefix("CAP_") in _HOST_CAPABILITIES)
    for mount in service["volumes"]:
        device = project.volumes.get(mount.get("source"), {}).get("driver_opts", {}).get("device", "tmpfs")
        if mount["type"] == "bind" or device != "tmpfs":
            yield f"the host's {mount['source'] if mount['type'] == 'bind' else device}"


def _source(service: Model, builders: Mapping[str | None, Model]) -> str | Dockerfile:
    if not (build := unescape(service.get("build") or builders.get(service["image"], {}).get("build"))):
        return str(service["image"])
    context = Path(build["context"])
    args = {name: value for name, value in build.get("args", {}).items() if value is not None}
    return Dockerfile(context / build.get("dockerfile", "Dockerfile"), context, args, build.get("target"))


def _aliases(service: Model) -> Model:
    """Other services may call this one by the name that the file gives its container."""
    if "container_name" not in service or "networks" not in service:
        return {}
    joined = {name: network or {} for name, network in service["networks"].items()}
    names = [service["container_name"]]
    return {"networks": {key: {**net, "aliases": net.get("aliases", []) + names} for key, net in joined.items()}}


def _escape(value: Any) -> Any:
    return json.loads(json.dumps(value, default=dict).replace("$", "$$"))


def unescape(value: Any) -> Any:
    return json.loads(json.dumps(value).replace("$$", "$"))
