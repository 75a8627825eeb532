"""The `doctor` job: what this machine can run, and how to get what is missing. It downloads and builds nothing."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from longrein.config.schema import Config
from longrein.core.chat import ChatBackend
from longrein.core.errors import Fault, InputError, JobError
from longrein.core.sandbox import HOST, Blueprint, SandboxConfig
from longrein.jobs.rounds import rollout_setup
from longrein.rollout.grading import GroupGraders
from longrein.rollout.mix import Part, load_mix
from longrein.sandboxes.auto import Auto
from longrein.sandboxes.docker.compose import require_compose
from longrein.sandboxes.images.store import require_buildah
from longrein.sandboxes.kubernetes import Kubernetes
from longrein.sandboxes.network import require_outbound


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found, or else the cause and the fix."""


@dataclass(frozen=True)
class Diagnosis:
    machine: list[Check]
    config: list[Check]
    """What the config cannot run without. `memory` is an estimate, so `ready` does not depend on it."""
    ready: bool


async def doctor(config: Config) -> Diagnosis:
    kinds = Auto(scratch=config.sandbox.scratch).candidates()
    machine = [await _check(kind.kind, partial(_sandbox, kind)) for kind in kinds]
    working = [check.name for check in machine if check.ok]
    if "docker" in working:
        machine.append(await _check("compose", _compose))
    if sys.platform == "linux":
        machine += [await _check("buildah", _buildah), await _check("outbound", partial(_outbound, config, working))]

    needed = [await _sandbox_of(config, part, working) for part in config.parts]
    device, (model, folder) = await _check("device", partial(_device, config)), _model(config)
    needed += [device, model, await _check("tasks", partial(_tasks, config))]
    estimates = []
    if folder and device.ok:
        needed.append(await _check("tool format", partial(_tool_format, config, folder)))
        estimates.append(await _check("trains on", partial(_path, folder)))
        estimates.append(await _check("memory", partial(_memory, config, folder)))
    return Diagnosis(machine, [*needed, *estimates], all(check.ok for check in needed))


async def _sandbox_of(config: Config, part: Part, working: list[str]) -> Check:
    name = f"sandbox {part.name}".strip()
    if config.rollout.runner.kind == "agentcore" or not (part.env.needs_sandbox or part.agent.needs_sandbox):
        return Check(name, True, "this config needs none here")
    if isinstance(part.sandbox, Auto):
        return Check(name, bool(working), working[0] if working else "no kind works on this machine")
    return await _check(name, partial(_sandbox, part.sandbox))


async def _check(name: str, probe: Callable[[], Awaitable[str]]) -> Check:
    try:
        return Check(name, True, await probe())
    except (Fault, InputError, JobError) as error:
        return Check(name, False, str(error).removeprefix(f"{name}: "))


async def _sandbox(kind: SandboxConfig) -> str:
    if isinstance(kind, Kubernetes):
        return await _cluster(kind)
    async with kind.open():
        return f"{kind.kind} works"


async def _cluster(kind: Kubernetes) -> str:
    async with kind.open() as runtime:
        try:
            await asyncio.wait_for(runtime.probe(), 2 * kind.start_timeout)
        except TimeoutError:
            raise Fault(f"no pod has got room in {runtime.api} within {2 * kind.start_timeout:g} s") from None
        return f"a pod starts in {runtime.api}, with its network closed and its tests isolated"


async def _compose() -> str:
    await require_compose("a task of several services needs Compose")
    return "Docker runs tasks of several services"


async def _buildah() -> str:
    require_buildah("a Dockerfile for bubblewrap or Apptainer")
    return "builds Dockerfiles for bubblewrap and Apptainer"


async def _outbound(config: Config, working: list[str]) -> str:
    require_outbound()
    for kind in Auto(scratch=config.sandbox.scratch, network="outbound").candidates():
        if kind.kind in working and kind.kind != "docker":  # Docker would have to pull an image.
            async with kind.open() as runtime:
                await runtime.prepare(Blueprint(HOST))
            return f"{kind.kind} can open the public internet, and keep the local network closed"
    return "slirp4netns is there for bubblewrap and Apptainer"


async def _device(config: Config) -> str:
    from longrein.models.device import describe  # imports torch

    return describe(config.device, config.precision)


def _model(config: Config) -> tuple[Check, Path | None]:
    if isinstance(config.engine, ChatBackend):
        return Check("model", True, f"the engine {config.engine.kind} needs none"), None
    try:
        folder = config.policy.find()
    except InputError as error:
        return Check("model", False, str(error).removeprefix("model: ")), None
    absent = f"{config.model} is not here yet; after `longrein prepare` has fetched it, `doctor` estimates its memory"
    return Check("model", True, str(folder or absent)), folder


async def _tool_format(config: Config, folder: Path) -> str:
    if not (template := config.policy.load_template(folder)).native_tools:
        return f"{template.tool_format}, which longrein adds to the model's chat template"
    return template.tool_format


async def _path(folder: Path) -> str:
    from longrein.models.architecture import meta_model, why_no_tree  # imports torch

    reason = why_no_tree(meta_model(folder).config)
    return f"whole sequences and not a token tree, since {reason}" if reason else "the token tree"


async def _memory(config: Config, folder: Path) -> str:
    from longrein.jobs.memory import MemoryEstimate  # imports torch

    return MemoryEstimate(config, folder).describe()


async def _tasks(config: Config) -> str:
    train, val = len(load_mix(config.parts, "train")), len(load_mix(config.parts, "val"))
    if not train + val:
        raise InputError("there are none: set env.train or env.val, or loosen the filters")
    async with GroupGraders.open(config.parts, rollout_setup(config).connect_on_demand):  # It loads reward functions.
        return f"{train} to train on, {val} held out"
