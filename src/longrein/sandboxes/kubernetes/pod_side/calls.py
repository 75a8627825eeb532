"""The bridge's end of the stream. Each call has a thread, and the thread that reads the stream never waits for one."""

import io
import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from longrein.sandboxes.kubernetes.pod_side.frames import HEADER, PIECE, WINDOW, Kind, frame
from longrein.sandboxes.supervisor.requests import SandboxEnded

_sending = threading.Lock()


class NodeFault(Exception):
    """Something has failed that nothing inside the sandbox can have caused."""


def send(number: int, kind: Kind, data: bytes = b"") -> None:
    with _sending:
        sys.stdout.buffer.write(frame(number, kind, data))
        sys.stdout.buffer.flush()


def in_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Call(io.RawIOBase):
    """One call, as a file that reads its input and writes its output."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.stop_signal = io.FileIO(os.eventfd(0), "w")
        """It is readable once the call is stopped."""
        self.is_stopped = False
        self._input = queue.SimpleQueue[bytes]()
        self._unread, self._taken, self._at_end = b"", 0, False
        self._room, self._changed = WINDOW, threading.Condition()
        self._has_result = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread and not self._at_end:
            self._unread = self._input.get()
            self._at_end = not self._unread
            self._taken += len(self._unread)
            if self._taken >= WINDOW // 4:
                send(self.number, Kind.TAKEN, b"%d" % self._taken)
                self._taken = 0
        data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any, kind: Kind = Kind.OUTPUT, *, wait: bool = True) -> int:
        for start in range(0, len(data), PIECE):
            piece = bytes(data[start : start + PIECE])
            with self._changed:
                self._changed.wait_for(lambda: self._room > 0 or self.is_stopped or not wait)
                self._room -= len(piece)
            if not self.is_stopped:
                send(self.number, kind, piece)
        return len(data)

    def finish(self, **result: object) -> None:
        """Send the result, unless that has been done. A program's children may write on after it."""
        if not self._has_result:
            self._has_result = True
            send(self.number, Kind.RESULT, json.dumps(result).encode())

    def receive(self, kind: int, data: bytes) -> None:
        if kind == Kind.INPUT:
            self._input.put(data)
            return
        with self._changed:
            if kind == Kind.TAKEN:
                self._room += int(data)
            else:
                self.is_stopped = True
                self._input.put(b"")
                os.eventfd_write(self.stop_signal.fileno(), 1)
            self._changed.notify_all()


def serve(actions: object) -> None:
    """Answer each call with the method of its name, until the trainer has gone."""
    calls: dict[int, Call] = {}

    def answer(call: Call, action: str, arguments: dict[str, object]) -> None:
        try:
            call.finish(value=getattr(actions, action)(call, **arguments))
        except SandboxEnded as cause:
            call.finish(ended=str(cause))
        except NodeFault as cause:
            call.finish(fault=str(cause))
        except Exception as error:
            call.finish(error=str(error) if isinstance(error, OSError) else repr(error))
        finally:
            call.receive(Kind.STOP, b"")
            del calls[call.number]
            for kind in (Kind.OUTPUT, Kind.ERRORS):
                send(call.number, kind)

    while len(header := sys.stdin.buffer.read(HEADER.size)) == HEADER.size:
        number, kind, size = HEADER.unpack(header)
        data = sys.stdin.buffer.read(size)
        if kind == Kind.CALL:
            calls[number] = Call(number)
            in_thread(answer, calls[number], *json.loads(data))
        else:
            with suppress(KeyError):
                calls[number].receive(kind, data)
