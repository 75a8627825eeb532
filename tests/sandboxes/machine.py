"""What the sandbox tests need of the machine, and what they look for on it."""

import asyncio
import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def require_root(purpose):
    if os.geteuid() != 0:
        pytest.skip(f"only root can {purpose}")


def require_slirp():
    require("slirp4netns")
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("this user cannot open /dev/net/tun")


def unique_seconds():
    """An argument for `sleep` by which to find it."""
    return f"600.{secrets.randbelow(10**12)}"


def processes_with(word):
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if word.encode() in command.read_bytes():
                found.append(int(command.parent.name))
    return found


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


@asynccontextmanager
async def echo_server(host):
    """Answers a line with that line. Gives its port."""

    async def answer(reader, writer):
        writer.write(b"heard " + await reader.readline())
        writer.close()

    server = await asyncio.start_server(answer, host, 0, limit=2**24)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


@contextmanager
def own_network(address):
    """Move this thread, and what it starts, to a network that has only a loopback and one more address."""
    if os.environ.get("LONGREIN_TEST_NETWORK") == address:  # root has made it for an ordinary user
        yield
        return
    require("ip")
    require_root("make a network namespace")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as former:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            subprocess.run(["ip", "address", "add", f"{address}/32", "dev", "lo"], check=True)
            yield
        finally:
            assert libc.setns(former.fileno(), CLONE_NEWNET) == 0
