"""Stock opencode, inside the task's sandbox."""

import asyncio
import json
import platform
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from longrein.agents.inside import Inside, Placement, failure
from longrein.agents.opencode import release
from longrein.core.agent import AgentError, Conversation, Endpoint
from longrein.core.errors import Fault, InputError, JobError
from longrein.core.sandbox import Completed, Runtime, Sandbox, Variables, assigned
from longrein.core.settings import LocalPath
from longrein.core.world import Tool, World, fill

_HOME = "/tmp/.opencode"
_PROGRAM = f"{_HOME}/opencode"
_RULES = f"{_HOME}/rules.md"
# opencode would try to install its plugin package, and read a catalogue of all providers' models, at every start.
_SET_UP = f"""
mkdir -p {_HOME}/cache/opencode/bin {_HOME}/config/opencode/node_modules && cd {_HOME} && cat >{_RULES} &&
echo '{{"packages": {{"": {{"dependencies": {{"@opencode-ai/plugin": "*"}}}}}}}}' >config/opencode/package-lock.json &&
echo '{{}}' >models.json && uname -m
"""
_SERVER = "world"
"""opencode puts this in front of the names of the World's tools."""
_DISABLED = "AUTOUPDATE SHARE MODELS_FETCH LSP_DOWNLOAD DEFAULT_PLUGINS EXTERNAL_SKILLS CLAUDE_CODE"
_NO_TIMEOUTS = {"timeout": False, "headerTimeout": False}
"""A reply may wait long for its turn in the engine."""
_ASSUMED_CONTEXT = 128_000
_MAX_EVENTS = 2**20


