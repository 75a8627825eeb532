"""A program in a container, over pipes or on a terminal."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from longrein.core.errors import Fault
from longrein.core.sandbox import SandboxLost
from longrein.sandboxes.docker import engine_side
from longrein.sandboxes.docker.client import Client, attach, options

# Docker cannot stop what it has exec'd, so the program first tells its process id. Docker also closes the pipes soon
# after the program ends, which would kill a service that logs to them: such a pipe gets a reader, who waits for
# Docker to take what is left.
_OVER_PIPES = """
exec 3>&STDERR 2>/dev/null; unset LONGREIN_SCRIPT; cd "$1"; shift
(read -r pid _ </proc/self/stat; echo "$pid"; exec "$@" 2>&3 3>&-); status=$?
for ours in 1 3; do
  for theirs in /proc/[0-9]*/fd/*; do
    if [ "${theirs%/fd/*}" != /proc/$$ ] && [ "$theirs" -ef /proc/$$/fd/$ours ]; then
      exec 4</proc/$$/fd/$ours; (sleep 3; exec cat) <&4 >/dev/null 3>&- & break
    fi
  done
done
exit $status
"""
_ON_TERMINAL = 'cd "$0" 2>/dev/null; stty rows 40 cols 160 2>/dev/null; echo $$; exec "$@"'


@dataclass(frozen=True)
class ExecSpec:
    container: str
    argv: Sequence[str]
    env: Mapping[str, str]
    user: str
    workdir: str
    poll: Callable[[], Awaitable[None]]
    """Updates the sandbox's `out_of_memory`, and raises if the container has gone."""
    isolated: bool = False
    """Whether `container` is that of the tests, where a program must first enter the agent's files."""

    def launch(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[Sequence[str], Mapping[str, str], str]:
        """Return the command line, the variables and the user with which Docker is to start this command."""
        if not self.isolated:
            return argv, env, self.user
        marked = {engine_side.VARIABLE_PREFIX + name: value for name, value in env.items()}
        return [*engine_side.command("enter"), "run", self.user, *argv], marked, "0"


@dataclass
class DockerProcess:
    """A running program. One on a terminal goes through the engine's API, at `exec_path`: `docker exec --tty` wants
    a terminal on our side too, and Windows has none."""

    client: Client
    spec: ExecSpec
    exec_path: str | None = None
    pid: int = 0

    @property
    def stdout(self) -> asyncio.StreamReader:
        return self.client.stdout

    @property
    def stderr(self) -> asyncio.StreamReader:
        return self.client.stderr

    @property
    def running(self) -> bool:
        return self.client.process.returncode is None

    async def started(self) -> None:
        line = await self.client.stdout.readline()
        if not line.strip().isdigit():
            raise Fault(line.decode(errors="replace") + await self.client.error_output())
        self.pid = int(line)

    async def write(self, data: bytes) -> None:
        await self.client.write(data)

    async def close_stdin(self) -> None:
        if self.exec_path:
            await self.write(b"\x04")
        else:
            self.client.close_stdin()

    async def read(self) -> bytes:
        data = await self.client.stdout.read(2**20)
        with suppress(SandboxLost):  # A shell may be reporting a command that was killed for memory.
            await self.spec.poll()
        return data

    async def wait(self) -> int:
        try:
            status = await self.client.process.wait()
            if not self.exec_path:
                return status
            while (state := await _call("GET", f"{self.exec_path}/json"))["Running"]:
                await asyncio.sleep(0.1)
            return int(state["ExitCode"])
        finally:
            if not self.running:
                await self.spec.poll()


@asynccontextmanager
async def over_pipes(spec: ExecSpec, *, apart: bool) -> AsyncIterator[DockerProcess]:
    """Start a program through `docker exec`. With `apart`, standard error keeps its own pipe."""
    script = _OVER_PIPES.replace("STDERR", "2" if apart else "1")
    # On the command line, the script's words would match an agent's `pkill -f`.
    shell = ["/bin/sh", "-c", 'eval "$LONGREIN_SCRIPT"', "sh"]
    argv, env, user = spec.launch([*shell, spec.workdir, *spec.argv], {**spec.env, "LONGREIN_SCRIPT": script})
    flags = ["--interactive", f"--user={user}", "--workdir=/", *options("--env", env)]
    async with attach("exec", *flags, spec.container, *argv) as client:
        yield DockerProcess(client, spec)


@asynccontextmanager
async def on_terminal(spec: ExecSpec) -> AsyncIterator[DockerProcess]:
    shell = ["/bin/sh", "-c", _ON_TERMINAL]
    argv, env, user = spec.launch([*shell, spec.workdir, *spec.argv], {"TERM": "xterm", **spec.env})
    created = await _call(
        "POST",
        f"/containers/{spec.container}/exec",
        {
            **dict.fromkeys(["AttachStdin", "AttachStdout", "AttachStderr", "Tty"], True),
            "Cmd": argv,
            "Env": [f"{name}={value}" for name, value in env.items()],
            "User": user,
            "WorkingDir": "/",
            "DetachKeys": "ctrl-^,ctrl-],ctrl-^",  # The default would swallow Ctrl-P.
        },
    )
    path = f"/exec/{created['Id']}"
    async with _request("POST", f"{path}/start", {"Tty": True}) as client:
        yield DockerProcess(client, spec, path)


async def _call(method: str, path: str, body: object = None) -> Any:
    async with _request(method, path, body) as client:
        return json.loads(await client.stdout.read())


@asynccontextmanager
async def _request(method: str, path: str, body: object) -> AsyncIterator[Client]:
    """Yield a connection to the engine, read up to the answer's body. In HTTP/1.0 that body runs to the end."""
    content = b"" if body is None else json.dumps(body).encode()
    headers = f"Host: docker\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    async with attach("system", "dial-stdio") as client:
        await client.write(f"{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n".encode() + content)
        head = b""
        with suppress(asyncio.IncompleteReadError):
            head = await client.stdout.readuntil(b"\r\n\r\n")
        if not head.partition(b" ")[2].startswith(b"2"):
            raise Fault(await client.error_output())
        yield client
