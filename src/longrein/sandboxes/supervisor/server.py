"""The server that forks supervisors, and a supervisor's life."""

import gc
import os
import resource
import select
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from longrein.sandboxes.supervisor import files, linux, pace, processes, wire
from longrein.sandboxes.supervisor.program import Program
from longrein.sandboxes.supervisor.watchdog import SandboxEnded, Watchdog


def serve() -> None:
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
    while _fork_supervisor(trainer):
        pass
    with suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this waits for all of them.


def _fork_supervisor(trainer: socket.socket) -> bool:
    """Fork a supervisor, and wait until it has taken a socket. Return False if no more sockets will come."""
    read_end, write_end = os.pipe()
    try:
        if os.fork() == 0:
            try:
                supervisor, descriptors = Supervisor(), wire.receive(trainer)[1]
                os.write(write_end, b"" if descriptors else b"closed")
                trainer.close()
                os.close(write_end)
                for descriptor in descriptors:
                    supervisor.supervise(socket.socket(fileno=descriptor))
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


class Supervisor:
    def __init__(self) -> None:
        self._events = selectors.PollSelector()
        self._running: dict[socket.socket, Program] = {}
        self._one_user = os.geteuid() != 0
        self._host_proc = os.open("/proc", os.O_RDONLY)
        self._launcher: subprocess.Popen[bytes] | None = None
        self._joined = False
        self._meter, self._pace = pace.Meter(len(os.sched_getaffinity(0))), 1.0
        os.setsid()  # The scheduler shares the CPUs out by session, and all supervisors would otherwise have one share.
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._on(woken, partial(self._reap, woken))
        # Should the machine run out of memory between two polls, the kernel takes a sandbox before the trainer.
        with suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score:
            score.write(b"1000")

    def supervise(self, control: socket.socket) -> None:
        """Start the sandbox and serve it. The last message says why it ended, once nothing of it runs."""
        self._control = control
        try:
            self._start(wire.receive(self._control)[0])
            while True:
                for key, _ in self._events.select(self._watchdog.next_poll - time.monotonic()):
                    key.data()
                self._watchdog.check_room()
                if time.monotonic() >= self._watchdog.next_poll:
                    self._poll()
        except Exception as error:
            cause = str(error) if isinstance(error, SandboxEnded | OSError) else repr(error)
        self._end()
        disk_was_full = self._joined and self._watchdog.disk_was_full
        wire.send(
            self._control, {"ended": cause, "fault": "the disk of sandbox.scratch is full" if disk_was_full else None}
        )

    def _poll(self) -> None:
        if self._watchdog.poll():
            wire.send(self._control, {"out_of_memory": True})
        before, self._pace = self._pace, self._meter.pace(pace.sample(processes.pids), time.monotonic())
        if self._pace != before:
            wire.send(self._control, {"pace": self._pace})

    def _start(self, launch: wire.Launch) -> None:
        self._workdir = launch["workdir"]
        self._watchdog = Watchdog(launch)
        pid = self._launch(launch["launcher"])
        linux.join(pid)
        self._joined = True
        in_memory = f"size={min(launch['disk'], launch['memory'])}"
        for folder in launch["launcher"]["in_memory"]:
            linux.remount(folder, linux.MS_NOSUID | linux.MS_NODEV, in_memory)
        if not self._one_user:
            linux.remount("/", linux.MS_BIND | linux.MS_NODEV)  # Without nosuid, for sudo. It gains only CAPABILITIES.
            # These are the host's own nodes: `chown -R` inside must not reach them. Devices still take writes.
            for device in {"null", "zero", "full", "random", "urandom", "tty"}.intersection(os.listdir("/dev")):
                linux.remount(f"/dev/{device}", linux.MS_BIND | linux.MS_NOSUID | linux.MS_RDONLY)
        linux.drop_privileges()
        os.chmod("/dev/shm", 0o1777)
        os.makedirs(self._workdir, exist_ok=True)
        for path, text in launch["files"].items():
            with open(files.create(path), "wb") as file:
                file.write(text.encode())

        self._on(self._control, self._answer)
        wire.send(self._control, {"pid": pid})

    def _launch(self, launcher: wire.Launcher) -> int:
        """Returns our id for the sandbox's process 1, which the kernel attaches to the line that it prints."""
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        with ours:
            with theirs:
                pipe = subprocess.PIPE
                self._launcher = subprocess.Popen(
                    launcher["argv"],
                    stdin=pipe,
                    stdout=theirs.fileno(),
                    stderr=pipe,
                    env=launcher["env"],
                    bufsize=0,
                    start_new_session=True,
                )
            if self._control in select.select([ours, self._control], [], [])[0]:
                raise SandboxEnded("it was closed")
            line, sender, _, _ = ours.recvmsg(1, socket.CMSG_SPACE(12))
        if not line:
            raise SandboxEnded(self._launcher.communicate()[1].decode(errors="replace").strip()[-1000:])
        return int.from_bytes(sender[0][2][:4], sys.byteorder)

    def _end(self) -> None:
        if self._joined:
            linux.kill("/proc/1", signal.SIGKILL)  # The kernel then kills all the others.
        elif self._launcher:
            with suppress(ProcessLookupError):
                os.killpg(self._launcher.pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                os.wait()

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
        if action == "begin_tests":
            self._meter.ignore_load(pace.sample(processes.pids))
        opened: list[int] = []
        with channel, suppress(BrokenPipeError):
            try:
                opened = _act(action, request, descriptors[1:]) if request else []
                wire.send(channel, {}, opened)
            except (OSError, ValueError, RecursionError) as error:
                wire.send(channel, {"error": str(error)})
        for descriptor in descriptors[1:] + opened:
            os.close(descriptor)

    def _spawn(self, channel: socket.socket, spawn: wire.Spawn) -> None:
        program = self._running[channel] = Program(spawn, self._workdir, one_user=self._one_user)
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
        if self._launcher and self._launcher.poll() is not None:
            raise SandboxEnded("its first process ended")
        self._report()

    def _report(self) -> None:
        for channel, program in list(self._running.items()):
            if (status := program.status()) is not None:
                del self._running[channel]
                with suppress(BrokenPipeError):
                    wire.send(channel, {"status": status})


def _act(action: str, request: Any, descriptors: list[int]) -> list[int]:
    """Do what is done at once, and return the descriptors that answer it."""
    match action:
        case "put":
            files.copy_in(descriptors[0], request)
        case "clear":
            files.clear(*request)
        case "get" if (file := files.open_plain(request)) is not None:
            return [file]
        case "listen":
            return [socket.create_server((request, 0)).detach()]
    return []
