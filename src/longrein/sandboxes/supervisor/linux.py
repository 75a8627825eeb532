"""The system calls that Python 3.11 lacks."""

import ctypes
import os
import struct
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_setns = _libc.setns
_mount = _libc.mount
_prctl = _libc.prctl
_capset = _libc.capset
_syscall = _libc.syscall
_capget, _unshare = _libc.capget, _libc.unshare
_Capabilities = ctypes.c_uint32 * 6
_CapabilityHeader = ctypes.c_uint32 * 2

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, SYS_CHROOT and SETFCAP: enough
# for apt, pip, useradd and su. Docker gives these too, and MKNOD, NET_RAW and AUDIT_WRITE.
CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 31)
TESTS_ONLY = 29
"""AUDIT_WRITE, which does no harm. The kernel lets no process trace one with a capability that it lacks itself, nor
follow that one's links in /proc to its root, its pipes or its memory."""
LEASE = 28
"""This capability does the job of TESTS_ONLY under Docker, which gives that one to every container."""
NET_ADMIN = 12
MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_REMOUNT = 32
MS_BIND = 4096
_MS_REC = 1 << 14
_MS_PRIVATE = 1 << 18
_CLONE_NEWNS = 1 << 17
_CLONE_NEWPID = 1 << 29
_PR_SET_DUMPABLE = 4
_PR_SET_KEEPCAPS = 8
_PR_SET_SECCOMP, _SECCOMP_FILTER = 22, 2
_PR_CAPBSET_DROP = 24
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2
_CAPABILITY_VERSION_3 = 0x20080522
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_OPEN_TREE = 428
_SYS_MOVE_MOUNT = 429
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4


def namespaces_of(pid: int) -> list[int]:
    """Open a process's namespaces. The user namespace comes first, since it grants the right to enter the others."""
    names = ["user"] if os.readlink(f"/proc/{pid}/ns/user") != os.readlink("/proc/self/ns/user") else []
    return [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in [*names, "ipc", "uts", "net", "pid", "mnt"]]


def join(namespaces: list[int]) -> None:
    """Enter a sandbox's namespaces. From here on, every path is the sandbox's."""
    # An import would now load the sandbox's code into a process that is outside it.
    sys.meta_path.clear()
    for namespace in namespaces:
        _check(_setns(namespace, 0), "setns")


def unshare_mounts() -> None:
    _check(_unshare(_CLONE_NEWNS), "unshare")
    mount("none", "/", _MS_REC | _MS_PRIVATE)


def unshare_processes() -> None:
    """Make our next child the first process of a new PID namespace."""
    _check(_unshare(_CLONE_NEWPID), "unshare")


def mount(source: str, path: str, flags: int, options: str = "") -> None:
    """Mount a file system. `source` is a file system's type, or with MS_BIND a folder."""
    kind = source.encode()
    _check(_mount(kind, path.encode(), kind, ctypes.c_ulong(flags), options.encode()), f"mount {path}")


def pin(folder: str) -> None:
    """Make a folder a mount point, which nobody can rename or remove."""
    mount("none", "/", _MS_PRIVATE)  # Apptainer makes it unbindable.
    mount(folder, folder, MS_BIND | _MS_REC)


def copy_mounts(path: str) -> int:
    """Return a descriptor for a copy of the mounts at and below a path, which can be attached in another namespace."""
    return _check(_syscall(_SYS_OPEN_TREE, _AT_FDCWD, path.encode(), _OPEN_TREE_CLONE | _AT_RECURSIVE), "open_tree")


def attach_mounts(tree: int, path: str) -> None:
    _check(_syscall(_SYS_MOVE_MOUNT, tree, b"", _AT_FDCWD, path.encode(), _MOVE_MOUNT_F_EMPTY_PATH), "move_mount")
    mount("none", path, _MS_REC | _MS_PRIVATE)


def remount(path: str, flags: int, options: str = "") -> None:
    _check(_mount(None, path.encode(), None, ctypes.c_ulong(MS_REMOUNT | flags), options.encode()), f"remount {path}")


def drop_privileges(*, testing: bool = False, own: tuple[int, ...] = ()) -> None:
    """Keep only CAPABILITIES for the programs that we start, and if we are `testing`, TESTS_ONLY. We keep `own` too."""
    passed_on = (*CAPABILITIES, TESTS_ONLY) if testing else CAPABILITIES
    for capability in range(64):
        if capability not in passed_on and _prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(capability), 0, 0, 0):
            if capability > max(CAPABILITIES) and ctypes.get_errno() == 22:  # EINVAL: past this kernel's last one
                break
            _check(-1, "drop a capability")
    header = _CapabilityHeader(_CAPABILITY_VERSION_3, 0)
    held = _Capabilities()
    _check(_capget(header, held), "capget")
    kept = sum(1 << capability for capability in CAPABILITIES) | held[1] & sum(1 << n for n in (TESTS_ONLY, *own))
    _check(_capset(header, _Capabilities(kept, kept, testing << TESTS_ONLY)), "capset")
    _check(_prctl(_PR_SET_KEEPCAPS, ctypes.c_ulong(testing), 0, 0, 0), "prctl")
    # Between fork and exec our children are in the sandbox with our descriptors. This closes their /proc entries.
    _check(_prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0), 0, 0, 0), "prctl")


def make_ambient(capability: int = TESTS_ONLY) -> None:
    """Let the next program keep a capability, though it is not root's."""
    _check(_prctl(*map(ctypes.c_ulong, (_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability, 0, 0))), "prctl")


def switch_user(uid: int, gid: int, groups: list[int], *, keep: int) -> None:
    """Become a user, whose programs hold the capability `keep`."""
    _check(_prctl(_PR_SET_KEEPCAPS, ctypes.c_ulong(1), 0, 0, 0), "prctl")
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)
    header = _CapabilityHeader(_CAPABILITY_VERSION_3, 0)
    held = _Capabilities()
    _check(_capget(header, held), "capget")
    held[2] = 1 << keep  # the inheritable set
    _check(_capset(header, held), "capset")
    make_ambient(keep)


def filter_system_calls(steps: list[tuple[int, int, int, int]]) -> None:
    """Add a seccomp filter for us and all that we start."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _check(_prctl(*map(ctypes.c_ulong, (_PR_SET_SECCOMP, _SECCOMP_FILTER, ctypes.addressof(program), 0, 0))), "seccomp")


def system_call(name: str, number: int, *arguments: int) -> int:
    return _check(_syscall(*map(ctypes.c_long, (number, *arguments))), name)


def kill(process: str, number: int) -> None:
    """Signal a process, if it still exists, by its folder in /proc: we do not share the sandbox's process ids."""
    try:
        folder = os.open(process, os.O_RDONLY)
    except OSError:
        return
    _syscall(_SYS_PIDFD_SEND_SIGNAL, folder, number, None, 0)
    os.close(folder)


def _check(result: int, action: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{action}: {os.strerror(ctypes.get_errno())}")
    return result
