"""Takes away the system calls that a runtime's profile allows only to a container with CAP_SYS_ADMIN.

The sandbox's programs lack that capability, but some of these calls need none, and would open far more of the kernel.
"""

import errno

from longrein.sandboxes.supervisor import linux

# By architecture, the numbers of clone and unshare, and those of bpf, perf_event_open and syslog.
_CALLS = {
    0xC000003E: ((56, 272), (321, 298, 103)),  # x86-64
    0x40000003: ((120, 310), (357, 336, 103)),  # i386
    0xC00000B7: ((220, 97), (280, 241, 116)),  # AArch64
    0x40000028: ((120, 337), (386, 364, 103)),  # Arm
}
_CLONE3 = 435
"""A filter cannot read its flags. The C library uses clone where this call seems not to exist."""
_X32, _NEW_USER = 0x40000000, 0x10000000
_LOAD, _AND, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_FORBID, _UNKNOWN = ((_RETURN, 0, 0, 0x50000 | code) for code in (errno.EPERM, errno.ENOSYS))


def restrict() -> None:
    steps = [(_LOAD, 0, 0, _ARCHITECTURE)]
    for architecture, (with_flags, forbidden) in _CALLS.items():
        block = [(_LOAD, 0, 0, _NUMBER), (_AND, 0, 0, 0xFFFFFFFF ^ _X32), (_IF_EQUAL, 0, 1, _CLONE3), _UNKNOWN]
        for call in forbidden:
            block += [(_IF_EQUAL, 0, 1, call), _FORBID]
        for call in with_flags:
            block += [(_IF_EQUAL, 0, 4, call), (_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_SET, 0, 1, _NEW_USER)]
            block += [_FORBID, _ALLOW]
        steps += [(_IF_EQUAL, 0, len(block) + 1, architecture), *block, _ALLOW]
    linux.filter_system_calls([*steps, _FORBID])
