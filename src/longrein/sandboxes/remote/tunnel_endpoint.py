"""The tunnel's endpoint on the sandbox's side. It imports only the standard library, and runs until its input closes.

It prints its port. From then on both ways carry frames: a connection's number, a size, and that many bytes. The first
empty frame of a number opens the connection, and any other says that its sender has no more.
"""

import itertools
import socket
import struct
import sys
import threading
from contextlib import suppress
from typing import BinaryIO

HEADER = struct.Struct("!II")


class Endpoint:
    def __init__(self, source: BinaryIO, sink: BinaryIO) -> None:
        self._source, self._sink = source, sink
        self._connections: dict[int, socket.socket] = {}
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(64)  # Each connection costs the trainer a descriptor.

    def serve(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        self._write(b"%d\n" % listener.getsockname()[1])
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        while header := self._source.read(HEADER.size):
            number, size = HEADER.unpack(header)
            with suppress(OSError):
                if size:
                    self._connections[number].sendall(self._source.read(size))
                else:
                    self._slots.release()
                    with self._connections.pop(number) as connection:
                        connection.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        for number in itertools.count(1):
            self._slots.acquire()
            connection = self._connections[number] = listener.accept()[0]
            self._write(HEADER.pack(number, 0))
            threading.Thread(target=self._copy_stream, args=(number, connection), daemon=True).start()

    def _copy_stream(self, number: int, connection: socket.socket) -> None:
        with suppress(OSError):
            while data := connection.recv(2**16):
                self._write(HEADER.pack(number, len(data)) + data)
        self._write(HEADER.pack(number, 0))

    def _write(self, data: bytes) -> None:
        with self._lock:
            self._sink.write(data)
            self._sink.flush()


if __name__ == "__main__":
    Endpoint(sys.stdin.buffer, sys.stdout.buffer).serve()
