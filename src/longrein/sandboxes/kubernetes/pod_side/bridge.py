"""The actions that the trainer can call in a pod."""

import io
import json
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from longrein.sandboxes.kubernetes.pod_side import AGENT, TESTS, calls, seccomp
from longrein.sandboxes.kubernetes.pod_side.calls import Call
from longrein.sandboxes.kubernetes.pod_side.frames import PIECE
from longrein.sandboxes.kubernetes.pod_side.root import PodSupervisor, find_holder
from longrein.sandboxes.kubernetes.pod_side.supervisors import Supervisor
from longrein.sandboxes.remote.tunnel_endpoint import Endpoint
from longrein.sandboxes.supervisor import firewall, nftables, server, wire

_CLOSED = "closed"
_DNS = ("0.0.0.0/0", 53)
"""Some clusters turn the resolver's address into that of one of its pods before any firewall sees it."""


class Bridge:
    def __init__(self, supervisors: socket.socket) -> None:
        self._server = supervisors
        self._sides: dict[str, Supervisor] = {}
        self._firewall: wire.Firewall | None = None
        self._cores = sorted(os.sched_getaffinity(0))

    def describe(self, call: Call) -> dict[str, object]:
        outside = Path("/proc/self/uid_map").read_text().split()[1]
        return {"machine": os.uname().machine, "own_users": outside != "0"}

    def resolve(self, call: Call, names: list[str]) -> dict[str, list[str]]:
        return firewall.resolve(names)

    def close_network(self, call: Call, rules: wire.Firewall | None, hosts: dict[str, str]) -> None:
        """This comes before any program. `rules` are for when it is opened."""
        try:
            self.connect(call, outbound=False)
        except OSError as error:
            raise OSError(f"its network cannot be closed, which needs nftables in its kernel ({error})") from error
        if rules:
            closed = rules["closed"] if ":" in _api_server() else [*rules["closed"], _api_server()]
            self._firewall = wire.Firewall(open=[_DNS, *rules["open"]], closed=closed)
        with open("/etc/hosts", "a") as shared:
            shared.writelines(f"{address} {name}\n" for name, address in hosts.items())

    def start(self, call: Call, side: str, launch: dict[str, Any], shared: dict[str, tuple[str, bool]]) -> None:
        holder = find_holder(side)
        root = f"/proc/{holder}/root"
        volumes = {target: _volume(name, root + target if fill else None) for target, (name, fill) in shared.items()}
        # Process 1 only reaps orphans, which bash does even while it reads.
        shell = "/bin/bash" if os.path.lexists(f"{root}/bin/bash") else "/bin/sh"
        launcher = wire.Launcher(argv=[shell, "-c", "echo; read _"], env={}, writes=None, in_memory=["/dev/shm"])
        cpus = min(launch["cpus"] or len(self._cores), len(self._cores))
        launch |= {"launcher": launcher, "holder": holder, "volumes": volumes, "cores": self._cores, "cpus": cpus}
        self._sides[side] = Supervisor(self._server, "supervise", {**launch, "files": {}}, quiet=side != AGENT)

    def connect(self, call: Call, outbound: bool) -> None:
        if not outbound:
            firewall.admit_only([nftables.oif(firewall.LOOPBACK)], _CLOSED)
            _check_closed()
            return
        if self._firewall:
            firewall.guard_namespace(self._firewall)
        nftables.delete_table(_CLOSED)

    def ask(self, call: Call, side: str, action: str, request: object = None) -> None:
        self._sides[side].ask(action, request)

    def spawn(self, call: Call, side: str, spawn: wire.Spawn) -> None:
        self._sides[side].spawn(call, spawn)

    def put(self, call: Call, side: str, target: str) -> None:
        """Copy in the member `source` of the archive that is the input."""
        import tarfile  # It is slow to import, and not every sandbox needs it.

        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            archive = stack.enter_context(tarfile.open(fileobj=io.BufferedReader(call), mode="r|"))
            archive.extraction_filter = lambda member, _: member
            archive.extractall(folder, numeric_owner=True)
            if not call.is_stopped:  # An archive that is cut between two members looks whole.
                stack.callback(os.close, source := os.open(f"{folder}/source", os.O_RDONLY))
                self._sides[side].ask("put", target, source)

    def get(self, call: Call, side: str, path: str) -> int:
        """Print a plain file, and return a status as `cat` does."""
        for descriptor in self._sides[side].ask("get", path):
            with open(descriptor, "rb", buffering=0) as file, suppress(OSError):
                while not call.is_stopped and (data := os.read(file.fileno(), PIECE)):
                    call.write(data)
                return 0
        return 1

    def changes(self, call: Call) -> Any:
        with open(self._sides[AGENT].ask("changes")[0], "rb") as file:
            return json.load(file)

    def isolate(self, call: Call, request: dict[str, Any]) -> None:
        with ExitStack() as stack:
            namespaces = self._sides[AGENT].ask("namespaces")
            for namespace in namespaces:
                stack.callback(os.close, namespace)
            self._sides[TESTS] = Supervisor(self._server, "isolate", request | {"cores": self._cores}, namespaces)

    def end_tests(self, call: Call) -> None:
        if tests := self._sides.pop(TESTS, None):
            tests.close()

    def tunnel(self, call: Call) -> None:
        Endpoint(io.BufferedReader(call), cast(BinaryIO, call)).serve()


def _volume(name: str, contents: str | None) -> str:
    """Return the folder of a volume. As under Docker, an empty one gets what the image has at its place."""
    os.makedirs(folder := f"/tmp/volumes/{name}", exist_ok=True)
    if contents and os.path.isdir(contents) and not os.listdir(folder):
        subprocess.run(["cp", "-a", f"{contents}/.", folder], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return folder


def _api_server() -> str:
    return os.environ["KUBERNETES_SERVICE_HOST"]


def _check_closed() -> None:
    """Some kernels of sandboxing runtimes take rules that they do not apply. A packet that ours stop fails to send."""
    family = socket.AF_INET6 if ":" in _api_server() else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe, suppress(PermissionError):
        probe.sendto(b"", (_api_server(), 9))
        raise OSError("a packet has passed the firewall")


def main() -> None:
    seccomp.restrict()
    ours, theirs = socket.socketpair()
    if os.fork() == 0:  # before there are threads
        try:
            ours.close()
            os.dup2(theirs.fileno(), 0)
            os.dup2(2, 1)
            server.serve(PodSupervisor)
        finally:
            os._exit(0)
    theirs.close()
    calls.serve(Bridge(ours))
    os._exit(0)  # The supervisors end the sandbox when their sockets close.
