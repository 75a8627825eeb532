"""What a sandbox can do. Nothing here assumes that it shares files with the host."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from longrein.core.settings import PathOrName, Settings

Network = Literal["none", "outbound"]

HOST = "host"
"""The image made of the host's system folders, read-only, with a writable working folder."""

MAX_OUTPUT = 16_000
"""The bytes of a command's output that are kept by default: its start and its end."""


@dataclass(frozen=True)
class Dockerfile:
    """An image to build."""

    path: Path
    context: Path
    args: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None


@dataclass(frozen=True)
class Compose:
    """A task's compose file, for runtimes that run one. Others go by the rest of the Blueprint."""

    path: Path
    service: str
    """The service that the agent acts in."""
    variables: Mapping[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """What the file asks for that only Compose can give, in words, such as "the service db"."""


@dataclass(frozen=True)
class Blueprint:
    """What a task asks of its sandbox. What is left unset comes from the image."""

    image: str | Dockerfile
    workdir: str | None = None
    user: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    """Started in the background, after the entrypoint, as a container's main process would be."""
    compose: Compose | None = None
    build_timeout: float | None = None


@dataclass(frozen=True)
class Completed:
    """A command that has ended."""

    status: int | None
    """None if it was stopped at its time limit."""
    output: str
    """Standard output and standard error as they came, with the middle cut out past the cap."""
    stdout: str = ""
    """Standard output alone, under the same cap, where the two were read apart."""


class Process(Protocol):
    """A running program."""

    async def write(self, data: bytes) -> None: ...

    async def close_stdin(self) -> None: ...

    async def read(self) -> bytes:
        """The next piece of its output, standard error included; empty at the end."""

    async def wait(self) -> int: ...


class Sandbox(Protocol):
    """A disposable root. Its methods raise Fault when the runtime fails, and SandboxLost when it is gone."""

    @property
    def workdir(self) -> str: ...

    @property
    def out_of_memory(self) -> bool:
        """Whether a process was killed for memory since the last `begin_tests`, or since the start."""

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Completed:
        """Run a program in the working folder. A time-out or cancelling stops it; services that it started stay."""

    def spawn(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, user: str | None = None, tty: bool = False
    ) -> AbstractAsyncContextManager[Process]:
        """Start a program, which is stopped on leaving the context."""

    async def put(self, source: Path, target: str) -> None:
        """Copy in a file as `target`, or a folder's contents into `target`, making the folders above it."""

    async def get(self, path: str, *, max_bytes: int) -> bytes | None:
        """A plain file's bytes, or None if there is no such file or it is larger."""

    async def expose(self, host: str, port: int) -> int:
        """Make one outside address reachable inside, whatever the network. Returns its port on 127.0.0.1 there."""

    async def begin_tests(self) -> None:
        """Switch from the agent's network to the tests'."""


class SandboxLost(Exception):
    """The sandbox ended under a running episode. What ran inside may have done it, so this is no Fault."""


class Runtime(Protocol):
    """Starts sandboxes for one job."""

    async def prepare(self, blueprint: Blueprint) -> None:
        """Fetch or build the image unless it is cached. Raises Fault, with the cause, if it cannot run here."""

    def start(self, blueprint: Blueprint) -> AbstractAsyncContextManager[Sandbox]:
        """A fresh sandbox. Leaving the context ends its processes and removes its files."""


class SandboxConfig(Settings, ABC):
    """The `sandbox` section: what all kinds share."""

    kind: str
    images: dict[str, PathOrName] = {}
    """Stand-ins for images: a name or glob, and what to use for it."""

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[Runtime]:
        """Raises JobError, with the fix, if this kind cannot run on this machine."""
