"""Carries connections from a port inside a sandbox to one address outside."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

MAX_CONNECTIONS = 64
"""Each costs the trainer two descriptors, so one sandbox must not open them without end."""


@asynccontextmanager
async def relay(listener: socket.socket, host: str, port: int) -> AsyncIterator[None]:
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(connections) >= MAX_CONNECTIONS:
            writer.close()
            return
        connection = asyncio.create_task(_connect(reader, writer, host, port))
        connections.add(connection)
        connection.add_done_callback(connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    with closing(await asyncio.start_server(accept, sock=listener, start_serving=False)) as server:
        try:
            await server.start_serving()
            yield
        finally:
            for connection in connections:
                connection.cancel()
            await asyncio.gather(*connections, return_exceptions=True)


async def _connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, host: str, port: int) -> None:
    with suppress(OSError):
        outer_reader, outer_writer = await asyncio.open_connection(host, port)
        with closing(outer_writer):
            await asyncio.gather(_copy_stream(reader, outer_writer), _copy_stream(outer_reader, writer))


async def _copy_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.close()
