"""Our side of the tunnel from a port inside a sandbox to one address of ours."""

import asyncio
from contextlib import closing, suppress
from typing import Protocol

from longrein.sandboxes.remote.tunnel_endpoint import HEADER


class Duplex(Protocol):
    """The streams of a running `tunnel_endpoint`."""

    @property
    def stdout(self) -> asyncio.StreamReader: ...

    async def write(self, data: bytes) -> None:
        """Write all of the data, with no other write in between."""

    async def failure(self) -> Exception:
        """Return the error for an endpoint that has ended."""


async def forward(endpoint: Duplex, host: str, port: int) -> None:
    """Carry each connection that the endpoint accepts to this host and port."""
    outside: dict[int, asyncio.StreamWriter] = {}

    async def answer(number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                await endpoint.write(HEADER.pack(number, len(data)) + data)
        del outside[number]
        await endpoint.write(HEADER.pack(number, 0))

    newest = 0
    async with asyncio.TaskGroup() as tasks:
        with suppress(asyncio.IncompleteReadError):
            while True:
                number, size = HEADER.unpack(await endpoint.stdout.readexactly(HEADER.size))
                data = await endpoint.stdout.readexactly(size)
                with suppress(OSError):
                    if number > newest:
                        newest = number
                        try:
                            reader, outside[number] = await asyncio.open_connection(host, port)
                        except OSError:
                            await endpoint.write(HEADER.pack(number, 0))
                        else:
                            tasks.create_task(answer(number, reader, outside[number]))
                    elif (writer := outside.get(number)) and data:
                        writer.write(data)
                        await writer.drain()
                    elif writer:
                        writer.write_eof()
