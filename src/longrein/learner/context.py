"""The keys and values of a run's outside ancestors, and the gradient that later runs have left on them.

Shapes are written with K for key heads, and D for a head's size. A leading 2 is for keys and values.
"""

import torch
from torch import Tensor


class Context:
    """It holds one path, so a token's place is its position. A layer's part is read only while that layer runs."""

    def __init__(self, capacity: int, home: torch.device) -> None:
        """`home` is where it waits, which may be the host's memory."""
        self._capacity, self._home = capacity, home
        self._stored: dict[int, Tensor] = {}
        """[capacity, 2, K, D] by layer. Positions come first, so that a prefix is one block to copy."""
        self._owed: dict[int, Tensor] = {}
        """The same shape, in fp32."""

    def store(self, layer: int, start: int, own: Tensor) -> None:
        """`own` [2, K, n, D] belongs to the positions from `start` on."""
        self._write(self._stored, layer, start, own)

    def joined(self, layer: int, length: int, own: Tensor) -> Tensor:
        """The first `length` positions, with `own` after them: [2, K, length + n, D]."""
        return torch.cat([_read(self._stored[layer], length, own.device), own], 2) if length else own

    def settle(self, layer: int, length: int, onward: Tensor, gradient: Tensor) -> Tensor:
        """Add what is owed to a gradient in the shape of `joined`. Keep the context's part, and give the run's.

        `onward` says where in `gradient` each position of the later run's context lies.
        """
        if len(onward):
            gradient.index_add_(2, onward, _read(self._owed[layer], len(onward), gradient.device))
        self._write(self._owed, layer, 0, gradient[:, :, :length])
        return gradient[:, :, length:]

    def _write(self, buffers: dict[int, Tensor], layer: int, start: int, part: Tensor) -> None:
        part = part.permute(2, 0, 1, 3)
        if layer not in buffers:
            buffers[layer] = part.new_empty(self._capacity, *part.shape[1:], device=self._home)
        buffers[layer][start : start + len(part)].copy_(part)


def _read(buffer: Tensor, length: int, device: torch.device) -> Tensor:
    return buffer[:length].to(device).permute(1, 2, 0, 3)
