"""The supervisor that starts a sandbox, holds it to its limits and ends it."""

import glob
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from longrein.sandboxes.supervisor import files, firewall, linux, pace, processes, wire
from longrein.sandboxes.supervisor.requests import SandboxEnded, Supervisor

_CLOCK_TICK = 10_000_000
"""A file's times may lag by this many nanoseconds."""

DEVICES = frozenset({"null", "zero", "full", "random", "urandom", "tty"})
INTERVAL = 0.2
_FULL, _MIN_FILLER = 2**20, 16 * 2**20
"""A disk with less room than the first is full, and a sandbox that wrote less than the second has not filled it."""


class OwningSupervisor(Supervisor):
    _launcher: subprocess.Popen[bytes] | None = None
    _before_launch: Callable[[], None] | None = None
    """Runs in the launcher's process."""

    def _start(self, launch: wire.Launch) -> dict[str, object]:
        self._workdir = launch["workdir"]
        self._in_memory = launch["launcher"]["in_memory"]
        self._meter = pace.Meter(len(os.sched_getaffinity(0)))
        self._pace = 1.0
        self._began = time.time_ns() - _CLOCK_TICK
        self._watchdog = Watchdog(launch)
        pid = self._launch(launch["launcher"])
        self._namespaces = linux.namespaces_of(pid)
        linux.join(self._namespaces)
        self._joined = True
        in_memory = f"size={min(launch['disk'], launch['memory'])}"
        for folder in self._in_memory:
            linux.remount(folder, linux.MS_NOSUID | linux.MS_NODEV, in_memory)
        if not self._one_user:
            linux.remount("/", linux.MS_BIND | linux.MS_NODEV)  # Without nosuid, for sudo. It gains only CAPABILITIES.
            # These are the host's own nodes: `chown -R` inside must not reach them. Devices still take writes.
            for device in DEVICES.intersection(os.listdir("/dev")):
                linux.remount(f"/dev/{device}", linux.MS_BIND | linux.MS_NOSUID | linux.MS_RDONLY)
        linux.drop_privileges(own=(linux.NET_ADMIN,))
        os.chmod("/dev/shm", 0o1777)
        os.makedirs(self._workdir, exist_ok=True)
        for path, text in launch["files"].items():
            with open(files.create(path), "wb") as file:
                file.write(text.encode())
        return {"pid": pid}

    def _launch(self, launcher: wire.Launcher) -> int:
        """Run the launcher, and return our id for process 1, which the kernel attaches to the line that it prints."""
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
                    preexec_fn=self._before_launch,
                )
            if self._control in select.select([ours, self._control], [], [])[0]:
                raise SandboxEnded("it was closed")
            line, sender, _, _ = ours.recvmsg(1, socket.CMSG_SPACE(12))
        if not line:
            raise SandboxEnded(self._launcher.communicate()[1].decode(errors="replace").strip()[-1000:])
        return int.from_bytes(sender[0][2][:4], sys.byteorder)

    def _serve(self, timeout: float | None = None) -> None:
        super()._serve(self._watchdog.next_poll - time.monotonic())
        self._watchdog.check_room()
        if time.monotonic() >= self._watchdog.next_poll:
            self._poll()

    def _poll(self) -> None:
        if self._watchdog.poll():
            wire.send(self._control, {"out_of_memory": True})
        before = self._pace
        self._pace = self._meter.pace(pace.sample(processes.pids), time.monotonic())
        if self._pace != before:
            wire.send(self._control, {"pace": self._pace})

    def _act(self, action: str, request: Any, descriptors: list[int]) -> list[int]:
        match action:
            case "begin_tests":
                self._meter.ignore_load(pace.sample(processes.pids))
            case "firewall":
                firewall.guard_namespace(request)
            case "namespaces":
                return [os.dup(namespace) for namespace in self._namespaces]
            case "changes":
                return [wire.as_file(files.written_since(self._began, self._watchdog.writes, self._in_memory))]
        return super()._act(action, request, descriptors)

    def _report(self) -> None:
        if self._launcher and self._launcher.poll() is not None:
            raise SandboxEnded("its first process ended")
        super()._report()

    def _end(self) -> str | None:
        if self._joined:
            linux.kill("/proc/1", signal.SIGKILL)  # The kernel then kills all the others.
        elif self._launcher:
            with suppress(ProcessLookupError):
                os.killpg(self._launcher.pid, signal.SIGKILL)
        return "the disk of sandbox.scratch is full" if self._joined and self._watchdog.disk_was_full else None


