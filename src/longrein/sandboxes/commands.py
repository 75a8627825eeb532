"""What all runtimes share in running commands: time limits, reporting failures, and collecting output."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from longrein.core.errors import Fault
from longrein.core.sandbox import Output


@asynccontextmanager
async def time_limit(seconds: float, key: str, failure: str, *errors: type[Exception]) -> AsyncIterator[None]:
    """Raise a Fault that begins with `failure` after `sandbox.<key>` seconds, or in place of one of `errors`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Fault(f"{failure} within {seconds:g} s (sandbox.{key})") from None
    except errors as error:
        raise Fault(f"{failure}: {error}") from error


async def check_output(*argv: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Run a command and return its output. If it fails, raise Fault with the end of its standard error."""
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=env, start_new_session=True
    )
    try:
        stdout, stderr = await process.communicate()
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        raise Fault(stderr[-600:].decode(errors="replace").strip())
    return stdout.decode(errors="replace")


def in_the_background(argv: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", '"$@" </dev/null >/dev/null 2>&1 &', "main", *argv]


def allow_many_descriptors() -> None:
    """Each sandbox takes several of ours, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


async def copy_output(read: Callable[[], Awaitable[bytes]], *outputs: Output) -> None:
    while data := await read():
        for output in outputs:
            output.add(data)
        await outputs[0].pace()
