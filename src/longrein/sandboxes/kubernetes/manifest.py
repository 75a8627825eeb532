"""A sandbox's pod.

The container `files` has the task's image, and only holds its files, as `files-0` and so on do for other services. The
container `programs` has the image `host`, and runs our bridge and, in those files, the sandbox's programs. The pod has
a user namespace of its own, so the two capabilities with which the bridge makes mounts and a firewall count for nothing
on the node. No program of the sandbox gets them.
"""

from collections.abc import Mapping
from typing import Any

from longrein.core.sandbox import SandboxConfig
from longrein.sandboxes.kubernetes.pod_side import AGENT, HOLDS_THE_FILES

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


def pod_spec(config: SandboxConfig, cpus: float | None, files: Mapping[str, str], programs: str) -> dict[str, Any]:
    """`files` has the image of each service by its id, and `programs` is that container's image."""
    memory, disk = int(config.memory), int(config.disk)
    idle = {"stdin": True, "workingDir": "/", "imagePullPolicy": "IfNotPresent"}
    holder = {
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "resources": {
            "requests": {"cpu": "1m", "memory": "8Mi", "ephemeral-storage": str(min(disk, _REQUESTED_DISK))},
            "limits": {"cpu": "1", "memory": "64Mi", "ephemeral-storage": str(disk)},
        },
    }
    holders: list[dict[str, Any]] = [
        {"name": FILES if id == AGENT else f"{FILES}-{id}", "image": image, "command": [*HOLDS_THE_FILES, id], **holder}
        for id, image in files.items()
    ]
    quota = f"{max(1, round(1000 * (cpus or _REQUESTED_CPUS)))}m"
    limits = {"memory": str(len(files) * memory + _HEADROOM), "ephemeral-storage": str(disk + _FILES_IN_TRANSIT)}
    runner: dict[str, Any] = {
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
        "containers": [container | idle for container in (*holders, runner)],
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
