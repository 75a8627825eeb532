"""How a supervisor answers the trainer's requests."""

import os
import selectors
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from longrein.sandboxes.supervisor import files, wire
from longrein.sandboxes.supervisor.program import Program
from longrein.sandboxes.supervisor.watchdog import SandboxEnded


class Supervisor(ABC):
    _workdir: str
    _before_exec: Callable[[], None] | None = None
    """Runs in each new program that is not root's."""

    def __init__(self, control: socket.socket, namespaces: list[int]) -> None:
        self._control, self._namespaces = control, namespaces
        self._events = selectors.PollSelector()
        self._running: dict[socket.socket, Program] = {}
        self._one_user = os.geteuid() != 0
        self._host_proc = os.open("/proc", os.O_RDONLY)
        self._joined = False
        os.setsid()  # The scheduler shares the CPUs out by session, and all supervisors would otherwise have one share.
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.siginterrupt(signal.SIGCHLD, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._on(woken, partial(self._reap, woken))
        # Should the machine run out of memory between two polls, the kernel takes a sandbox before the trainer.
        with suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score:
            score.write(b"1000")

    def supervise(self) -> None:
        """Start and serve. The last message says why it ended, once nothing that it started runs."""
        try:
            request = wire.receive(self._control)[0]
            os.sched_setaffinity(0, request["cores"])
            started = self._start(request)
            self._on(self._control, self._answer)
            wire.send(self._control, started)
            while True:
                self._serve()
        except Exception as error:
            cause = str(error) if isinstance(error, SandboxEnded | OSError) else repr(error)
        fault = self._end()
        with suppress(ChildProcessError):
            while True:
                os.wait()
        wire.send(self._control, {"ended": cause, "fault": fault})

    @abstractmethod
    def _start(self, request: Any) -> dict[str, object]:
        """Join the sandbox, and return the first message."""

    @abstractmethod
    def _end(self) -> str | None:
        """Kill its programs. Return what has gone wrong, if nothing inside can have caused it."""

    def _serve(self, timeout: float | None = None) -> None:
        for key, _ in self._events.select(timeout):
            key.data()

    def _on(self, readable: int | socket.socket, act: Callable[[], None]) -> None:
        self._events.register(readable, selectors.EVENT_READ, act)

    def _answer(self) -> None:
        action, descriptors = wire.receive(self._control)
        if action is None:
            raise SandboxEnded("it was closed")
        channel = socket.socket(fileno=descriptors[0])
        request = wire.receive(channel)[0]
        if action == "spawn" and request:
            self._spawn(channel, request)
            return
        opened: list[int] = []
        with channel, suppress(BrokenPipeError):
            try:
                opened = self._act(action, request, descriptors[1:])
                wire.send(channel, {}, opened)
            except (OSError, ValueError, RecursionError) as error:
                wire.send(channel, {"error": str(error)})
        for descriptor in descriptors[1:] + opened:
            os.close(descriptor)

    def _act(self, action: str, request: Any, descriptors: list[int]) -> list[int]:
        """Do what is done at once, and return the descriptors that answer it."""
        match request and action:
            case "put":
                files.copy_in(descriptors[0], request)
            case "clear":
                files.clear(*request)
            case "get" if (file := files.open_plain(request)) is not None:
                return [file]
            case "listen":
                return [socket.create_server((request, 0)).detach()]
        return []

    def _spawn(self, channel: socket.socket, spawn: wire.Spawn) -> None:
        program = self._running[channel] = Program(spawn, self._workdir, self._before_exec, one_user=self._one_user)
        with suppress(BrokenPipeError):
            wire.send(channel, {}, [program.input, *program.outputs])
        os.close(program.input)
        self._on(channel, partial(self._release, channel, program))
        self._report()

    def _release(self, channel: socket.socket, program: Program) -> None:
        """The trainer is done with a program."""
        self._events.unregister(channel)
        program.stop(self._host_proc)
        for output in program.outputs:
            if program.tty:
                os.close(output)
            else:
                self._on(output, partial(self._discard, output))

    def _discard(self, output: int) -> None:
        """A service may have inherited the pipe. Unread it would block the service, and closed it would kill it."""
        with suppress(BlockingIOError):
            if not os.read(output, 2**16):
                self._events.unregister(output)
                os.close(output)

    def _reap(self, woken: int) -> None:
        os.read(woken, 4096)
        self._report()

    def _report(self) -> None:
        for channel, program in list(self._running.items()):
            if (status := program.status()) is not None:
                del self._running[channel]
                with suppress(BrokenPipeError):
                    wire.send(channel, {"status": status})
