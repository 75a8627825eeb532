"""A pod as a Sandbox: calls to its bridge, and whose doing it is when they fail."""

import asyncio
import math
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from longrein.core.errors import Fault
from longrein.core.sandbox import SandboxConfig, SandboxLost
from longrein.sandboxes.kubernetes.link import Call, Link
from longrein.sandboxes.kubernetes.pod_side import AGENT, TESTS
from longrein.sandboxes.kubernetes.pod_side.frames import PIECE, Kind
from longrein.sandboxes.kubernetes.pods import Pod
from longrein.sandboxes.network import warn_of_shared_network
from longrein.sandboxes.remote import RemoteSandbox, Streams
from longrein.sandboxes.remote.archives import pack
from longrein.sandboxes.supervisor import wire
from longrein.system.clock import Clock

REQUEST_TIMEOUT = 120.0
"""The seconds that the bridge may take to answer, which is longer than it takes to notice a broken stream."""
_FILES_TIMEOUT = 900.0


class Connection:
    """The state of one pod, which its agent's side and its tests' side share."""

    link: Link

    def __init__(self, pod: Pod) -> None:
        self.pod = pod
        self.pace = 1.0
        self.out_of_memory = False
        self._ended: str | None = None

    def note(self, events: Mapping[str, Any]) -> None:
        self.pace = events.get("pace", self.pace)
        self.out_of_memory |= "out_of_memory" in events
        if "shared_network" in events:
            warn_of_shared_network("nodes with Linux 5.14", events["shared_network"])

    async def ask(self, action: str, seconds: float = REQUEST_TIMEOUT, /, **arguments: object) -> Any:
        async with self.call(action, **arguments) as call:
            return await self.result(call, seconds, action)

    @asynccontextmanager
    async def call(self, action: str, /, **arguments: object) -> AsyncIterator[Call]:
        await self.check()
        with self.link.call(action, **arguments) as call:
            yield call

    async def result(self, call: Call, seconds: float | None, action: str) -> Any:
        if not await Clock(self, seconds).wait([call.result]):
            # A supervisor waits for each new program to start, so `kill -STOP -1` inside can hold it for ever.
            self._ended = f"it took no request for {seconds:g} s"
        elif (result := call.result.result()) and "value" in result:
            return result["value"]
        elif result and "error" in result:
            # What ran inside has filled the disk or blocked the path. That must not earn a void episode.
            raise SandboxLost(f"the sandbox refused to {action.replace('_', ' ')}: {result['error']}")
        elif result and "fault" in result:
            raise Fault(f"on the node {self.pod.node}, {result['fault']}")
        elif result:
            self._ended = result["ended"]
        raise await self.loss()

    async def check(self) -> None:
        if self._ended or self.link.is_broken:
            raise await self.loss()

    async def loss(self) -> Exception:
        """Return the error for a sandbox that has gone. It is a Fault only for what nothing inside can bring about."""
        if not self.link.is_broken:
            return self.pod.disruption() or SandboxLost(f"the sandbox ended: {self._ended}")
        ending = await self.pod.ending(self.link.exit)
        self.out_of_memory |= self.pod.ran_out_of_memory
        return ending

    async def fault(self) -> Fault | None:
        """Return what makes the episode void, although it may have gone on to its grade."""
        error = await self.loss() if self.link.is_broken else self.pod.disruption()
        return error if isinstance(error, Fault) else None


@dataclass(frozen=True)
class PodProgram:
    _connection: Connection
    _call: Call
    _tty: bool = False

    @property
    def stdout(self) -> asyncio.StreamReader:
        return self._call.stdout

    @property
    def stderr(self) -> asyncio.StreamReader:
        return self._call.stderr

    async def write(self, data: bytes) -> None:
        await self._call.write(data)

    async def close_stdin(self) -> None:
        if self._tty:
            await self.write(b"\x04")
        else:
            self._call.send(Kind.INPUT)

    async def read(self) -> bytes:
        return await self.stdout.read(2**20)

    async def wait(self) -> int:
        await asyncio.wait([self._call.result])
        return int(await self._connection.result(self._call, None, "run a program"))

    async def failure(self) -> Exception:
        await self.wait()
        return SandboxLost("the sandbox's tunnel has ended")


