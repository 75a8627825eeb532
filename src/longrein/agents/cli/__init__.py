"""A stock command-line agent, such as Claude Code or Codex, run inside the task's sandbox as its agent file says."""

import asyncio
import json
import platform
import posixpath
import shlex
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import PrivateAttr, model_validator

from longrein.agents.cli.file import SHIPPED, AgentFile, Version, as_text
from longrein.agents.cli.package import ON_PATH, Package, architecture, mount_point
from longrein.agents.command import MAX_REPLY, Inside, Placement, failure
from longrein.core.agent import AgentError, Conversation, Endpoint
from longrein.core.errors import Fault, InputError, JobError
from longrein.core.sandbox import Completed, Runtime, Sandbox, Variables, assigned
from longrein.core.settings import LocalPath, OneOrMany, Settings, is_agent_file, located_in
from longrein.core.world import Action, Tool, World, fill

_ASSUMED_CONTEXT = 128_000
_WITH_PATH = ["sh", "-c", 'PATH=$PATH:$0 exec "$@"']


class CommandLine(Inside):
    version: Version | None = None
    """The agent's release. The default is the one in its agent file, which is the only one that was tested."""
    binary: LocalPath | None = None
    """Your own Linux build of an agent that is a single program. Nothing is then fetched."""
    subagents: bool = False
    """Whether the agent may start subagents. Their calls are trained on too."""
    compaction: bool = False
    """Whether the agent summarises its history when the context is nearly full. The summary is trained on too."""
    config: dict[str, Any] = {}
    """Further settings in the agent's own config format. They override those of its agent file."""
    args: OneOrMany[str] = ()
    """Further arguments, at the end of its command."""
    env: Variables = []
    """Environment variables for the agent. NAME passes on the trainer's value, and NAME=value sets one."""

    _file: AgentFile = PrivateAttr()
    _folder: Path | None = PrivateAttr(default=None)
    """The folder of the agent's package for this machine's architecture."""

    @model_validator(mode="after")
    def _read_file(self) -> Self:
        path = Path(located_in(self.kind)) if is_agent_file(self.kind) else SHIPPED / f"{self.kind}.yaml"
        self._file = AgentFile.read(path)
        vars(self)["version"] = self.version or self._file.version
        given = {name: getattr(self, name) for name in ("subagents", "compaction", "config", "tools")}
        for name, value in given.items():
            if value and name not in self._file.variables:
                raise ValueError(f"{self._file.name} does not take `{name}`: no template in {path} reads it")
        if "system_prompt" not in self._file.variables and any(each.system is not None for each in self.prompts):
            raise ValueError(f"{self._file.name} does not take a system prompt: no template in {path} reads it")
        return self

    @asynccontextmanager
    async def ready(self, runtime: Runtime) -> AsyncIterator[Self]:
        if self.binary and not self.binary.is_file():
            raise InputError(f"agent.binary: there is no file {self.binary}")
        async with super().ready(runtime) as agent:
            try:
                agent._folder = None if self.binary else await self._fetch(architecture(platform.machine()))
            except Fault as error:
                fix = "Run `longrein prepare` where it can be reached, or name agent.binary."
                raise JobError(f"{error}. {fix}") from None
            yield agent

    def sandbox_mounts(self) -> Mapping[str, Path]:
        return {mount_point(self._folder): self._folder} if self._folder else {}

    def translate_all(self, reference: Sequence[Action]) -> list[Action]:
        def written(command: str) -> Any:
            return self._file.render("reference", {"command": command, "command_timeout": self.command_timeout})

        def translated(action: Action) -> Action:
            reply = written(action.arguments["command"]).get("command") if action.tool == "bash" else None
            return Action.reply(as_text(reply)) if reply else action

        ending = written("")
        actions = [*reference, *(Action("bash", {"command": command}) for command in ending["last_commands"])]
        return [*map(translated, actions), *(Action.reply(as_text(reply)) for reply in ending["last_replies"])]

    @asynccontextmanager
    async def open(self, world: World, endpoint: Endpoint) -> AsyncIterator[Conversation]:
        served = [tool for tool in world.tools if self._serves(tool)]
        if served and "mcp_url" not in self._file.variables:
            if not world.sandbox:
                raise Fault(f"{self._file.name} takes no MCP tools, and this task can only be done through its tools")
            served = []
        async with self._place(world, endpoint, served) as place:
            variables = {**self._variables(place, world, served), **await self._install(place.sandbox)}

            async def answer(message: str) -> str:
                launch = self._launch({**variables, "message": message})
                variables["resume"] = True
                await self._write(place.sandbox, launch.files)
                options: dict[str, Any] = {"env": launch.env, "max_output": MAX_REPLY, "stderr": endpoint.stderr}
                return self._reply(await place.sandbox.run(launch.argv, stdin=message.encode(), **options))

            yield answer

    @property
    def _home(self) -> str:
        return f"/tmp/.{self._file.name}"

    def _serves(self, tool: Tool) -> bool:
        return tool.name in self.tools and tool.name != "bash" if self.tools else not tool.is_shell

    async def _fetch(self, arch: str) -> Path:
        package = Package(**self._file.render("package", {"version": self.version, "arch": arch}))
        return await asyncio.to_thread(package.fetch, arch)

    async def _install(self, sandbox: Sandbox) -> dict[str, str]:
        """Install the package.

        The package is copied in where it could not be mounted, or where the image has another architecture.
        """
        done = await sandbox.run(["sh", "-c", 'uname -m; ls -d "$@" 2>/dev/null', "sh", *self.sandbox_mounts()])
        machine, *mounted = done.stdout.split() or [""]
        arch = architecture(machine)
        if self.binary:
            await sandbox.put(self.binary, f"{self._home}/{self._file.name}")
            return {"arch": arch, "package": self._home}
        folder = await self._fetch(arch)
        if (target := mount_point(folder)) not in mounted:
            await sandbox.put(folder, target)
        return {"arch": arch, "package": target}

    def _variables(self, place: Placement, world: World, served: Sequence[Tool]) -> dict[str, Any]:
        endpoint = place.endpoint
        system = self.prompts[0].system
        mcp_tools = [tool.name for tool in served]
        context = endpoint.context or _ASSUMED_CONTEXT
        return {
            "version": self.version,
            "home": self._home,
            "base_url": endpoint.base_url,
            "api_key": endpoint.api_key,
            "model": endpoint.model,
            "context": context,
            "sees_images": endpoint.sees_images,
            # Agents compact when less than this is left, so it must be a small part of the context.
            "max_reply_tokens": min(endpoint.max_reply_tokens or context, context // 4),
            "command_timeout": self.command_timeout,
            "system_prompt": None if system is None else fill(system, world.fields) or " ",
            "instructions": world.instructions,
            "tools": [name for name in self.tools if name not in mcp_tools] if self.tools else None,
            "mcp_url": place.mcp_url,
            "mcp_tools": mcp_tools,
            "subagents": self.subagents,
            "compaction": self.compaction,
            "resume": False,
        }

    def _launch(self, variables: dict[str, Any]) -> "_Launch":
        variables["config"] = _merged(self._file.render("config", variables), self.config)
        program, *arguments = map(as_text, self._file.render("command", variables))
        program = f"{self._home}/{self._file.name}" if self.binary else program
        env = {name: as_text(value) for name, value in self._file.render("env", variables).items()}
        files = {
            name: tomli_w.dumps(content) if name.endswith(".toml") and isinstance(content, dict) else as_text(content)
            for name, content in self._file.render("files", variables).items()
        }
        return _Launch(
            argv=[*_WITH_PATH, f"{variables['package']}/{ON_PATH}", program, *arguments, *self.args],
            env={**env, **assigned(self.env)},
            files={**self._file.script_texts, **files},
        )

    async def _write(self, sandbox: Sandbox, files: Mapping[str, str]) -> None:
        paths = {posixpath.join(self._home, name): text for name, text in files.items()}
        lines = [shlex.join(["mkdir", "-p", self._home, *{posixpath.dirname(path) for path in paths}])]
        lines += [f"printf %s {shlex.quote(text)} >{shlex.quote(path)}" for path, text in paths.items()]
        done = await sandbox.run(["sh", "-e"], stdin="\n".join(lines).encode())
        if done.status:
            raise failure(f"writing the files of {self._file.name}", done)

    def _reply(self, done: Completed) -> str:
        result = {"status": done.status, "stdout": done.stdout, "events": list(_events(done.stdout))}
        try:
            if not self._file.render("succeeded", result):
                raise failure(self._file.name, done)
            return as_text(self._file.render("reply", result) or "").removesuffix("\n")
        except InputError as error:  # The model's commands can write to this output, so it must not stop the job.
            raise AgentError(f"cannot read the output of {self._file.name}: {error}") from None


class _Launch(Settings):
    argv: list[str]
    env: dict[str, str]
    files: dict[str, str]


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    return {**base, **{key: _merged(base.get(key), value) for key, value in over.items()}}


def _events(output: str) -> Iterator[dict[str, Any]]:
    for line in output.split("\n"):
        with suppress(ValueError, RecursionError):
            if isinstance(event := json.loads(line), dict):
                yield event
