"""A sandbox's pod.

The container `files` has the task's image, and only holds its files. The container `programs` has the image `host`, and
runs our bridge and, in those files, the sandbox's programs. The pod has a user namespace of its own, so the two
capabilities with which the bridge makes mounts and a firewall count for nothing on the node. No program of the sandbox
gets them.
"""

from collections.abc import Mapping
from typing import Any

from longrein.core.sandbox import SandboxConfig
from longrein.sandboxes.kubernetes.pod_side import HOLDS_THE_FILES

FILES, PROGRAMS = "files", "programs"

_FOR_THE_SANDBOX = (
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP", "NET_BIND_SERVICE"),
    *("SYS_CHROOT", "SETFCAP", "AUDIT_WRITE"),
)
_FOR_THE_BRIDGE = ("SYS_ADMIN", "NET_ADMIN")
_HEADROOM = 512 * 2**20
"""At a container's limit the kernel kills all its processes. With this much more, ours can kill only the largest."""
_FILES_IN_TRANSIT = 2 * 2**30
_REQUESTED_DISK = 2**30
_REQUESTED_CPUS = 0.25
"""The share of a task that names no `cpus`. It has no limit."""


def pod_spec(config: SandboxConfig, cpus: float | None, files: str, programs: str) -> dict[str, Any]:
    """`files` and `programs` are the containers' images."""
    memory, disk = int(config.memory), int(config.disk)
    idle = {"stdin": True, "workingDir": "/", "imagePullPolicy": "IfNotPresent"}
    holder = {
        "name": FILES,
        "image": files,
        "command": HOLDS_THE_FILES,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "resources": {
            "requests": {
                "cpu": "1m",
                "memory": "8Mi",
                "ephemeral-storage": str(min(disk, _REQUESTED_DISK)),
            },
            "limits": {"cpu": "1", "memory": "64Mi", "ephemeral-storage": str(disk)},
        },
    }
    quota = f"{max(1, round(1000 * (cpus or _REQUESTED_CPUS)))}m"
    limits = {"memory": str(memory + _HEADROOM), "ephemeral-storage": str(_FILES_IN_TRANSIT)}
    runner = {
        "name": PROGRAMS,
        "image": programs,
        "command": ["/bin/sh", "-c", "read _"],
        "securityContext": {
            "capabilities": {"drop": ["ALL"], "add": [*_FOR_THE_SANDBOX, *_FOR_THE_BRIDGE]},
            "appArmorProfile": {"type": "Unconfined"},  # The runtime's profile forbids every mount.
        },
        "resources": {
            "requests": {"cpu": quota, "memory": str(memory), "ephemeral-storage": "1Mi"},
            "limits": {**limits, **({"cpu": quota} if cpus else {})},
        },
    }
    return {
        "hostname": "sandbox",
        "hostUsers": False,
        "shareProcessNamespace": True,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "securityContext": {"runAsUser": 0, "runAsGroup": 0, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [holder | idle, runner | idle],
    }


def merged(ours: Any, theirs: Any) -> Any:
    """Merge mappings by key, and lists of named things by name. Anything else is replaced, and null removes a key."""
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        both = {**ours, **{key: merged(ours.get(key), value) for key, value in theirs.items()}}
        return {key: value for key, value in both.items() if value is not None}
    if _are_named(ours) and _are_named(theirs):
        return list(merged(*({item["name"]: item for item in items} for items in (ours, theirs))).values())
    return theirs


def _are_named(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, Mapping) and "name" in item for item in items)
