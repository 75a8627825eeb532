"""What the trainer and the bridge say to each other. One stream carries many calls at once, in frames.

A call ends with its RESULT, after all the output that its program has written. So where the stream breaks, a call has
no result, and its output cannot pass for whole.
"""

import struct
from enum import IntEnum

HEADER = struct.Struct("!IBI")
"""A call's number, a Kind, and the size of what follows."""
PIECE = 2**16
"""The most data in one frame."""
WINDOW = 8 * PIECE
"""How many bytes of a call may be on their way, so that a slow reader holds up only its own writer."""


class Kind(IntEnum):
    CALL = 0
    """From the trainer: the name of an action and its arguments, in JSON."""
    INPUT = 1
    """This and the next two carry data, or are empty at its end."""
    OUTPUT = 2
    ERRORS = 3
    TAKEN = 4
    """From either side: how many more bytes its reader has taken, in decimal."""
    STOP = 5
    """From the trainer, which is done with the call."""
    RESULT = 6
    """JSON with a `value`, an `error` of this call, a `fault` of the node, or why the sandbox has `ended`."""
    EVENT = 7
    """JSON from a supervisor, for no call."""


def frame(number: int, kind: Kind, data: bytes = b"") -> bytes:
    return HEADER.pack(number, kind, len(data)) + data
