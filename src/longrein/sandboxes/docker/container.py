"""The container that an agent acts in, and the one that its tests run in, as Sandboxes."""

import asyncio
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from longrein.core.errors import Fault
from longrein.core.sandbox import SandboxLost
from longrein.sandboxes.docker import engine_side
from longrein.sandboxes.docker.client import REQUEST_TIMEOUT, attach, copy_in, docker
from longrein.sandboxes.docker.control import OOM_KILLS, ControlShell
from longrein.sandboxes.docker.isolation import Beside, Isolator
from longrein.sandboxes.docker.programs import DockerProcess, ExecSpec, on_terminal, over_pipes
from longrein.sandboxes.remote import RemoteSandbox, Streams
from longrein.sandboxes.remote.archives import members_of, pack
from longrein.sandboxes.remote.tunnel import Duplex
from longrein.sandboxes.supervisor.pace import Meter
from longrein.system.clock import Clock

_PATH = {"PATH": "/usr/bin:/bin"}
_ENTER = engine_side.command("enter")
_INTERVAL = 0.5
_DISK_FULL = "no space left on device"


@dataclass
class DockerSandbox(RemoteSandbox):
    read_timeout = REQUEST_TIMEOUT

    name: str
    control: ControlShell
    workdir: str
    user: str
    env: Mapping[str, str]
    switch_network: Callable[[bool], Awaitable[None]]
    """Connects the tests' network, or with False the agent's again."""
    start_endpoint: Callable[[], AbstractAsyncContextManager[Duplex]]
    stack: AsyncExitStack
    meter: Meter
    isolator: Isolator
    _testing: bool = False
    _tests: "TestsSandbox | None" = None
    """The container of the latest isolated tests."""
    _marked: set[str] | None = None
    _oom_kills: int = 0
    _oom_kills_before: int = 0

    @property
    def pace(self) -> float:
        return self.control.pace

    @property
    def out_of_memory(self) -> bool:
        return self._oom_kills > self._oom_kills_before or bool(self._tests and self._tests.out_of_memory)

    async def clear(self, paths: Sequence[str], *, make: Sequence[str] = ()) -> None:
        steps = [shlex.join(["rm", "-rf", "--", *paths])] if paths else []
        steps += [shlex.join(["mkdir", "-p", "-m", "777", "--", *make])] if make else []
        done = await self.run(["/bin/sh", "-c", " && ".join(steps)], env=_PATH, user="0", timeout=5 * REQUEST_TIMEOUT)
        if done.status != 0:
            raise SandboxLost(f"the sandbox refused to clear {' '.join(paths)}: {done.output}")

    async def begin_tests(self) -> None:
        await self.poll()
        self._oom_kills_before, self._tests = self._oom_kills, None
        self.meter.ignore_load(await self.control.sample())
        await self._connect(testing=True)

    async def begin_agent(self) -> None:
        await self._connect(testing=False)
        if self._marked is None:
            self._marked = set(await self.changes())

    async def changes(self) -> dict[str, int]:
        """List what has been written since the agent began.

        Docker does not say when a file changed, so one that had changed before the agent began is never listed.
        """
        try:
            lines = (await docker("diff", self.name)).splitlines()
        except Fault as error:
            raise await self.control.classify_failure(str(error)) from error
        written = {line[2:] for line in lines if not line.startswith("D ")}
        return dict.fromkeys(sorted(written - (self._marked or set())), 0)

    @asynccontextmanager
    async def isolate(self, folders: Sequence[str]) -> AsyncIterator["DockerSandbox"]:
        await self._connect(testing=False)
        async with AsyncExitStack() as stack:
            beside = await self._start_beside(stack, folders)
            await self.begin_tests()
            beside.control.pace = self.pace
            self._tests = TestsSandbox(
                name=beside.name,
                control=beside.control,
                workdir=self.workdir,
                user=self.user,
                env={**beside.env, **self.env},
                switch_network=self.switch_network,
                start_endpoint=self.start_endpoint,
                stack=self.stack,
                meter=self.meter,
                isolator=self.isolator,
                _testing=True,
            )
            try:
                yield self._tests
            except SandboxLost:
                await self.poll()  # If the agent's container has ended too, its cause comes first.
                raise

    async def poll(self) -> None:
        self._oom_kills = await self.control.count(OOM_KILLS, 0)

    async def watch_pace(self) -> None:
        """Keep `pace` up to date.

        However many processes there are, polling takes at most a twentieth of the control shell's time.
        """
        pause = _INTERVAL
        try:
            with suppress(Fault, SandboxLost):  # The next request meets it too.
                while True:
                    await asyncio.sleep(pause)
                    began = time.monotonic()
                    sample = await self.control.sample()
                    self.control.pace = self.meter.pace(sample, time.monotonic())
                    if self._tests:
                        self._tests.control.pace = self.pace
                    pause = max(_INTERVAL, 20 * self.pace * (time.monotonic() - began))
        finally:
            self.control.pace = 1.0

    async def _start_beside(self, stack: AsyncExitStack, folders: Sequence[str]) -> Beside:
        """Start the tests' container.

        A left-over process can stop or kill the new container, so a failure is a Fault only if it recurs without.
        """
        try:
            async with Clock(self, 5 * REQUEST_TIMEOUT).timeout():
                return await stack.enter_async_context(self.isolator.open(folders))
        except (Fault, TimeoutError) as error:
            if _DISK_FULL not in str(error).lower():
                await self.isolator.check()
            cause = str(error) or "it takes too long"
            raise await self.control.classify_failure(f"its tests did not start: {cause}") from error

    async def _connect(self, *, testing: bool) -> None:
        if testing == self._testing:
            return
        self._testing = testing
        try:
            await self.switch_network(testing)
        except Fault as error:
            await self.poll()
            if _DISK_FULL in str(error).lower():  # The agent may have filled it.
                raise SandboxLost(f"the sandbox ended: {error}") from error
            raise

    def _start(
        self, argv: Sequence[str], env: Mapping[str, str], user: str | None, streams: Streams
    ) -> AbstractAsyncContextManager[DockerProcess]:
        spec = self._spec(argv, env, user)
        return self._running(on_terminal(spec) if streams == "tty" else over_pipes(spec, apart=streams == "apart"))

    async def _copy_in(self, source: Path, target: str) -> None:
        try:
            await self._unpack(source, target)
        except Fault as error:
            raise await self.control.classify_failure(str(error)) from error

    async def _unpack(self, source: Path, target: str) -> None:
        await copy_in(self.name, source, target)

    @asynccontextmanager
    async def _read_file(self, path: str) -> AsyncIterator[DockerProcess | None]:
        if not await self.control.ask('[ -f "$1" ] && answer=yes', path):
            yield None
            return
        async with self._start(["cat", path], _PATH, "0", "apart") as program:
            yield program

    def _start_endpoint(self) -> AbstractAsyncContextManager[Duplex]:
        return self.start_endpoint()

    async def _with_timeout(self, work: Awaitable[object]) -> None:
        async with Clock(self, REQUEST_TIMEOUT).timeout():
            await work

    def _spec(self, argv: Sequence[str], env: Mapping[str, str] | None, user: str | None) -> ExecSpec:
        return ExecSpec(self.name, argv, {**self.env, **(env or {})}, user or self.user, self.workdir, self.poll)

    @asynccontextmanager
    async def _running(self, start: AbstractAsyncContextManager[DockerProcess]) -> AsyncIterator[DockerProcess]:
        async with AsyncExitStack() as stack:
            try:
                program = await stack.enter_async_context(start)
                started = asyncio.create_task(self._with_timeout(program.started()))
                stack.push_async_callback(self._stop, program, started)
                await asyncio.shield(started)
            except (Fault, TimeoutError) as error:
                raise await self.control.classify_failure(f"it starts no program: {error}") from error
            yield program

    async def _stop(self, program: DockerProcess, started: asyncio.Task[None]) -> None:
        with suppress(Fault, SandboxLost, TimeoutError):
            await started  # Even one that was cancelled at once will run, and only this tells its id.
            if program.running:
                await self.control.kill_tree(program.pid)


class TestsSandbox(DockerSandbox):
    """The container of the isolated tests.

    `docker cp` does not see the mounts that the helper has made here, so files go through a program of ours.
    """

    @asynccontextmanager
    async def _read_file(self, path: str) -> AsyncIterator[DockerProcess | None]:
        async with attach("exec", self.name, *_ENTER, "get", path) as client:
            yield DockerProcess(client, self._spec((), {}, "0"))

    async def _unpack(self, source: Path, target: str) -> None:
        try:
            async with pack(members_of(source, target)) as archive, Clock(self, 15 * REQUEST_TIMEOUT).timeout():
                await docker("exec", "--interactive", self.name, *_ENTER, "put", stdin=archive)
        except TimeoutError:
            raise Fault(f"it did not take {target}") from None

    def _spec(self, argv: Sequence[str], env: Mapping[str, str] | None, user: str | None) -> ExecSpec:
        return replace(super()._spec(argv, env, user), isolated=True)
