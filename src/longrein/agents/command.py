"""Any program that talks to a model's API, run inside the task's sandbox."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from longrein.agents.inside import Inside, Placement, failure
from longrein.core.agent import Conversation, Endpoint, pick_tools
from longrein.core.errors import Fault, InputError
from longrein.core.sandbox import Runtime, Variables, assigned
from longrein.core.settings import LocalPath, as_list, locate
from longrein.core.world import World


def _as_argv(command: Any) -> Any:
    return ["sh", "-c", command] if isinstance(command, str) else command


def _by_target(files: Any) -> Any:
    if isinstance(files, Mapping) or not all(isinstance(file, str | os.PathLike) for file in as_list(files)):
        return files
    return {locate(file).name: file for file in as_list(files)}


Argv = Annotated[tuple[str, ...], BeforeValidator(_as_argv), Field(min_length=1)]


class Command(Inside):
    kind: str = "command"
    command: Argv
    """A program and its arguments, or a line for `sh`. It runs once for each user message, which it gets on standard
    input. Its standard output is the reply."""
    files: Annotated[dict[str, LocalPath], BeforeValidator(_by_target)] = {}
    """Files and folders to copy in: a list for the working folder, or a map from each path inside to its source."""
    setup: Argv | None = None
    """A command that runs once, before the first message. If it fails, the episode is void."""
    env: Variables = []
    """Environment variables for both commands. NAME passes on the trainer's value, and NAME=value sets one."""

    @asynccontextmanager
    async def ready(self, runtime: Runtime) -> AsyncIterator[Self]:
        for target, source in self.files.items():
            if not source.exists():
                raise InputError(f"agent.files: there is no {source} to copy to {target}")
        async with super().ready(runtime) as agent:
            yield agent

    @asynccontextmanager
    async def open(self, world: World, endpoint: Endpoint) -> AsyncIterator[Conversation]:
        tools = [tool for tool in pick_tools(world.tools, self.tools) if self.tools or not tool.is_shell]
        async with self._place(world, endpoint, tools) as place:
            ours = {"LONGREIN_SYSTEM_PROMPT": self.system_prompt(world), "LONGREIN_MCP_URL": place.mcp_url}
            env = {**assigned(self.env), **place.endpoint.variables(), **{k: v for k, v in ours.items() if v}}
            await self._set_up(place, env)

            async def answer(message: str) -> str:
                done = await place.sandbox.run(self.command, stdin=message.encode(), env=env, stderr=endpoint.stderr)
                if done.status:
                    raise failure(self.command[0], done)
                return done.stdout

            yield answer

    async def _set_up(self, place: Placement, env: Mapping[str, str]) -> None:
        for target, source in self.files.items():
            await place.sandbox.put(source, target)
        if self.setup:
            limit = self.command_timeout
            done = await place.sandbox.run(self.setup, env=env, timeout=limit, stderr=place.endpoint.stderr)
            if done.status is None:
                raise Fault(f"agent.setup did not end within {limit:g} s (agent.command_timeout)")
            if done.status:
                raise Fault(str(failure("agent.setup", done)))