@dataclass
class PodSandbox(RemoteSandbox):
    connection: Connection
    stack: AsyncExitStack
    config: SandboxConfig
    """The settings, within the task's limits."""
    workdir: str
    user: str | None
    env: Mapping[str, str]
    side: str = AGENT
    _marked: Mapping[str, int] = field(default_factory=dict)
    _pinned: set[str] = field(default_factory=set)

    @property
    def pace(self) -> float:
        return self.connection.pace

    @property
    def out_of_memory(self) -> bool:
        return self.connection.out_of_memory

    async def start(self, mounts: Mapping[str, str], shared: Mapping[str, object], cpus: float | None) -> None:
        limits = {"memory": self.config.memory, "processes": self.config.processes, "disk": self.config.disk}
        launch = {"workdir": self.workdir, "mounts": mounts, "cpus": math.ceil(cpus or 0), **limits}
        await self.connection.ask("start", side=self.side, launch=launch, shared=shared)

    async def poll(self) -> None:
        await self.connection.check()

    async def clear(self, paths: Sequence[str], *, make: Sequence[str] = ()) -> None:
        request = [[posixpath.join(self.workdir, path) for path in group] for group in (paths, make)]
        await self.connection.ask("ask", _FILES_TIMEOUT, side=self.side, action="clear", request=request)

    async def begin_tests(self) -> None:
        await self.connection.ask("ask", side=AGENT, action="begin_tests")
        self.connection.out_of_memory = False
        await self.connection.ask("connect", outbound=self.config.test_network == "outbound")

    async def begin_agent(self) -> None:
        await self.connection.ask("connect", outbound=self.config.network == "outbound")
        self._marked = await self.connection.ask("changes", _FILES_TIMEOUT)

    async def changes(self) -> dict[str, int]:
        written = await self.connection.ask("changes", _FILES_TIMEOUT)
        return {path: stamp for path, stamp in written.items() if self._marked.get(path) != stamp}

    @asynccontextmanager
    async def isolate(self, folders: Sequence[str]) -> AsyncIterator["PodSandbox"]:
        request = wire.Isolation(
            workdir=self.workdir,
            folders=list(folders),
            size=min(self.config.disk, self.config.memory),
            cores=[],
            pin=not self._pinned.issuperset(folders),
            own_network=(self.config.network, self.config.test_network) == ("none", "outbound"),
        )
        self._pinned.update(folders)
        try:
            await self.connection.ask("isolate", request=request)
            await self.begin_tests()
            yield replace(self, side=TESTS)
            await self.connection.ask("ask", side=AGENT, action="check")  # It may have ended meanwhile.
        finally:
            with suppress(Fault, SandboxLost):
                await self.connection.ask("end_tests")

    def _start(
        self, argv: Sequence[str], env: Mapping[str, str], user: str | None, streams: Streams
    ) -> AbstractAsyncContextManager[PodProgram]:
        env = {**self.env, **({"TERM": "xterm"} if streams == "tty" else {}), **env}
        spawn = wire.Spawn(argv=list(argv), env=env, user=user or self.user, streams=streams)
        return self._running("spawn", streams == "tty", side=self.side, spawn=spawn)

    async def _copy_in(self, source: Path, target: str) -> None:
        async with (
            pack([(source.resolve(), "source")]) as archive,
            self.connection.call("put", side=self.side, target=target) as call,
        ):
            while not call.result.done() and (data := archive.read(PIECE)):
                await call.write(data)
            call.send(Kind.INPUT)
            await self.connection.result(call, _FILES_TIMEOUT, f"put {target}")

    def _read_file(self, path: str) -> AbstractAsyncContextManager[PodProgram]:
        return self._running("get", False, side=self.side, path=path)

    def _start_endpoint(self) -> AbstractAsyncContextManager[PodProgram]:
        return self._running("tunnel", False)

    @asynccontextmanager
    async def _running(self, action: str, tty: bool, /, **arguments: object) -> AsyncIterator[PodProgram]:
        async with self.connection.call(action, **arguments) as call:
            try:
                yield PodProgram(self.connection, call, tty)
            finally:
                if not call.result.done():  # Until it has ended it holds its ports and locks.
                    call.send(Kind.STOP)
                    with suppress(Fault, SandboxLost):
                        await self.connection.result(call, REQUEST_TIMEOUT, "stop a program")
