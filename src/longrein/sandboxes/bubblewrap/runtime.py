"""Starts bubblewrap sandboxes for one job."""

import asyncio
import itertools
import logging
import os
import resource
import shutil
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import longrein
from longrein.core.errors import Fault, JobError
from longrein.core.sandbox import HOST, Blueprint, Network, Passed, SandboxConfig, SandboxLost
from longrein.sandboxes.bubblewrap.pipes import hand_over
from longrein.sandboxes.bubblewrap.sandbox import BubblewrapSandbox, Defaults
from longrein.sandboxes.images import Image, Images, host
from longrein.sandboxes.keeper.wire import Launch
from longrein.sandboxes.outbound import RESOLV_CONF, require_outbound
from longrein.sandboxes.scratch import open_scratch, remove

log = logging.getLogger(__name__)

_ISOLATION = (
    "--unshare-pid --unshare-ipc --unshare-uts --unshare-net --hostname sandbox --as-pid-1 --die-with-parent "
    "--new-session --cap-drop ALL --proc /proc --dev /dev --chdir /"
)
_NETWORK_FILES = {
    "/etc/hostname": "sandbox\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 ip6-localhost ip6-loopback\n",
    "/etc/resolv.conf": RESOLV_CONF,
}
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


class BubblewrapRuntime:
    def __init__(self, config: SandboxConfig, bwrap: str, scratch: Path, keepers: socket.socket) -> None:
        self._config, self._bwrap, self._scratch, self._keepers = config, bwrap, scratch, keepers
        self._images = Images(config, scratch)
        self._passed = config.passed()
        self._system_mounts = _system_mounts()
        self._host_mounts = [*_host_root(scratch / "host", self._passed), *self._system_mounts]
        self._numbers = itertools.count()
        self._overlays: asyncio.Task[bool] | None = None

    async def prepare(self, blueprint: Blueprint) -> None:
        await self._image(blueprint)

    @asynccontextmanager
    async def start(self, blueprint: Blueprint) -> AsyncIterator[BubblewrapSandbox]:
        image = await self._image(blueprint)
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(self._config.start_timeout):
                    sandbox = await self._start(stack, image, self._config.network_for_tests(blueprint))
            except TimeoutError:
                limit = self._config.start_timeout
                raise Fault(f"the sandbox did not start within {limit:g} s (sandbox.start_timeout)") from None
            except (OSError, SandboxLost) as error:
                raise Fault(f"the sandbox did not start: {error}") from error
            yield sandbox

    async def _image(self, blueprint: Blueprint) -> Image:
        if blueprint.compose and blueprint.compose.needs:
            needs = ", ".join(blueprint.compose.needs)
            raise Fault(f"it needs {needs}, which bubblewrap cannot give; sandbox.kind=docker would run it")
        if "outbound" in (self._config.network, self._config.network_for_tests(blueprint)):
            require_outbound()
        image = await self._images.get(blueprint)
        if os.geteuid() != 0 and (image.user or "0").partition(":")[0] not in ("0", "root"):
            raise Fault(
                f"it runs as the user {image.user}, and bubblewrap has several users only when root runs it; "
                "sandbox.kind=docker would run it"
            )
        return image

    async def _start(self, stack: AsyncExitStack, image: Image, test_network: Network) -> BubblewrapSandbox:
        mounts, writes = self._host_mounts, None
        if image.root:
            folder = self._scratch / str(next(self._numbers))
            stack.push_async_callback(remove, folder)
            mounts, writes = await self._writable(image.root, folder)
            mounts += self._system_mounts if image.on_host else []
        # The first process only reaps orphans. bash does that even while it reads; not every sh does.
        shell = "/bin/bash" if image.on_host or os.path.lexists(f"{image.root}/bin/bash") else "/bin/sh"
        as_root = [] if os.geteuid() == 0 else ["--unshare-user", "--uid", "0", "--gid", "0"]
        launch = Launch(
            argv=[self._bwrap, *mounts, *as_root, *_ISOLATION.split(), shell, "-c", "echo; read _"],
            files=_NETWORK_FILES if image.root else {},
            workdir=image.workdir,
            memory=self._config.memory,
            processes=self._config.processes,
            disk=self._config.disk,
            writes=str(writes) if writes else None,
        )
        control = stack.enter_context(await hand_over(self._keepers, "keep"))
        defaults = Defaults(image.workdir, image.user, {**image.env, **self._passed.env})
        sandbox = BubblewrapSandbox(control, defaults, test_network)
        stack.push_async_callback(sandbox.close)
        await sandbox.start(launch, self._config.network)
        for target, source in self._passed.files.items() if image.root else ():
            await sandbox.put(source, target)
        if image.main:
            await sandbox.run(["/bin/sh", "-c", '"$@" </dev/null >/dev/null 2>&1 &', "main", *image.main])
        return sandbox

    async def _writable(self, root: Path, folder: Path) -> tuple[list[str], Path]:
        """bwrap's options for a private, writable view of a root folder, and where its writes go."""
        self._overlays = self._overlays or asyncio.create_task(self._try_overlay())
        cpus = ["--ro-bind-try", "/sys/devices/system/cpu", "/sys/devices/system/cpu"]
        if await asyncio.shield(self._overlays):
            return [*_overlay(root, folder, "/"), *cpus], folder / "upper"
        folder.mkdir()
        copy = await asyncio.create_subprocess_exec(
            "cp", "-a", "--reflink=auto", f"{root}/.", folder / "root", stderr=subprocess.PIPE
        )
        try:
            _, complaint = await copy.communicate()
        finally:
            if copy.returncode is None:
                copy.kill()
                await copy.wait()
        if copy.returncode:
            raise Fault(f"cannot copy the image: {complaint.decode(errors='replace')[-300:]}")
        return ["--bind", str(folder / "root"), "/", *cpus], folder / "root"

    async def _try_overlay(self) -> bool:
        overlay = _overlay(self._scratch / "host", self._scratch / "probe", "/probe")
        argv = [self._bwrap, *self._host_mounts, *overlay, "/bin/sh", "-c", ":"]
        probe = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True)
        if probe.returncode:
            log.warning(
                "Each sandbox copies its image, which is slow. Overlays need bubblewrap 0.11, and a sandbox.scratch on "
                "a local disk (%s)",
                probe.stderr.strip(),
            )
        return probe.returncode == 0


