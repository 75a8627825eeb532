"""The server that forks supervisors."""

import gc
import os
import resource
import signal
import socket
from contextlib import suppress

from longrein.sandboxes.supervisor import wire
from longrein.sandboxes.supervisor.isolation import IsolatingSupervisor
from longrein.sandboxes.supervisor.lifetime import OwningSupervisor


def serve(owner: type[OwningSupervisor] = OwningSupervisor) -> None:
    """Pre-fork server: hand each socket that arrives on standard input to a supervisor, until that input closes."""
    trainer = socket.socket(fileno=0)
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if os.geteuid() == 0:
        with suppress(PermissionError):
            os.setgroups([])
    # A trainer under `nohup` or `&` ignores some signals, and every program in a sandbox would inherit that.
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # subprocess resets these two
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # Or each supervisor's first collection would copy all our pages.
    while _fork_supervisor(trainer, owner):
        pass
    with suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this waits for all of them.


def _fork_supervisor(trainer: socket.socket, owner: type[OwningSupervisor]) -> bool:
    """Fork a supervisor, and wait until it has taken a socket. Return False if no more sockets will come."""
    read_end, write_end = os.pipe()
    try:
        if os.fork() == 0:
            try:
                action, descriptors = wire.receive(trainer)
                os.write(write_end, b"" if descriptors else b"closed")
                trainer.close()
                os.close(write_end)
                if descriptors:
                    supervisor = IsolatingSupervisor if action == "isolate" else owner
                    supervisor(socket.socket(fileno=descriptors[0]), descriptors[1:]).supervise()
            finally:
                os._exit(0)
    except OSError:  # The machine has no process to spare, so the next sandbox does not start.
        descriptors = wire.receive(trainer)[1]
        os.write(write_end, b"" if descriptors else b"closed")
        for descriptor in descriptors:
            os.close(descriptor)
    os.close(write_end)
    with open(read_end, "rb") as updates:
        return not updates.read()
