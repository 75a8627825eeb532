"""What the sandboxes on another machine share, which are those of Docker and Kubernetes: only streams lead to them.

A provider gives its sandbox class four ways in: to start a program, to unpack files, to read a file, and to run the
tunnel's endpoint. Commands with their time limits, files and the tunnel are built on those here.
"""

import asyncio
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal, Protocol

from longrein.core.errors import Fault
from longrein.core.sandbox import MAX_OUTPUT, Completed, Output, Process
from longrein.sandboxes.commands import copy_output
from longrein.sandboxes.remote.tunnel import Duplex, forward
from longrein.system.background import in_background
from longrein.system.clock import Clock

Streams = Literal["apart", "merged", "tty"]


class Program(Process, Protocol):
    """A running program. If the sandbox is lost, its streams end and `wait` raises, so no output passes for whole."""

    @property
    def stdout(self) -> asyncio.StreamReader: ...

    @property
    def stderr(self) -> asyncio.StreamReader: ...


class RemoteSandbox(ABC):
    workdir: str
    stack: AsyncExitStack
    """Holds what ends with the sandbox."""
    read_timeout: ClassVar[float | None] = None
    """The limit on reading a file, for a provider that reads with a program which the agent can replace."""

    @abstractmethod
    def _start(
        self, argv: Sequence[str], env: Mapping[str, str], user: str | None, streams: Streams
    ) -> AbstractAsyncContextManager[Program]:
        """Start a program, which is stopped on leaving the context.

        With `apart`, both of its streams end when it does, whatever it has left in the background.
        """

    @abstractmethod
    async def _copy_in(self, source: Path, target: str) -> None: ...

    @abstractmethod
    def _read_file(self, path: str) -> AbstractAsyncContextManager[Program | None]:
        """Start a program that prints a file. For what is no plain file, it fails, or there is none."""

    @abstractmethod
    def _start_endpoint(self) -> AbstractAsyncContextManager[Duplex]:
        """Run `tunnel_endpoint` in the sandbox's network."""

    @abstractmethod
    async def poll(self) -> None:
        """Bring `out_of_memory` up to date. Raises if the sandbox has gone."""

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        stderr: Output | None = None,
    ) -> Completed:
        both, stdout = Output(max_output), Output(max_output)
        status = None
        async with self._start(argv, env or {}, user, "apart") as program:
            with suppress(TimeoutError):
                async with Clock(self, timeout).timeout():
                    async with asyncio.TaskGroup() as tasks:
                        tasks.create_task(_feed(program, stdin))
                        tasks.create_task(copy_output(partial(program.stdout.read, 2**16), both, stdout))
                        tasks.create_task(copy_output(partial(program.stderr.read, 2**16), both, stderr or Output(0)))
                    status = await program.wait()
        if status is None:
            await self.poll()
        return Completed(status, both.text(), stdout.text())

    def spawn(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, user: str | None = None, tty: bool = False
    ) -> AbstractAsyncContextManager[Program]:
        return self._start(argv, env or {}, user, "tty" if tty else "merged")

    async def put(self, source: Path, target: str) -> None:
        if not source.exists():
            raise Fault(f"cannot read {source}: no such file or folder")
        await self._copy_in(source, posixpath.join(self.workdir, target))

    async def get(self, path: str, *, max_bytes: int) -> bytes | None:
        async with self._read_file(posixpath.join(self.workdir, path)) as program:
            if program is None:
                return None
            try:
                async with Clock(self, self.read_timeout).timeout():
                    await program.stdout.readexactly(max_bytes + 1)
            except asyncio.IncompleteReadError as whole:
                return whole.partial if await program.wait() == 0 else None
            except TimeoutError:
                pass
        return None

    async def expose(self, host: str, port: int) -> int:
        """All connections pass over the endpoint's own streams, so the sandbox's machine needs no route to ours."""
        await self.poll()
        endpoint = await self.stack.enter_async_context(self._start_endpoint())
        if not (line := await endpoint.stdout.readline()).strip().isdigit():
            raise await endpoint.failure()
        await self.stack.enter_async_context(in_background(forward(endpoint, host, port)))
        return int(line)


async def _feed(program: Program, data: bytes) -> None:
    await program.write(data)
    await program.close_stdin()
