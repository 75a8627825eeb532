"""What the kinds share that run others' environments: an interpreter of their own, and an adapter in it to call."""

import os
import shlex
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, ClassVar

from pydantic import JsonValue

from longrein.core.errors import Fault, InputError
from longrein.core.sandbox import MAX_OUTPUT, Output
from longrein.core.settings import PathOrName, Seconds
from longrein.core.world import Environment, TaskT
from longrein.sandboxes.forks import Fork, Forks, NotLoaded, fork_server
from longrein.system.clock import Clock

FULL_REWARD = 1 - 1e-6
"""Shares of 1 may add up to a little less."""

_ENTRY = Path(__file__).with_name("calls.py")
_PACKAGES = {
    "gem": "gem-llm",
    "gymnasium": "gymnasium",
    "textarena": "textarena",
    "verifiers": "verifiers uv",
    "PIL": "pillow",
}
"""What pip must install for a module. A guess from the module's name could fetch a stranger's code."""
_MAX_ERROR_CHARS = 3000
_CLOSING_SECONDS = 10


class Failed(Exception):
    """The environment has raised, crashed or hung."""


class Forking(Environment[TaskT]):
    args: dict[str, JsonValue] = {}
    """The environment's own settings: the keyword arguments of `env.make`, or the `env` section of verifiers."""
    python: PathOrName | None = None
    """The Python that has the environment, 3.10 or later; by default longrein's own. It needs none of our packages."""
    timeout: Seconds = 300
    """The time limit for loading the environment, and for each `reset` and `step` of a `gym` one, in seconds."""

    needs_sandbox: ClassVar[bool] = False
    needs_references: ClassVar[bool] = False

    @asynccontextmanager
    async def loaded(self, adapter: Path, key: str, **more: Any) -> AsyncIterator[Forks]:
        """Have the adapter load what `env.<key>` names. Raises InputError if it cannot."""
        if not (python := shutil.which(self.python or sys.executable)):
            raise InputError(f"env.python: there is no program {self.python}")
        name, settings = getattr(self, key), {"adapter": str(adapter), "args": self.args, **more}
        env = {**os.environ, "PYTHONHASHSEED": "0"}  # A set of texts then has one order, in each run and on each node.
        async with AsyncExitStack() as stack:
            try:
                forks = await stack.enter_async_context(fork_server(python, _ENTRY, name, settings, env, self.timeout))
            except NotLoaded as error:
                raise InputError(f"env.{key}: {python} cannot load {name}: {_cause(error, python)}") from None
            yield forks


def _cause(error: NotLoaded, python: str) -> str:
    if isinstance(error.__cause__, TimeoutError):
        return f"{error} (env.timeout)"
    if not (packages := _PACKAGES.get(error.missing or "")):
        return str(error)
    fix = f"Run `{shlex.quote(python)} -m pip install {packages}`, or name another interpreter as env.python."
    return f"it has no module {error.missing}. {fix}"


class Adapter:
    """One fork's copy of what an adapter has loaded."""

    def __init__(self, fork: Fork) -> None:
        self.fork = fork
        self.has_failed = False
        """Whether the latest call has given no result."""
        self._is_busy = False

    @classmethod
    @asynccontextmanager
    async def start(cls, forks: Forks) -> AsyncIterator["Adapter"]:
        """Leaving the context interrupts its work, and gives it a moment to clean up."""
        async with forks.start(Output(MAX_OUTPUT)) as fork:
            adapter = cls(fork)
            try:
                yield adapter
            finally:
                await fork.finish(_CLOSING_SECONDS, interrupt=adapter._is_busy)

    async def call(self, method: str, seconds: float | None = None, **arguments: Any) -> Any:
        """Raises Fault for an outage, and else Failed."""
        self._is_busy = self.has_failed = True
        self.fork.send({"method": method, "arguments": arguments})
        try:
            async with Clock(self.fork, seconds).timeout():
                answer = await self.fork.receive()
        except TimeoutError:
            raise Failed(f"{method} took more than {seconds:g} s (env.timeout)") from None
        self._is_busy = False
        if not answer:
            status = await self.fork.kill()
            raise Failed(f"the environment's process ended with status {status}\n{self.fork.output.text()}".strip())
        if answer.get("is_outage"):
            raise Fault(f"the environment met an outage:\n{answer['error'][-_MAX_ERROR_CHARS:]}")
        if "error" in answer:
            raise Failed(answer["error"])
        self.has_failed = False
        return answer["result"]
