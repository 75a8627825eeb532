"""Agents that are Python functions. They run outside the sandbox, in a process for each episode."""

import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, PrivateAttr

from longrein.agents.python.workers import Workers, open_workers
from longrein.core.agent import Agent, Conversation, Endpoint, pick_tools
from longrein.core.errors import InputError
from longrein.core.sandbox import Runtime
from longrein.core.settings import PathOrName, located_in
from longrein.core.world import Tool, World


class InWorker(Agent, ABC):
    python: PathOrName | None = None
    """The Python that runs the agent, 3.10 or later; by default longrein's own. It needs none of our packages."""
    options: dict[str, Any] = {}
    """Options that are passed to the agent as they are."""

    needs_sandbox: ClassVar[bool] = False
    pip_packages: ClassVar[str] = ""
    """What pip must install for the agent, if that is known."""
    _workers: Workers | None = PrivateAttr(default=None)

    @abstractmethod
    def _function(self) -> str:
        """Name the agent's function, as `file.py:name` or `module:name`."""

    def _tools(self, world: World) -> Sequence[Tool]:
        return pick_tools(world.tools, self.tools)

    @asynccontextmanager
    async def ready(self, runtime: Runtime) -> AsyncIterator[Self]:
        if not (python := shutil.which(self.python or sys.executable)):
            raise InputError(f"agent.python: there is no program {self.python}")
        async with open_workers(python, self._function(), self.pip_packages) as workers:
            agent = self.model_copy()
            agent._workers = workers
            yield agent

    @asynccontextmanager
    async def open(self, world: World, endpoint: Endpoint) -> AsyncIterator[Conversation]:
        assert self._workers, "the agent was not made ready"
        settings = {"system": self.system_prompt(world), "options": self.options}
        settings |= {name: getattr(endpoint, name) for name in ("base_url", "api_key", "model", "context")}
        async with self._workers.start(endpoint, self._tools(world), self.command_timeout, settings) as answer:
            yield answer


def _function(value: Any) -> Any:
    if isinstance(value, str) and not all(value.rpartition(":")):
        raise ValueError("expected file.py:function or package.module:function")
    return located_in(value) if isinstance(value, str) else value


class Python(InWorker):
    kind: str = "python"
    function: Annotated[str, BeforeValidator(_function)]
    """The agent, as `file.py:name` or `package.module:name`. Given a message and the session, it replies."""

    def _function(self) -> str:
        return self.function
