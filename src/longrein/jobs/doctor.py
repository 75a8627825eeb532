"""The `doctor` job: what this machine can run, and how to get what is missing. It downloads and builds nothing."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from longrein.config.schema import Config
from longrein.core.chat import ChatBackend
from longrein.core.errors import Fault, InputError, JobError
from longrein.core.sandbox import SandboxConfig
from longrein.inference.model import find_model
from longrein.inference.policy import load_template
from longrein.sandboxes.auto import Auto
from longrein.sandboxes.docker.compose import require_compose
from longrein.sandboxes.images.store import require_buildah
from longrein.sandboxes.outbound import require_outbound
from longrein.tasks.mix import load_mix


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
        machine += [await _check("buildah", _buildah), await _check("outbound", _outbound)]

    needed = [await _sandbox_of(f"sandbox {name}".strip(), part, working) for name, part in config.parts().items()]
    probes = {"device": _device, "model": _model, "tasks": _tasks}
    needed += [await _check(name, partial(probe, config)) for name, probe in probes.items()]
    memory = []
    if all(check.ok for check in needed[-3:-1]):
        needed.append(await _check("tool format", partial(_tool_format, config)))
        memory.append(await _check("trains on", partial(_path, config)))
        memory.append(await _check("memory", partial(_memory, config)))
    return Diagnosis(machine, [*needed, *memory], all(check.ok for check in needed))


async def _sandbox_of(name: str, config: Config, working: list[str]) -> Check:
    if config.rollout.runner.kind == "agentcore" or not (config.env.needs_sandbox or config.agent.needs_sandbox):
        return Check(name, True, "this config needs none here")
    if isinstance(config.sandbox, Auto):
        return Check(name, bool(working), working[0] if working else "no kind works on this machine")
    return await _check(name, partial(_sandbox, config.sandbox))


async def _check(name: str, probe: Callable[[], Awaitable[str]]) -> Check:
    try:
        return Check(name, True, await probe())
    except (Fault, InputError, JobError) as error:
        return Check(name, False, str(error).removeprefix(f"{name}: "))


async def _sandbox(kind: SandboxConfig) -> str:
    async with kind.open():
        return f"{kind.kind} works"


async def _compose() -> str:
    await require_compose("a task of several services needs Compose")
    return "Docker runs tasks of several services"


async def _buildah() -> str:
    require_buildah("a Dockerfile for bubblewrap or Apptainer")
    return "builds Dockerfiles for bubblewrap and Apptainer"


async def _outbound() -> str:
    require_outbound()
    return "bubblewrap and Apptainer can reach the internet"


async def _device(config: Config) -> str:
    from longrein.models.device import describe  # imports torch

    return describe(config.device, config.precision)


async def _model(config: Config) -> str:
    if isinstance(config.engine, ChatBackend):
        return f"the engine {config.engine.kind} needs none"
    return str(find_model(config) or f"{config.model} is not here yet; `longrein prepare` fetches it")


async def _tool_format(config: Config) -> str:
    if isinstance(config.engine, ChatBackend):
        return f"the engine {config.engine.kind} makes the tool calls"
    if not (folder := find_model(config)):
        return "not known without the model's files"
    if not (template := load_template(config, folder)).native_tools:
        return f"{template.tool_format}, which longrein adds to the model's chat template"
    return template.tool_format


async def _path(config: Config) -> str:
    if isinstance(config.engine, ChatBackend) or not (folder := find_model(config)):
        return "not known without the model's files"
    from longrein.models.network import describe_path  # imports torch

    return describe_path(folder)


async def _memory(config: Config) -> str:
    if isinstance(config.engine, ChatBackend) or not (folder := find_model(config)):
        return "no estimate without the model's files"
    from longrein.training.memory import describe_memory  # imports torch

    return describe_memory(config, folder)


async def _tasks(config: Config) -> str:
    train, val = len(load_mix(config, "train")), len(load_mix(config, "val"))
    if not train + val:
        raise InputError("there are none: set env.train or env.val, or loosen the filters")
    return f"{train} to train on, {val} held out"
