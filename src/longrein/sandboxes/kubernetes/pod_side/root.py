"""Makes a sandbox of the files that the pod's container `files` holds.

Its programs get a PID namespace below the pod's, so they cannot see or signal the bridge. They count towards the limits
of the container `programs`.
"""

import os
import re
from typing import Any, cast

from longrein.sandboxes.kubernetes.pod_side import HOLDS_THE_FILES
from longrein.sandboxes.supervisor import files, linux, pace, processes, wire
from longrein.sandboxes.supervisor.lifetime import DEVICES, OwningSupervisor

_CGROUP = "/sys/fs/cgroup"
_NOT_FILES = re.compile(r"/(proc|sys|dev(?!/shm$))(/|$)")


class PodLaunch(wire.Launch):
    holder: int
    """The process of the container that holds its files."""
    mounts: dict[str, str]
    """Folders of our own image to show read-only, by their paths inside."""
    volumes: dict[str, str]
    """Folders of ours that it shares with other services, by their paths inside."""
    cpus: int
    """How many cores its quota gives it."""


def find_holder(service: str) -> int:
    command = "".join(f"{word}\0" for word in (*HOLDS_THE_FILES, service)).encode()
    for pid in processes.pids():
        if pace.read(f"/proc/{pid}/cmdline") == command:
            return pid
    raise OSError("the container `files` is not running, or shareProcessNamespace is off")


class PodSupervisor(OwningSupervisor):
    def _start(self, launch: wire.Launch) -> dict[str, object]:
        self._settings = cast(PodLaunch, launch)
        self._before_launch = self._enter
        linux.unshare_processes()
        started = super()._start(launch)
        self._meter = pace.Meter(self._settings["cpus"])
        self._writable = [path for path, options in _mounts() if "rw" in options and not _NOT_FILES.match(path)]
        return started

    def _act(self, action: str, request: Any, descriptors: list[int]) -> list[int]:
        if action != "changes":
            return super()._act(action, request, descriptors)
        # The runtime keeps the layer that takes the writes to itself, so all files are looked at.
        folders = [path for path in dict.fromkeys(self._writable) if os.path.isdir(path)]
        return [wire.as_file(files.written_since(self._began, None, folders))]

    def _enter(self) -> None:
        try:
            _mount_root(self._settings)
        except OSError as error:
            os.write(2, str(error).encode())
            os._exit(1)


def _mount_root(launch: PodLaunch) -> None:
    folders = dict(sorted((launch["mounts"] | launch["volumes"]).items()))
    # Programs that size themselves by their cgroup must see the one that they are in.
    ours = {target: linux.copy_mounts(source) for target, source in {_CGROUP: _CGROUP, **folders}.items()}
    linux.join([os.open(f"/proc/{launch['holder']}/ns/mnt", os.O_RDONLY)])
    linux.unshare_mounts()
    # What the runtime has hidden in /proc, or made read-only, stays so.
    masks = {path: linux.copy_mounts(path) for path, _ in _mounts() if path.startswith("/proc/")}
    linux.mount("proc", "/proc", linux.MS_NOSUID | linux.MS_NODEV)
    linux.mount("tmpfs", "/dev/shm", linux.MS_NOSUID | linux.MS_NODEV)
    for device in DEVICES.intersection(os.listdir("/dev")):  # Only in a user namespace are they mounts already.
        linux.mount(f"/dev/{device}", f"/dev/{device}", linux.MS_BIND)
    for target, tree in {**masks, **ours}.items():
        if target in folders:
            os.makedirs(target, exist_ok=True)
        linux.attach_mounts(tree, os.path.realpath(target))
    for target in launch["mounts"]:
        linux.remount(target, linux.MS_BIND | linux.MS_RDONLY | linux.MS_NODEV)


def _mounts() -> list[tuple[str, list[str]]]:
    """Return each mount's path and options. We may be outside the PID namespace of /proc, so this asks process 1."""
    with open("/proc/self/mounts" if os.path.exists("/proc/self/mounts") else "/proc/1/mounts", "rb") as table:
        rows = [line.split() for line in table]
    unescaped = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), row[1]) for row in rows)
    return [(os.fsdecode(path), os.fsdecode(row[3]).split(",")) for path, row in zip(unescaped, rows, strict=True)]
