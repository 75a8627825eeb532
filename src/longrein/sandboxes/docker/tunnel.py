"""Carries connections from a port inside a container to one address of ours, whatever the container's network.

A small second container shares the first one's network and nothing else. It listens there, and passes all connections
over its standard streams, so the task's image needs nothing and the engine need not be able to reach us.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress

from longrein.core.errors import Fault
from longrein.sandboxes.docker import tunnel_endpoint
from longrein.sandboxes.docker.client import Client, temporary_container
from longrein.sandboxes.docker.tunnel_endpoint import HEADER
from longrein.system.background import in_background


@asynccontextmanager
async def open_tunnel(name: str, flags: Sequence[str], image: str, host: str, port: int) -> AsyncIterator[int]:
    """Yield the port inside the container. `flags` are for `docker run`, and `image` has Python."""
    program = ["--entrypoint=python3", image, "-c", inspect.getsource(tunnel_endpoint)]
    async with temporary_container(name, *flags, *program) as client:
        if not (line := await client.stdout.readline()).strip().isdigit():
            raise Fault(f"the tunnel did not start; the image for `host` needs python3: {await client.error_output()}")
        async with in_background(_forward(client, host, port)):
            yield int(line)


async def _forward(client: Client, host: str, port: int) -> None:
    outside: dict[int, asyncio.StreamWriter] = {}

    async def answer(number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                await client.write(HEADER.pack(number, len(data)) + data)
        del outside[number]
        await client.write(HEADER.pack(number, 0))

    newest = 0
    async with asyncio.TaskGroup() as tasks:
        with suppress(asyncio.IncompleteReadError):
            while True:
                number, size = HEADER.unpack(await client.stdout.readexactly(HEADER.size))
                data = await client.stdout.readexactly(size)
                with suppress(OSError):
                    if number > newest:
                        newest = number
                        try:
                            reader, outside[number] = await asyncio.open_connection(host, port)
                        except OSError:
                            await client.write(HEADER.pack(number, 0))
                        else:
                            tasks.create_task(answer(number, reader, outside[number]))
                    elif (writer := outside.get(number)) and data:
                        writer.write(data)
                        await writer.drain()
                    elif writer:
                        writer.write_eof()
