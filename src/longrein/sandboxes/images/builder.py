"""A standalone program that builds one image with buildah, and writes it out as a root folder or pushes it.

It runs as the first process of new PID and mount namespaces, so that no process or mount of a build outlives it, and
it ends when its standard input closes. It imports only the standard library.
"""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TypedDict


class BuildRequest(TypedDict):
    store: str
    tag: str
    options: list[str]
    """The options for `buildah build`."""
    pack: list[str]
    """A command to run first, if any."""
    output: str | None
    """The folder for `root` and `config.json`. With None the image stays in the store, as a base for others."""
    push: str | None
    """The name in a registry to which it goes, in place of `output`."""


# Programs and libraries are most of an image, and the same in all that share a base, so they are hard links into the
# store. Other files are copied, since some programs, gzip among them, refuse a file that has several names.
_LINKED = ("usr/", "opt/", "lib", "bin/", "sbin/")


def build(request: BuildRequest) -> None:
    import fcntl  # Windows has none, and imports this package for Docker's sake.

    store = Path(request["store"])
    tag = request["tag"]
    buildah = ["buildah", "--root", str(store), "--runroot", f"{store}-run"]

    def ask(*arguments: str) -> str:
        return subprocess.check_output([*buildah, *arguments], stdin=subprocess.DEVNULL, text=True).strip()

    # buildah mounts this folder on itself, and no hard link crosses a mount. So hold on to it as it is now.
    overlay = os.open(store / "overlay", os.O_RDONLY) if (store / "overlay").exists() else None
    # Every build shares this lock. With it to ourselves, the store's containers are those of killed builds.
    in_use = os.open(f"{store}.lock", os.O_RDWR | os.O_CREAT)
    with suppress(BlockingIOError):
        fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        ask("rm", "--all")
    fcntl.flock(in_use, fcntl.LOCK_SH)

    is_base = not request["output"] and not request["push"]
    if is_base and not subprocess.run([*buildah, "images", tag], capture_output=True).returncode:
        return
    if request["pack"]:
        subprocess.check_call(request["pack"])
    subprocess.check_call([*buildah, "build", "--tag", tag, *request["options"]], stdin=subprocess.DEVNULL)
    if request["push"]:
        try:
            ask("push", "--quiet", tag, f"docker://{request['push']}")
        finally:
            subprocess.run([*buildah, "rmi", tag], capture_output=True)
    if request["output"]:
        output = Path(request["output"])
        config = json.loads(ask("inspect", "--type", "image", tag))["Docker"].get("config") or {}
        container = ask("from", "--pull-never", tag)
        try:
            mounted = ask("mount", container)
            _Export(mounted, _layers(overlay, mounted)).copy("", str(output / "root"))
        finally:
            ask("rm", container)
            subprocess.run([*buildah, "rmi", tag], capture_output=True)
        (output / "root").chmod(0o755)
        (output / "config.json").write_text(json.dumps(config))


class _Export:
    def __init__(self, mounted: str, layers: list[str]) -> None:
        self._mounted, self._layers = mounted, layers
        self._copied: dict[tuple[int, int], str] = {}
        # An ordinary user's sandboxes have one user, who must own every file.
        self._keep_owners = os.environ.get("_CONTAINERS_ROOTLESS_UID", "0") == "0"

    def copy(self, name: str, target: str) -> None:
        source = os.path.join(self._mounted, name)
        status = os.lstat(source)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(target)
            for child in os.listdir(source):
                self.copy(os.path.join(name, child), os.path.join(target, child))
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
        elif stat.S_ISFIFO(status.st_mode):
            os.mkfifo(target)
        elif not stat.S_ISREG(status.st_mode):
            return
        elif same := self._copied.get((status.st_dev, status.st_ino)) or self._in_store(name, status):
            os.link(same, target)
            return
        else:
            shutil.copyfile(source, target)
            if status.st_nlink > 1:
                self._copied[status.st_dev, status.st_ino] = target
        if self._keep_owners:
            os.lchown(target, status.st_uid, status.st_gid)
        shutil.copystat(source, target, follow_symlinks=False)

    def _in_store(self, name: str, status: os.stat_result) -> str | None:
        if not name.startswith(_LINKED) or not (self._keep_owners or status.st_uid == status.st_gid == 0):
            return None
        for layer in self._layers:
            if os.path.lexists(path := f"{layer}/{name}"):
                stored = os.lstat(path)
                fields = ("st_mode", "st_size", "st_blocks", "st_mtime_ns")
                same = all(getattr(stored, field) == getattr(status, field) for field in fields)
                return path if same and stored.st_nlink < 60_000 else None  # ext4 allows 65,000 names.
        return None


def _layers(overlay: int | None, mounted: str) -> list[str]:
    """Return the folders of an overlay mount, topmost first. Empty if the store is of another kind."""
    for line in Path("/proc/self/mounts").read_text().splitlines():
        if overlay and Path(mounted).parent.name in line and (lower := re.search(r"lowerdir=([^,]+)", line)):
            links = [f"l/{os.path.basename(layer)}" for layer in lower[1].split(":") if "l/" in layer[-28:]]
            # They read "../ID/diff", and following the dots would lead back into the mount.
            return [f"/proc/self/fd/{overlay}/{os.readlink(link, dir_fd=overlay)[3:]}" for link in links]
    return []


def _end_with_input() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    received = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_input, daemon=True).start()
    os.umask(0o022)
    try:
        build(received)
    except subprocess.CalledProcessError:
        sys.exit(1)  # It has said why.
    except OSError as error:
        sys.exit(str(error))
