"""The container that an agent acts in, as a Sandbox."""

import asyncio
import posixpath
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from longrein.core.errors import Fault
from longrein.core.output import Output
from longrein.core.sandbox import MAX_OUTPUT, Completed, SandboxLost
from longrein.sandboxes.commands import copy_output
from longrein.sandboxes.docker.archives import copy_in
from longrein.sandboxes.docker.client import REQUEST_TIMEOUT, docker
from longrein.sandboxes.docker.control import OOM_KILLS, PAUSE, PROCESSES, Control
from longrein.sandboxes.docker.programs import ExecSpec, Program, on_terminal, over_pipes
from longrein.sandboxes.supervisor.pace import Meter
from longrein.system.clock import Clock

_PATH = {"PATH": "/usr/bin:/bin"}
_INTERVAL = 0.5


@dataclass
class Container:
    name: str
    control: Control
    workdir: str
    user: str
    env: Mapping[str, str]
    switch_network: Callable[[bool], Awaitable[None]]
    """Connects the tests' network, or with False the agent's again."""
    open_tunnel: Callable[[str, int], Awaitable[int]]
    meter: Meter
    _testing: bool = False
    _marked: set[str] = field(default_factory=set)
    _services: str = ""
    _paused: list[str] = field(default_factory=list)
    _users: set[str] = field(default_factory=set)
    """The users that programs have run as."""
    _oom_kills: int = 0
    _oom_kills_before: int = 0

    @property
    def pace(self) -> float:
        return self.control.pace

    @property
    def out_of_memory(self) -> bool:
        return self._oom_kills > self._oom_kills_before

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
        async with self._running(over_pipes(self._spec(argv, env, user), apart=True)) as program:
            client = program.client
            with suppress(TimeoutError):
                async with Clock(self, timeout).timeout(), asyncio.TaskGroup() as tasks:
                    tasks.create_task(client.feed(stdin))
                    tasks.create_task(copy_output(partial(client.stdout.read, 2**16), both, stdout))
                    tasks.create_task(copy_output(partial(client.stderr.read, 2**16), both, stderr or Output(0)))
                status = await client.process.wait()
        await self.poll()
        return Completed(status, both.text(), stdout.text())

    def spawn(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, user: str | None = None, tty: bool = False
    ) -> AbstractAsyncContextManager[Program]:
        spec = self._spec(argv, env, user)
        return self._running(on_terminal(spec) if tty else over_pipes(spec, apart=False))

    async def put(self, source: Path, target: str) -> None:
        if not source.exists():
            raise Fault(f"cannot read {source}: no such file or folder")
        try:
            await copy_in(self.name, source, posixpath.join(self.workdir, target))
        except Fault as error:
            raise await self.control.classify_failure(str(error)) from error

    async def get(self, path: str, *, max_bytes: int) -> bytes | None:
        path = posixpath.join(self.workdir, path)
        if not await self.control.ask('[ -f "$1" ] && answer=yes', path):
            return None
        async with self._running(over_pipes(self._spec(["cat", path], _PATH, "0"), apart=True)) as program:
            try:
                await self._with_timeout(program.client.stdout.readexactly(max_bytes + 1))
            except asyncio.IncompleteReadError as whole:
                return whole.partial if await program.client.process.wait() == 0 else None
            except TimeoutError:
                pass
        return None

    async def clear(self, paths: Sequence[str], *, make: Sequence[str] = ()) -> None:
        steps = [shlex.join(["rm", "-rf", "--", *paths])] if paths else []
        steps += [shlex.join(["mkdir", "-p", "-m", "777", "--", *make])] if make else []
        done = await self.run(["/bin/sh", "-c", " && ".join(steps)], env=_PATH, user="0", timeout=5 * REQUEST_TIMEOUT)
        if done.status != 0:
            raise SandboxLost(f"the sandbox refused to clear {' '.join(paths)}: {done.output}")

    async def expose(self, host: str, port: int) -> int:
        await self.poll()
        return await self.open_tunnel(host, port)

    async def begin_tests(self) -> None:
        await self.poll()
        self._oom_kills_before = self._oom_kills
        self.meter.ignore_load(await self.control.sample())
        if not self._testing:
            self._testing = True
            await self.switch_network(True)

    async def begin_agent(self) -> None:
        if self._testing:
            self._testing = False
            await self.switch_network(False)
            await self.control.ask('kill -CONT "$@"', *filter(str.isdecimal, self._paused))
        if not self._services:
            self._marked, self._services = set(await self.changes()), await self.control.ask(PROCESSES)

    async def changes(self) -> dict[str, int]:
        """Docker does not say when a file changed, so one that had changed before the agent began is never listed."""
        try:
            lines = (await docker("diff", self.name)).splitlines()
        except Fault as error:
            raise await self.control.classify_failure(str(error)) from error
        return {line[2:]: 0 for line in lines if not line.startswith("D ") and line[2:] not in self._marked}

    @asynccontextmanager
    async def isolate(self, folders: Sequence[str]) -> AsyncIterator["Container"]:
        """Private mounts would take a privileged container. So what the agent left is paused, unless it is a server."""
        self._paused = []
        for user in sorted(self._users) if self._services else ():
            script = ["/bin/sh", "-c", PAUSE, "pause", self._services]
            self._paused += (await self.run(script, user=user, timeout=REQUEST_TIMEOUT)).stdout.split()
        await self.clear(folders, make=folders)
        await self.begin_tests()
        yield self

    async def poll(self) -> None:
        """Bring `out_of_memory` up to date. Raises if the container has gone."""
        self._oom_kills = await self.control.count(OOM_KILLS, 0)

    async def watch_pace(self) -> None:
        """However many processes there are, polling takes at most a twentieth of the control shell's time."""
        pause = _INTERVAL
        try:
            with suppress(Fault, SandboxLost):  # The next request meets it too.
                while True:
                    await asyncio.sleep(pause)
                    began, sample = time.monotonic(), await self.control.sample()
                    self.control.pace = self.meter.pace(sample, time.monotonic())
                    pause = max(_INTERVAL, 20 * self.pace * (time.monotonic() - began))
        finally:
            self.control.pace = 1.0

    async def _with_timeout(self, work: Awaitable[object]) -> None:
        async with Clock(self, REQUEST_TIMEOUT).timeout():
            await work

    def _spec(self, argv: Sequence[str], env: Mapping[str, str] | None, user: str | None) -> ExecSpec:
        self._users.add(user or self.user)
        return ExecSpec(self.name, argv, {**self.env, **(env or {})}, user or self.user, self.workdir, self.poll)

    @asynccontextmanager
    async def _running(self, start: AbstractAsyncContextManager[Program]) -> AsyncIterator[Program]:
        async with AsyncExitStack() as stack:
            try:
                program = await stack.enter_async_context(start)
                started = asyncio.create_task(self._with_timeout(program.started()))
                stack.push_async_callback(self._stop, program, started)
                await asyncio.shield(started)
            except (Fault, TimeoutError) as error:
                raise await self.control.classify_failure(f"it starts no program: {error}") from error
            yield program

    async def _stop(self, program: Program, started: asyncio.Task[None]) -> None:
        with suppress(Fault, SandboxLost, TimeoutError):
            await started  # Even one that was cancelled at once will run, and only this tells its id.
            if program.running:
                await self.control.kill_tree(program.pid)