def _system_mounts() -> list[str]:
    options = [word for folder in host.system_folders() for word in ("--ro-bind", folder, folder)]
    return options + [word for folder in host.private_folders() for word in ("--tmpfs", folder, "--remount-ro", folder)]


def _host_root(root: Path, passed: Passed) -> list[str]:
    """The root of `host` is the one that bwrap makes in memory, so there is nothing to remove. All share one /etc."""
    host.write_root(root)
    files = {path: text.encode() for path, text in _NETWORK_FILES.items()}
    for path, data in (files | {path: source.read_bytes() for path, source in passed.files.items()}).items():
        (root / path[1:]).parent.mkdir(exist_ok=True)
        (root / path[1:]).write_bytes(data)
        (root / path[1:]).chmod(0o644)
    options = ["--ro-bind", str(root / "etc"), "/etc"]
    options += [word for link, target in host.system_links().items() for word in ("--symlink", target, link)]
    return options + [word for path, mode in host.FOLDERS.items() for word in ("--perms", f"{mode:o}", "--dir", path)]


def _overlay(root: Path, folder: Path, target: str) -> list[str]:
    (folder / "work").mkdir(parents=True)
    (folder / "upper").mkdir()
    (folder / "upper").chmod(0o755)
    return ["--overlay-src", str(root), "--overlay", str(folder / "upper"), str(folder / "work"), target]


@asynccontextmanager
async def open_runtime(config: SandboxConfig) -> AsyncIterator[BubblewrapRuntime]:
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise JobError("bubblewrap is not installed: run `sudo apt-get install bubblewrap`")
    # A sandbox takes about five descriptors, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
    async with open_scratch(config.scratch, "bubblewrap") as scratch, _keeper_server() as keepers:
        runtime = await asyncio.to_thread(BubblewrapRuntime, config, bwrap, scratch, keepers)
        try:
            async with AsyncExitStack() as stack:
                trial = await runtime._start(stack, await runtime._images.get(Blueprint(HOST)), "none")
                await trial.run(["true"])
        except (Fault, SandboxLost, OSError) as error:
            raise JobError(f"bubblewrap does not work here: {error}\n{_remedy(bwrap)}") from error
        yield runtime


@asynccontextmanager
async def _keeper_server() -> AsyncIterator[socket.socket]:
    program = "import sys; sys.path.append(sys.argv[1]); from longrein.sandboxes.keeper.server import serve; serve()"
    argv = [sys.executable, "-I", "-S", "-X", "utf8", "-c", program, str(Path(longrein.__file__).parents[1])]
    # Its own session keeps Ctrl-C from it: sandboxes end in order, when their episodes are cancelled.
    env = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    ours, theirs = socket.socketpair()
    with theirs:
        server = subprocess.Popen(
            argv, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=env, start_new_session=True
        )
    try:
        with ours:
            ours.setblocking(False)
            yield ours
    finally:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(server.wait, 60)


def _remedy(bwrap: str) -> str:
    if os.geteuid() != 0 and _APPARMOR.exists() and _APPARMOR.read_text().strip() == "1":
        profile = f"abi <abi/4.0>, profile bwrap {os.path.realpath(bwrap)} flags=(unconfined) {{ userns, }}"
        return (
            "AppArmor keeps it from making user namespaces. To allow that, run:\n"
            f"  echo '{profile}' | sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap"
        )
    return (
        "It needs version 0.5 or later, and the right to make namespaces. In a container, start that with "
        "--privileged, or mount the host's Docker socket and set sandbox.kind=docker."
    )