class Watchdog:
    """Enforces limits with neither root nor cgroups. They are soft: a sandbox can pass one until the next poll."""

    def __init__(self, launch: wire.Launch) -> None:
        """Call this before joining the sandbox, while the host's paths still hold."""
        self._launch = launch
        writes = launch["launcher"]["writes"]
        self.writes = os.open(writes, os.O_RDONLY) if writes else None
        self._scratch = os.open(launch["scratch"], os.O_RDONLY) if writes else None
        self._sharers = 1
        """The most sandboxes that have been seen on the disk while it was low."""
        self._image_size = self._in_folders()
        self._room = self._free()
        self.disk_was_full = False
        """Whether the disk has been full through no doing of this sandbox."""
        self.next_poll = self._next_walk = time.monotonic() + INTERVAL

    def poll(self) -> bool:
        """Enforce the limits, and say whether a process was killed for memory."""
        table = []
        threads = 0
        for process in processes.table():
            table.append(process)
            threads += process.threads
            if threads > self._launch["processes"]:
                raise SandboxEnded(f"it ran more than {self._launch['processes']} processes (sandbox.processes)")
        self._check_files(table)
        killed = self._check_memory(table)
        self.next_poll = time.monotonic() + INTERVAL
        return killed

    def check_room(self) -> None:
        """End the sandbox if it has filled the disk that all of them share, alone or with others.

        If the sandboxes together have taken half of the room, at least one has taken half of its equal share. Those
        that have are ended, and so scored. A sandbox that took less did not cause the lack of space.
        """
        if self.writes is None or (free := self._free()) > max(_FULL, self._room // 8):
            return
        if free > _FULL and time.monotonic() < self.next_poll:
            return
        self._sharers = max(self._sharers, len(glob.glob(self._launch["sandboxes"], dir_fd=self._scratch)))
        share = self._room // self._sharers if free <= _FULL else self._room
        if self._written(processes.unlinked(processes.table())) > max(_MIN_FILLER, share // 2):
            self.disk_was_full = False
            raise SandboxEnded("it filled the disk of sandbox.scratch")
        # Space that came back while we counted may have been this sandbox's own.
        self.disk_was_full |= max(free, self._free()) <= _FULL

    def _free(self) -> int:
        if self.writes is None:
            return 0
        disk = os.statvfs(self.writes)
        return disk.f_bavail * disk.f_frsize

    def _check_memory(self, table: list[processes.Entry]) -> bool:
        if sum(process.resident for process in table) <= self._launch["memory"]:
            return False
        sizes = sorted((processes.own_memory(process), process.pid) for process in table if process.pid != 1)
        excess = sum(size for size, _ in sizes) - self._launch["memory"]
        killed = excess > 0
        while excess > 0:
            size, largest = sizes.pop()
            linux.kill(f"/proc/{largest}", signal.SIGKILL)
            excess -= size
        return killed

    def _check_files(self, table: list[processes.Entry]) -> None:
        began = time.monotonic()
        if began < self._next_walk:
            return
        unlinked = processes.unlinked(table)
        if self._written(unlinked) > self._launch["disk"]:
            raise SandboxEnded(f"it wrote more than {self._launch['disk'] >> 20} MiB (sandbox.disk)")
        if unlinked.memory > self._launch["memory"]:
            raise SandboxEnded(
                f"it held more than {self._launch['memory'] >> 20} MiB of shared memory (sandbox.memory)"
            )
        # However many files there are, counting them takes at most a fiftieth of the time.
        self._next_walk = began + 50 * (time.monotonic() - began)

    def _written(self, unlinked: processes.UnlinkedBytes) -> int:
        return 0 if self.writes is None else self._in_folders() - self._image_size + unlinked.disk

    def _in_folders(self) -> int:
        if self.writes is None:
            return 0
        blocks = {}
        with suppress(OSError):  # The sandbox is changing the tree as we walk it.
            for _, folders, names, parent in os.fwalk(dir_fd=self.writes):
                for name in folders + names:
                    with suppress(OSError):
                        status = os.stat(name, dir_fd=parent, follow_symlinks=False)
                        blocks[status.st_ino] = status.st_blocks
        return 512 * sum(blocks.values())
