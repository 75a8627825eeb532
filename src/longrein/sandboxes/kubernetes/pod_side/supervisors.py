"""A supervisor, as the bridge sees it."""

import fcntl
import json
import os
import select
import socket
import sys
import termios
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from longrein.sandboxes.kubernetes.pod_side.calls import Call, NodeFault, in_thread, send
from longrein.sandboxes.kubernetes.pod_side.frames import PIECE, Kind
from longrein.sandboxes.supervisor import wire
from longrein.sandboxes.supervisor.requests import SandboxEnded

_PACE_STEP = 0.05
"""A smaller change of the pace is not worth a message through the API server."""


class Supervisor:
    def __init__(
        self, server: socket.socket, action: str, request: object, descriptors: Sequence[int] = (), quiet: bool = False
    ) -> None:
        """Start one, and wait until it has joined the sandbox. The trainer hears no event of one that is `quiet`."""
        self._is_quiet = quiet
        self._control = _open_channel(server, action, descriptors)
        self._control.sendall(wire.encode(request))
        self._lock = threading.Lock()
        self._unread = b""
        self._pace = 1.0
        self._cause = "its supervisor was killed"
        self._fault: str | None = None
        self._started, self._ended = threading.Event(), threading.Event()
        in_thread(self._listen)
        self._started.wait()
        if self._ended.is_set():
            raise NodeFault(self._fault) if self._fault else OSError(self._cause)

    def close(self) -> None:
        self._control.shutdown(socket.SHUT_WR)
        self._ended.wait()

    def ask(self, action: str, request: object = None, *descriptors: int) -> list[int]:
        with self._request(action, request, descriptors) as channel:
            answer, received = self._reply(channel)
        if "error" in answer:
            raise OSError(answer["error"])
        return received

    def spawn(self, call: Call, spawn: wire.Spawn) -> None:
        """Run a program on the call's streams. Its status is the call's result."""
        with self._request("spawn", spawn, ()) as channel:
            _, (stdin, *outputs) = self._reply(channel)
            try:
                for descriptor in (stdin, *outputs):
                    os.set_blocking(descriptor, False)
                in_thread(_feed, call, stdin)
                self._follow(call, channel, dict(zip(outputs, (Kind.OUTPUT, Kind.ERRORS), strict=False)))
            finally:
                for output in outputs:
                    os.close(output)

    def _follow(self, call: Call, channel: socket.socket, outputs: dict[int, Kind]) -> None:
        ends_with_the_program, is_running = len(outputs) > 1, True
        while is_running or (outputs and not ends_with_the_program and not call.is_stopped):
            ready = _readable(call.stop_signal.fileno(), *outputs, *[channel.fileno()] * is_running)
            if is_running and (call.is_stopped or channel.fileno() in ready):
                if call.is_stopped:
                    channel.shutdown(socket.SHUT_WR)
                status = self._reply(channel)[0]["status"]
                # A service may hold the pipes open, so take what is in them now and do not wait for their end.
                for output, kind in outputs.items():
                    call.write(_read(output, _waiting(output)) or b"", kind, wait=False)
                call.finish(value=status)
                is_running = False
            for output in ready & outputs.keys() if is_running or not ends_with_the_program else ():
                if (data := _read(output, PIECE)) == b"":
                    send(call.number, outputs.pop(output))
                elif data:
                    call.write(data, outputs[output])

    @contextmanager
    def _request(self, action: str, request: object, descriptors: Sequence[int]) -> Iterator[socket.socket]:
        try:
            with _open_channel(self._control, action, descriptors) as channel:
                channel.sendall(wire.encode(request))
                yield channel
        except ConnectionError:
            raise self._end() from None

    def _reply(self, channel: socket.socket) -> tuple[Any, list[int]]:
        answer, descriptors = wire.receive(channel)
        if answer is None:
            raise self._end()
        self._pass_events_on()  # The trainer must know of a kill for memory before it gets the victim's status.
        return answer, descriptors

    def _end(self) -> SandboxEnded:
        self._ended.wait()
        return SandboxEnded(self._cause)

    def _listen(self) -> None:
        while not self._ended.is_set():
            _readable(self._control.fileno())
            self._pass_events_on()

    def _pass_events_on(self) -> None:
        with self._lock, suppress(BlockingIOError):
            data = b""
            with suppress(ConnectionError):
                data = self._control.recv(2**16, socket.MSG_DONTWAIT)
            *lines, self._unread = (self._unread + data).split(b"\n")
            events = {key: value for line in lines for key, value in json.loads(line).items()}
            self._cause, self._fault = events.get("ended", self._cause), events.get("fault", self._fault)
            if "pace" in events and events["pace"] < 1 and abs(events["pace"] / self._pace - 1) < _PACE_STEP:
                del events["pace"]
            self._pace = events.get("pace", self._pace) or 0.01
            if not self._is_quiet and events.keys() & {"pace", "out_of_memory", "shared_network"}:
                send(0, Kind.EVENT, json.dumps(events).encode())
            if "ended" in events or not data:
                self._ended.set()
            self._started.set()


def _open_channel(control: socket.socket, action: str, descriptors: Sequence[int]) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        wire.send(control, action, [theirs.fileno(), *descriptors])
    return ours


def _readable(*descriptors: int) -> set[int]:
    events = select.poll()
    for descriptor in descriptors:
        events.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in events.poll()}


def _waiting(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def _read(pipe: int, size: int) -> bytes | None:
    """Return None if there is nothing yet, and no bytes at the end."""
    try:
        return os.read(pipe, size)
    except BlockingIOError:
        return None
    except OSError:  # A terminal ends with EIO.
        return b""


def _feed(call: Call, pipe: int) -> None:
    """Copy the call's input to a program. What that will not read is dropped."""
    events = select.poll()
    events.register(pipe, select.POLLOUT)
    events.register(call.stop_signal, select.POLLIN)
    while data := call.read(PIECE):
        with suppress(OSError):
            while data and events.poll() and not call.is_stopped:
                with suppress(BlockingIOError):
                    data = data[os.write(pipe, data) :]
    os.close(pipe)
