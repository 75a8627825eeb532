"""Harbor's task folders, which Terminal-Bench 2.0 uses."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from longrein.core.errors import InputError
from longrein.core.sandbox import HOST, Blueprint
from longrein.envs.files import ExternalSchema, read_toml, validate
from longrein.envs.terminal.compose import LOGS, Container, dockerfile, read_compose
from longrein.envs.terminal.task import (
    IDLE,
    TESTS,
    Copy,
    Healthcheck,
    Labels,
    Script,
    Solution,
    TerminalTask,
    Tests,
    has_canary,
    read_script,
    read_solution,
    repairs,
)
from longrein.system.text_files import read_text

_LOG_FOLDERS = {"VERIFIER_LOGS": "/logs/verifier", "AGENT_LOGS": "/logs/agent", "ARTIFACTS": "/logs/artifacts"}
_CANARY_LINES = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))+", re.IGNORECASE)
_HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}")


class Phase(ExternalSchema):
    """The tables `agent`, `verifier` and `solution`."""

    timeout_sec: PositiveFloat | None = None
    user: str | None = None
    env: dict[str, str] = {}
    environment_mode: str = "shared"
    environment: Any = None


class Probe(ExternalSchema):
    command: str
    interval_sec: NonNegativeFloat = 5
    timeout_sec: PositiveFloat = 30
    start_period_sec: NonNegativeFloat = 0
    start_interval_sec: NonNegativeFloat = 5
    retries: NonNegativeInt = 3


class Machine(ExternalSchema):
    docker_image: str | None = None
    build_timeout_sec: PositiveFloat = 600
    workdir: str | None = None
    env: dict[str, str] = {}
    healthcheck: Probe | None = None
    os: str = "linux"
    gpus: int = 0
    tpu: Any = None
    mcp_servers: list[Any] = []


class TaskFile(ExternalSchema):
    metadata: Labels = Labels()
    agent: Phase = Phase()
    verifier: Phase = Phase()
    solution: Phase = Phase()
    environment: Machine = Machine()
    steps: list[Any] = []


def read_harbor(name: str, folder: Path, host: Mapping[str, str]) -> TerminalTask:
    """`host` holds those of the host's variables that the task may read."""
    path = folder / "task.toml"
    file = validate(TaskFile, read_toml(path), path)
    _check_supported(file, path)
    container = _container(file, folder, host)
    probe = file.environment.healthcheck
    return TerminalTask(
        id=name,
        folder=folder,
        instruction=_CANARY_LINES.sub("", read_text(folder / "instruction.md")).strip(),
        blueprint=container.blueprint,
        tests=Tests(
            _script(folder / "tests" / "test.sh", TESTS, _resolve(file.verifier.env, host, path)),
            timeout=file.verifier.timeout_sec or 600,
            parser=None,
            user=file.verifier.user,
        ),
        solution=_solution(folder / "solution" / "solve.sh", _resolve(file.solution.env, host, path)),
        timeout=file.agent.timeout_sec,
        user=file.agent.user,
        files=container.files,
        folders=container.folders,
        healthcheck=_healthcheck(probe) if probe else None,
        difficulty=file.metadata.difficulty,
        tags=file.metadata.tags,
        canary=has_canary(path, folder / "instruction.md", folder / "tests" / "test.sh"),
    )


def _check_supported(file: TaskFile, path: Path) -> None:
    asked = {
        "several steps": file.steps,
        "a separate container for its tests": file.verifier.environment or file.verifier.environment_mode != "shared",
        f"the system {file.environment.os}": file.environment.os.lower() != "linux",
        "an accelerator": file.environment.gpus or file.environment.tpu,
        "MCP servers": file.environment.mcp_servers,
    }
    if unsupported := [what for what, present in asked.items() if present]:
        raise InputError(f"{path}: it asks for {' and '.join(unsupported)}, which longrein does not provide")


def _container(file: TaskFile, folder: Path, host: Mapping[str, str]) -> Container:
    machine, context = file.environment, folder / "environment"
    compose = context / "docker-compose.yaml"
    image_from_compose = compose.is_file() and not (context / "Dockerfile").is_file()
    blueprint = Blueprint(
        image=machine.docker_image or ("" if image_from_compose else dockerfile(context)),
        workdir=machine.workdir,
        env=_resolve(machine.env, host, folder / "task.toml"),
        command=None if machine.docker_image == HOST else IDLE,
        build_timeout=machine.build_timeout_sec,
        other_users=tuple(filter(None, [file.agent.user, file.verifier.user])),
    )
    # Tasks on the host's image are played by the thousand, and have no use for Harbor's log folders.
    folders = () if machine.docker_image == HOST else tuple(_LOG_FOLDERS.values())
    if compose.is_file():
        variables = {**host, **blueprint.env, "CONTEXT_DIR": str(context), "MAIN_IMAGE_NAME": "longrein-main"}
        variables |= {"PREBUILT_IMAGE_NAME": machine.docker_image or "", "TEST_DIR": TESTS}
        for key, target in _LOG_FOLDERS.items():
            variables |= {f"ENV_{key}_PATH": target, f"HOST_{key}_PATH": LOGS + target}
        container = read_compose(compose, "main", variables, blueprint)
        return Container(container.blueprint, container.files, (*folders, *container.folders))
    loose_files = context.is_dir() and not (context / "Dockerfile").is_file()
    return Container(blueprint, (Copy(context, "."),) if loose_files else (), folders)


def _script(source: Path, target: str, env: Mapping[str, str]) -> Script:
    """Harbor runs a script by its first line, whether or not its file is executable."""
    first, files = read_script(source).partition(b"\n")[0].decode(errors="replace"), Copy(source.parent, target)
    interpreter = tuple(first[2:].split()) if first.startswith("#!") else ()
    return Script(f"{target}/{source.name}", (files,), interpreter or ("bash",), env, repairs(files))


def _solution(source: Path, env: Mapping[str, str]) -> Solution | None:
    if not source.is_file():
        return None
    return read_solution(source, _script(source, "/solution", env), alone=list(source.parent.iterdir()) == [source])


def _healthcheck(probe: Probe) -> Healthcheck:
    """Harbor's first counted try comes a whole number of pauses after the start."""
    grace = probe.start_period_sec and probe.start_period_sec + probe.start_interval_sec
    return Healthcheck(probe.command, probe.timeout_sec, probe.interval_sec, grace, probe.retries)


def _resolve(env: Mapping[str, str], host: Mapping[str, str], path: Path) -> dict[str, str]:
    """A value that is all `${NAME}` or `${NAME:-default}` comes from the host."""
    resolved = dict(env)
    for key, value in env.items():
        if match := _HOST_VARIABLE.fullmatch(value):
            name, default = match.groups()
            if name not in host and default is None:
                raise InputError(f"{path}: it needs the variable {name}; set it, and name it in env.host_variables")
            resolved[key] = host.get(name, default)
    return resolved