class Opencode(Inside):
    kind: str = "opencode"
    version: Annotated[str, Field(pattern=r"^\d[\w.-]*$")] = release.VERSION
    """The npm release of opencode. longrein was tested only with the default."""
    binary: LocalPath | None = None
    """Your own Linux build, to use in place of the release. Its search tools then need `rg` in the image."""
    subagents: bool = False
    """Whether opencode may start subagents, with its tool `task`. Their calls are trained on too."""
    compaction: bool = False
    """Whether opencode summarises its history when the context is nearly full. The summary is trained on too."""
    config: dict[str, Any] = {}
    """Further settings in opencode's own config format. They override longrein's."""
    env: Variables = []
    """Environment variables for opencode. NAME passes on the trainer's value, and NAME=value sets one."""

    @asynccontextmanager
    async def ready(self, runtime: Runtime) -> AsyncIterator[Self]:
        if self.binary and not self.binary.is_file():
            raise InputError(f"agent.binary: there is no file {self.binary}")
        try:
            await asyncio.to_thread(self._programs, platform.machine())
        except Fault as error:
            raise JobError(f"{error}. Run `longrein prepare` where it can be reached, or name agent.binary.") from None
        async with super().ready(runtime) as agent:
            yield agent

    @asynccontextmanager
    async def open(self, world: World, endpoint: Endpoint) -> AsyncIterator[Conversation]:
        tools = [tool for tool in world.tools if self._serves(tool)]
        async with self._place(world, endpoint, tools) as place:
            env = self._variables(self._config(place, tools, world))
            await self._install(place.sandbox, world.instructions)
            # Given a title, it does not ask the model for one.
            session = ["--title", "task"]

            async def answer(message: str) -> str:
                nonlocal session
                argv, session = [_PROGRAM, "run", "--format", "json", *session], ["--continue"]
                done = await place.sandbox.run(
                    argv, stdin=message.encode(), env=env, max_output=_MAX_EVENTS, stderr=endpoint.stderr
                )
                return _reply(done)

            yield answer

    def _serves(self, tool: Tool) -> bool:
        return tool.name in self.tools and tool.name != "bash" if self.tools else not tool.is_shell

    def _programs(self, machine: str) -> dict[str, Path]:
        """Map each path in the sandbox to the program to copy there."""
        if self.binary:
            return {_PROGRAM: self.binary}
        opencode, ripgrep = release.fetch(self.version, machine)
        return {_PROGRAM: opencode, f"{_HOME}/cache/opencode/bin/rg": ripgrep}

    async def _install(self, sandbox: Sandbox, rules: str) -> None:
        done = await sandbox.run(["sh", "-c", _SET_UP], stdin=rules.encode())
        if done.status:
            raise Fault(str(failure("setting up opencode", done)))
        for target, source in (await asyncio.to_thread(self._programs, done.stdout.strip())).items():
            await sandbox.put(source, target)

    def _config(self, place: Placement, tools: Sequence[Tool], world: World) -> Mapping[str, Any]:
        endpoint = place.endpoint
        context = endpoint.context or _ASSUMED_CONTEXT
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": endpoint.base_url, "apiKey": endpoint.api_key, **_NO_TIMEOUTS},
            # It compacts when less than `output` is left.
            "models": {
                endpoint.model: {
                    "limit": {"context": context, "output": min(endpoint.max_reply_tokens or context, context // 4)}
                }
            },
        }
        config: dict[str, Any] = {
            "provider": {"longrein": provider},
            "enabled_providers": ["longrein"],
            "model": f"longrein/{endpoint.model}",
            "permission": self._permissions(tools),
            "compaction": {"auto": self.compaction},
            "agent": {"title": {"disable": True}},
            "instructions": [_RULES] if world.instructions else [],
            **dict.fromkeys(["autoupdate", "snapshot", "lsp", "formatter"], False),
            "share": "disabled",
        }
        if (system := self.prompts[0].system) is not None:
            config["agent"]["build"] = {"prompt": fill(system, world.fields) or " "}
        if place.mcp_url:
            server = {"type": "remote", "url": place.mcp_url, "oauth": False}
            config["mcp"] = {_SERVER: {**server, "timeout": round(1000 * self.command_timeout) + 60_000}}
        return dict(_merged(config, self.config))

    def _permissions(self, served: Sequence[Tool]) -> dict[str, str]:
        """The last rule that matches wins, and a denied tool is not offered. Nobody is there to be asked."""
        allowed = [*self.tools, *(f"{_SERVER}_{tool.name}" for tool in served), "external_directory", "doom_loop"]
        rules = {"*": "deny", **dict.fromkeys(allowed, "allow")} if self.tools else {"*": "allow", "question": "deny"}
        return {**rules, "task": "allow" if self.subagents else "deny"}

    def _variables(self, config: Mapping[str, Any]) -> dict[str, str]:
        return {
            **{f"OPENCODE_DISABLE_{name}": "1" for name in _DISABLED.split()},
            **{f"XDG_{name.upper()}_HOME": f"{_HOME}/{name}" for name in ("cache", "config", "data", "state")},
            "OPENCODE_EXPERIMENTAL_DISABLE_FILEWATCHER": "1",
            "OPENCODE_EXPERIMENTAL_BASH_DEFAULT_TIMEOUT_MS": str(round(1000 * self.command_timeout)),
            "OPENCODE_MODELS_PATH": f"{_HOME}/models.json",
            "OPENCODE_CONFIG_CONTENT": json.dumps(config),
            **assigned(self.env),
        }


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(over, Mapping)):
        return over
    return {**base, **{key: _merged(base.get(key), value) for key, value in over.items()}}


def _reply(done: Completed) -> str:
    """Return the last step's text. opencode ends with status 1 after any error, even one that it recovered from."""
    texts: list[str] = []
    error, finished = None, False
    for line in done.stdout.split("\n"):
        with suppress(ValueError):
            match json.loads(line):
                case {"type": "step_start"}:
                    texts, finished = [], False
                case {"type": "text", "part": {"text": str(text)}}:
                    texts.append(text)
                case {"type": "step_finish", "part": {"reason": reason}}:
                    error, finished = None, reason != "tool-calls"
                case {"type": "error", "error": cause}:
                    error = cause
    if error:
        raise AgentError(f"opencode failed: {json.dumps(error):.2000}")
    if done.status and not (done.status == 1 and finished):
        raise failure("opencode", done)
    return "\n".join(texts)
