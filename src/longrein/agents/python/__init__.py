"""Agents that are Python functions. They run outside the sandbox, in a process for each episode.

This is the trainer's side of those processes. The package `worker` is the other side.
"""

import asyncio
import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import PrivateAttr

from longrein.core.agent import POLICY, Agent, AgentError, Conversation, Endpoint, pick_tools, quoted
from longrein.core.errors import Fault, InputError
from longrein.core.images import for_chat_completions, with_image_urls
from longrein.core.sandbox import Runtime
from longrein.core.settings import PathOrName, function_name
from longrein.core.world import Tool, World
from longrein.sandboxes.forks import Fork, Forks, NotLoaded, fork_server

_PACKAGE = Path(__file__).with_name("worker") / "__init__.py"
_NO_ENDPOINT = Endpoint("unset://no-episode-has-begun/v1", POLICY, native_tools=True)
"""The first import is outside any episode. A client that it makes must not reach the real API with the user's key."""
_QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}
"""The OpenAI Agents SDK would send each episode to OpenAI, which refuses the gateway's key."""
_IMPORT_TIMEOUT = 300


class InWorker(Agent, ABC):
    python: PathOrName | None = None
    """The Python that runs the agent, 3.10 or later; by default longrein's own. It needs none of our packages."""
    options: dict[str, Any] = {}
    """Options that are passed to the agent as they are."""

    needs_sandbox: ClassVar[bool] = False
    pip_packages: ClassVar[str] = ""
    """What pip must install for the agent, if that is known."""
    _forks: Forks | None = PrivateAttr(default=None)

    @abstractmethod
    def _function(self) -> str:
        """Name the agent's function, as `file.py:name` or `module:name`."""

    def _tools(self, world: World) -> Sequence[Tool]:
        return pick_tools(world.tools, self.tools)

    @asynccontextmanager
    async def ready(self, runtime: Runtime) -> AsyncIterator[Self]:
        if not (python := shutil.which(self.python or sys.executable)):
            raise InputError(f"agent.python: there is no program {self.python}")
        function, env = self._function(), {**_QUIET, **os.environ, **_NO_ENDPOINT.variables()}
        server = fork_server(python, _PACKAGE, function, {}, env, _IMPORT_TIMEOUT)
        async with AsyncExitStack() as stack:
            try:
                forks = await stack.enter_async_context(server)
            except NotLoaded as error:
                raise InputError(_import_error(python, function, self.pip_packages, str(error))) from None
            agent = self.model_copy()
            agent._forks = forks
            yield agent

    @asynccontextmanager
    async def open(self, world: World, endpoint: Endpoint) -> AsyncIterator[Conversation]:
        assert self._forks, "the agent was not made ready"
        settings: dict[str, Any] = {"system": self.system_prompt(world), "options": self.options}
        earlier = (self.takes_earlier_messages and world.earlier_messages) or []
        settings |= {"earlier": list(map(with_image_urls, earlier)), "quoted": quoted(earlier)}
        settings |= {name: getattr(endpoint, name) for name in ("base_url", "api_key", "model", "context")}
        tools = self._tools(world)
        async with self._forks.start(endpoint.stderr) as fork:
            fork.send({**settings, "variables": endpoint.variables(), "schemas": [tool.schema for tool in tools]})
            endpoint.hosts.append(fork)
            yield _EpisodeProcess(fork, tools, self.command_timeout).answer


class Python(InWorker):
    kind: str = "python"
    function: Annotated[str, function_name("file.py:function or package.module:function")]
    """The agent, as `file.py:name` or `package.module:name`. It takes the user's message, and the session if it
    wants that, and returns the result."""

    is_users_own: ClassVar[bool] = True
    takes_earlier_messages: ClassVar[bool] = True
    takes_images: ClassVar[bool] = True

    def _function(self) -> str:
        return self.function


class Strands(InWorker):
    """A Strands Agent. The part that imports Strands is `worker/strands_agent.py`."""

    kind: str = "strands"
    pip_packages: ClassVar[str] = "'strands-agents[openai]'"

    def _function(self) -> str:
        return "longrein_worker.strands_agent:run"


def _import_error(python: str, function: str, packages: str, cause: str) -> str:
    if packages:
        fix = f"Run `{python} -m pip install {packages}`, or name another interpreter as agent.python."
        return f"agent: {cause.splitlines()[-1]}. {fix}"
    return f"agent.function: {python} cannot load {function}:\n{cause}"


class _EpisodeProcess:
    def __init__(self, fork: Fork, tools: Sequence[Tool], timeout: float) -> None:
        self._fork = fork
        self._timeout = timeout
        self._tools = {tool.name: tool for tool in tools}

    async def answer(self, message: str) -> str:
        self._fork.send({"message": for_chat_completions(message)})
        try:
            async with asyncio.TaskGroup() as group:
                calls = []
                while "call" in (received := await self._fork.receive()):
                    calls.append(
                        group.create_task(self._call(received["call"], received["name"], received["arguments"]))
                    )
                for call in calls:
                    call.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if "mistake" in received:
            raise InputError(f"agent.function: {received['mistake']}")
        if received.get("is_outage"):
            raise Fault(f"the agent met an outage: {received['error']}")
        if "reply" not in received:
            raise AgentError(
                received.get("error") or f"the agent's process ended with status {await self._fork.kill()}"
            )
        return str(received["reply"])

    async def _call(self, number: int, name: str, arguments: Mapping[str, Any]) -> None:
        if name in self._tools:
            text = await self._tools[name].call(arguments, self._timeout)
        else:
            text = f"There is no tool {name!r}. The tools are: {', '.join(self._tools)}."
        self._fork.send({"result": number, "content": for_chat_completions(text)})
