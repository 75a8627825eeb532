"""The system calls that Python 3.11 lacks."""

import ctypes
import os
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_setns, _mount, _prctl, _capset, _syscall = _libc.setns, _libc.mount, _libc.prctl, _libc.capset, _libc.syscall
_Capabilities = ctypes.c_uint32 * 6
_CapabilityHeader = ctypes.c_uint32 * 2

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, SYS_CHROOT and SETFCAP: enough
# for apt, pip, useradd and su. Docker gives these too, and MKNOD, NET_RAW and AUDIT_WRITE.
CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 31)
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_REMOUNT, MS_BIND = 1, 2, 4, 32, 4096
_PR_SET_DUMPABLE, _PR_CAPBSET_DROP = 4, 24
_CAPABILITY_VERSION_3 = 0x20080522
_SYS_PIDFD_SEND_SIGNAL = 424


def join(pid: int) -> None:
    """Enter a process's namespaces. From here on, every path is the sandbox's."""
    # The user namespace comes first, since it grants the right to enter the others.
    names = ["user"] if os.readlink(f"/proc/{pid}/ns/user") != os.readlink("/proc/self/ns/user") else []
    namespaces = [
        os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in [*names, "ipc", "uts", "net", "pid", "mnt"]
    ]
    # An import would now load the sandbox's code into a process that is outside it.
    sys.meta_path.clear()
    for namespace in namespaces:
        _check(_setns(namespace, 0), "setns")
        os.close(namespace)


def remount(path: str, flags: int, options: str = "") -> None:
    _check(_mount(None, path.encode(), None, ctypes.c_ulong(MS_REMOUNT | flags), options.encode()), f"remount {path}")


def drop_privileges() -> None:
    """Keep only CAPABILITIES, for us and for all that we start."""
    for capability in range(64):
        if capability not in CAPABILITIES and _prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(capability), 0, 0, 0):
            if capability > max(CAPABILITIES) and ctypes.get_errno() == 22:  # EINVAL: past this kernel's last one
                break
            _check(-1, "drop a capability")
    kept = sum(1 << capability for capability in CAPABILITIES)
    _check(_capset(_CapabilityHeader(_CAPABILITY_VERSION_3, 0), _Capabilities(kept, kept)), "capset")
    # Between fork and exec our children are in the sandbox with our descriptors. This closes their /proc entries.
    _check(_prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0), 0, 0, 0), "prctl")


def kill(process: str, number: int) -> None:
    """Signal a process, if it still exists, by its folder in /proc: we do not share the sandbox's process ids."""
    try:
        folder = os.open(process, os.O_RDONLY)
    except OSError:
        return
    _syscall(_SYS_PIDFD_SEND_SIGNAL, folder, number, None, 0)
    os.close(folder)


def _check(result: int, action: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{action}: {os.strerror(ctypes.get_errno())}")
