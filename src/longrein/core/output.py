"""A command's output, held in bounded memory."""

import asyncio


class Output:
    """Keeps the start and the end of a stream, `cap` bytes in all."""

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._size += len(data)
        room = self._cap // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: max(0, len(self._head) + len(self._tail) - self._cap)]

    async def pace(self) -> None:
        """Give way between reads, and slow a flood down, so that `yes` does not take a core from the trainer."""
        await asyncio.sleep(0.002 if self._size > self._cap + 2**24 else 0)

    def text(self) -> str:
        cut = self._size - len(self._head) - len(self._tail)
        gap = f"\n[... {cut} bytes cut ...]\n".encode() if cut else b""
        return (self._head + gap + self._tail).decode(errors="replace")
