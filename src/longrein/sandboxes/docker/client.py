"""The `docker` command, which knows every way to reach an engine: sockets, named pipes, TLS, SSH and contexts."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from longrein.core.errors import Fault
from longrein.sandboxes.remote.archives import members_of, pack

REQUEST_TIMEOUT = 60
"""The seconds that the engine may take to answer a small request."""


class Client:
    """A running `docker` command."""

    def __init__(self, process: Process) -> None:
        assert process.stdout and process.stderr
        self.process = process
        self.stdout = process.stdout
        self.stderr = process.stderr

    async def write(self, data: bytes) -> None:
        """Write to its standard input. If it has already ended, the data is dropped."""
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(data)
            with suppress(OSError):
                await self.process.stdin.drain()

    def close_stdin(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()

    async def feed(self, data: bytes) -> None:
        await self.write(data)
        self.close_stdin()

    async def error_output(self) -> str:
        """Wait for it to end, and return the end of its output."""
        self.close_stdin()
        return _tail(b"".join(await asyncio.gather(self.stdout.read(), self.stderr.read())))


@asynccontextmanager
async def attach(
    *arguments: str, stdin: IO[bytes] | None = None, env: Mapping[str, str] | None = None
) -> AsyncIterator[Client]:
    """Start the command. Leaving the context kills it."""
    # A group of its own keeps Ctrl-C from it: sandboxes end in order, when their episodes are cancelled.
    try:
        process = await asyncio.create_subprocess_exec(
            "docker",
            *arguments,
            stdin=stdin or PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=env,
            start_new_session=True,
            creationflags=0x200 if sys.platform == "win32" else 0,  # CREATE_NEW_PROCESS_GROUP
        )
    except (OSError, ValueError) as error:
        raise Fault(f"cannot run docker {arguments[0]}: {error}") from error
    client = Client(process)
    try:
        yield client
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)  # Compose and buildx are its children.
        await client.error_output()  # asyncio frees a process only once its pipes have been read to their end.
        await process.wait()


async def docker(
    *arguments: str, stdin: bytes | IO[bytes] = b"", env: Mapping[str, str] | None = None, check: bool = True
) -> str:
    """Run the command, and return its standard output. Raises Fault, with the end of its output, if it fails."""
    data, file = (stdin, None) if isinstance(stdin, bytes) else (None, stdin)
    async with attach(*arguments, stdin=file, env=env) as client:
        stdout, stderr = await client.process.communicate(data)
    if check and client.process.returncode:
        raise Fault(f"docker {arguments[0]} failed: {_tail(stdout + stderr)}")
    return stdout.decode(errors="replace")


@asynccontextmanager
async def temporary_container(name: str, *arguments: str) -> AsyncIterator[Client]:
    """Run a container whose program ends with its input, so that it is gone when we are, however we end."""
    flags = [f"--name={name}", "--interactive", "--rm", "--log-driver=none", "--no-healthcheck", "--user=0"]
    async with attach("run", *flags, *arguments) as client:
        try:
            yield client
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(REQUEST_TIMEOUT):
                    await docker("rm", "--force", "--volumes", name, check=False)
                    await client.error_output()  # One that was not yet made starts, finds no input, and is removed.


async def run_logged(log: Path, *arguments: str, stdin: bytes) -> None:
    """Run a long command, with its output going to a file as it comes."""

    async def copy_stream(stream: asyncio.StreamReader) -> None:
        while data := await stream.read(2**16):
            file.write(data)

    with log.open("wb", buffering=0) as file:
        async with attach(*arguments) as client:
            await asyncio.gather(client.feed(stdin), copy_stream(client.stdout), copy_stream(client.stderr))
            if await client.process.wait():
                lines = [line.strip()[:240] for line in _tail(log.read_bytes()).splitlines() if line.strip()]
                raise Fault(f"{' | '.join(lines[-4:])}; its log is {log}")


def options(flag: str, values: Mapping[str, str]) -> Iterable[str]:
    return (f"{flag}={name}={value}" for name, value in values.items())


def _tail(output: bytes) -> str:
    return output[-2000:].decode(errors="replace").strip()


async def copy_in(container: str, source: Path, target: str) -> None:
    """Copy a file as `target`, or a folder's contents into it. The engine makes the folders above."""
    async with pack(members_of(source, target)) as archive:
        await docker("cp", "-", f"{container}:/", stdin=archive)
