"""The one stream that a sandbox holds open to the bridge in its pod, and the calls that share it."""

import asyncio
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import aiohttp

from longrein.sandboxes.kubernetes.pod_side.frames import HEADER, PIECE, WINDOW, Kind, frame

PING_INTERVAL = 20.0
_MISSED_PINGS = 3
_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
"""Each message of `exec` begins with one of these."""

_SOURCES = ("sandboxes/supervisor/*.py", "sandboxes/kubernetes/pod_side/*.py", "sandboxes/remote/tunnel_endpoint.py")
_LOAD = """import json, os, sys
for name, text in json.loads(sys.stdin.buffer.readline()).items():
    os.makedirs(os.path.dirname(name := "/tmp/code/" + name), exist_ok=True)
    with open(name, "w") as file: file.write(text)
sys.path.insert(0, "/tmp/code")
from longrein.sandboxes.kubernetes.pod_side.bridge import main
main()"""
COMMAND = ("python3", "-B", "-I", "-S", "-X", "utf8", "-c", _LOAD)
"""It reads the bridge's code from its input, so that no image needs it."""


class Call:
    """A running action of the bridge."""

    def __init__(self, number: int, send: Callable[[bytes], None]) -> None:
        self._number, self._send = number, send
        self.stdout, self.stderr = asyncio.StreamReader(PIECE), asyncio.StreamReader(PIECE)
        self.result: asyncio.Future[dict[str, Any] | None] = asyncio.Future()
        """It is None if the stream has broken first."""
        self._streams = {Kind.OUTPUT: _Stream(self.stdout, self), Kind.ERRORS: _Stream(self.stderr, self)}
        self._room = WINDOW
        self._has_room = asyncio.Event()
        self._writing = asyncio.Lock()

    def send(self, kind: Kind, data: bytes = b"") -> None:
        self._send(frame(self._number, kind, data))

    async def write(self, data: bytes) -> None:
        """Write all of the data. If the action ends first, the rest is dropped."""
        async with self._writing:
            for start in range(0, len(data), PIECE):
                while self._room <= 0 and not self.result.done():
                    self._has_room.clear()
                    await self._has_room.wait()
                if self.result.done():
                    return
                self.send(Kind.INPUT, piece := data[start : start + PIECE])
                self._room -= len(piece)

    def receive(self, kind: Kind, data: bytes) -> None:
        if kind in self._streams:
            self._streams[kind].feed(data)
            return
        if kind == Kind.TAKEN:
            self._room += int(data)
        elif not self.result.done():
            self.result.set_result(json.loads(data))
        self._has_room.set()

    def end(self) -> None:
        for kind, data in ((Kind.RESULT, b"null"), (Kind.OUTPUT, b""), (Kind.ERRORS, b"")):
            self.receive(kind, data)


class _Stream(asyncio.ReadTransport):
    """Feeds a reader, and tells the bridge what that has taken."""

    def __init__(self, reader: asyncio.StreamReader, call: Call) -> None:
        self._reader, self._call = reader, call
        self._taken, self._is_paused, self._has_ended = 0, False, False
        reader.set_transport(self)

    def feed(self, data: bytes) -> None:
        self._has_ended |= not data
        if self._has_ended:
            self._reader.feed_eof()
            return
        self._reader.feed_data(data)
        self._taken += len(data)
        self._tell()

    def pause_reading(self) -> None:
        self._is_paused = True

    def resume_reading(self) -> None:
        self._is_paused = False
        self._tell()

    def _tell(self) -> None:
        if not self._is_paused and self._taken >= WINDOW // 4:
            self._call.send(Kind.TAKEN, b"%d" % self._taken)
            self._taken = 0


class Link:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, on_event: Callable[[dict[str, Any]], None]) -> None:
        self.is_broken = False
        self.exit: str | None = None
        """What the bridge has said, if it was its own end that broke the stream."""
        self._socket, self._on_event = socket, on_event
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count(1)
        self._outgoing = asyncio.Queue[bytes]()
        self._outgoing.put_nowait(_code())
        self._unread = bytearray()
        self._errors = b""

    @contextmanager
    def call(self, action: str, /, **arguments: object) -> Iterator[Call]:
        number = next(self._numbers)
        call = self._calls[number] = Call(number, self._send)
        call.send(Kind.CALL, json.dumps([action, arguments]).encode())
        if self.is_broken:
            call.end()
        try:
            yield call
        finally:
            call.send(Kind.STOP)
            self._calls.pop(number).end()

    async def run(self) -> None:
        """Carry the frames until the stream breaks, and then end every call."""
        sending = asyncio.create_task(self._write())
        try:
            with suppress(OSError, aiohttp.ClientError):
                await self._read()
        finally:
            sending.cancel()
            self.is_broken = True
            for call in self._calls.values():
                call.end()

    def _send(self, data: bytes) -> None:
        if not self.is_broken:
            self._outgoing.put_nowait(data)

    async def _write(self) -> None:
        with suppress(OSError, aiohttp.ClientError):
            while True:
                data = await self._outgoing.get()
                while len(data) < PIECE and not self._outgoing.empty():
                    data += self._outgoing.get_nowait()
                await (self._socket.send_bytes(bytes([_STDIN]) + data) if data else self._socket.ping())

    async def _read(self) -> None:
        """A node that has lost its power closes no connection. The pings reach its runtime, so that is noticed."""
        missed = 0
        while missed <= _MISSED_PINGS:
            try:
                message = await self._socket.receive(PING_INTERVAL)
            except TimeoutError:
                missed += 1
                self._send(b"")
                continue
            missed = 0
            if message.type == aiohttp.WSMsgType.BINARY and message.data:
                self._take(message.data[0], message.data[1:])
            elif message.type == aiohttp.WSMsgType.PING:
                await self._socket.pong(message.data)
            elif message.type != aiohttp.WSMsgType.PONG:
                return

    def _take(self, channel: int, data: bytes) -> None:
        if channel == _STDERR:
            self._errors = (self._errors + data)[-1000:]
        elif channel == _STATUS and b"NonZeroExitCode" in data:
            self.exit = self._errors.decode(errors="replace").strip() or json.loads(data)["message"]
        elif channel == _STDOUT:
            self._unread += data
            while len(self._unread) >= HEADER.size:
                number, kind, size = HEADER.unpack_from(self._unread)
                if len(self._unread) < HEADER.size + size:
                    return
                data = bytes(self._unread[HEADER.size : HEADER.size + size])
                del self._unread[: HEADER.size + size]
                if kind == Kind.EVENT:
                    self._on_event(json.loads(data))
                elif number in self._calls:
                    self._calls[number].receive(Kind(kind), data)


async def close(socket: aiohttp.ClientWebSocketResponse) -> None:
    with suppress(TimeoutError):  # A node that is lost takes no goodbye.
        await asyncio.wait_for(socket.close(), 2)


@cache
def _code() -> bytes:
    top = Path(__file__).parents[2]
    files = (file for glob in _SOURCES for file in top.glob(glob))
    texts = {file.relative_to(top.parent).as_posix(): file.read_text(encoding="utf-8") for file in files}
    return json.dumps(texts).encode() + b"\n"
