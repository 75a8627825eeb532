"""The tunnel's endpoint on the sandbox's side. It runs in a container by itself, until its standard input closes.

It prints its port. From then on both ways carry frames: a connection's number, a size, and that many bytes. The first
empty frame of a number opens the connection, and any other says that its sender has no more.
"""

import itertools
import socket
import struct
import sys
import threading
from contextlib import suppress

HEADER = struct.Struct("!II")
_connections: dict[int, socket.socket] = {}
_lock = threading.Lock()
_slots = threading.Semaphore(64)  # Each connection costs the trainer a descriptor.


def _send(number: int, data: bytes) -> None:
    with _lock:
        sys.stdout.buffer.write(HEADER.pack(number, len(data)) + data)
        sys.stdout.buffer.flush()


def _accept(listener: socket.socket) -> None:
    for number in itertools.count(1):
        _slots.acquire()
        _connections[number] = listener.accept()[0]
        _send(number, b"")
        threading.Thread(target=_copy_stream, args=(number, _connections[number]), daemon=True).start()


def _copy_stream(number: int, connection: socket.socket) -> None:
    with suppress(OSError):
        while data := connection.recv(2**16):
            _send(number, data)
    _send(number, b"")


def _main() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    sys.stdout.buffer.write(b"%d\n" % listener.getsockname()[1])
    sys.stdout.buffer.flush()
    threading.Thread(target=_accept, args=(listener,), daemon=True).start()
    while header := sys.stdin.buffer.read(HEADER.size):
        number, size = HEADER.unpack(header)
        with suppress(OSError):
            if size:
                _connections[number].sendall(sys.stdin.buffer.read(size))
            else:
                _slots.release()
                with _connections.pop(number) as connection:
                    connection.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    _main()
