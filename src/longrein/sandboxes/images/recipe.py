"""Every image as a Dockerfile to build, with a key that changes when its contents would."""

import hashlib
import json
import os
import re
import stat
import tarfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from longrein.core.errors import Fault, InputError
from longrein.core.sandbox import HOST, Dockerfile, SandboxConfig
from longrein.sandboxes.images import dockerfile, host
from longrein.system.files import read_text

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
WORKDIR = "/app"
"""The working folder of a root that comes with no settings. Terminal-Bench's base images have this one."""

SOURCE = "source.tar"
_FORMAT = 1
"""This number is part of every key. Raise it when the same recipe would give another root."""


@dataclass(frozen=True)
class Recipe:
    name: str
    """The image's name in messages."""
    key: str
    text: str
    context: Path | None = None
    source: Path | None = None
    """An archive, or a root folder to pack as one, which the text calls SOURCE."""
    heredocs: Mapping[str, str] = field(default_factory=dict)
    options: Sequence[str] = ()
    bases: Sequence["Recipe"] = ()
    """Stand-ins that must be built first."""
    on_host: bool = False
    """Whether it needs the host's system folders mounted."""

    @property
    def tag(self) -> str:
        return f"localhost/longrein:{self.key}"


class Recipes:
    """Makes the Recipe of an image. It reads files, so call it from a thread."""

    def __init__(self, config: SandboxConfig, scratch: Path) -> None:
        self._config = config
        self._host_root = scratch / "host-base"
        self._stand_ins: dict[str, Recipe] = {}
        self._within: list[str] = []
        self._lock = threading.RLock()

    def of(self, image: str | Dockerfile) -> Recipe:
        try:
            if isinstance(image, Dockerfile):
                return self._of_dockerfile(image)
            file = dockerfile.Rewritten("FROM image", image, {})
            file.images[0] = image  # A name is never read as a Dockerfile's text.
            return self._with_bases(image, file, None, [])
        except InputError as error:
            raise Fault(str(error)) from None
        except OSError as error:
            raise Fault(f"cannot read {error.filename}: {error.strerror}") from error

    def _of_dockerfile(self, image: Dockerfile) -> Recipe:
        passed = list(self._config.passed().env)
        source = read_text(image.path, errors="surrogateescape")
        rewritten = dockerfile.Rewritten(source, str(image.path), image.args, passed)
        options = [f"--build-arg={name}={value}" for name, value in sorted(image.args.items())]
        options += [f"--target={image.target.lower()}"] if image.target else []
        return self._with_bases(str(image.path), rewritten, image.context, options)

    def _with_bases(self, name: str, file: dockerfile.Rewritten, context: Path | None, options: list[str]) -> Recipe:
        sources = [self._config.stand_in(image) for image in file.images]
        bases = {source: self._stand_in(source) for source in sources if source == HOST or os.path.isabs(source)}
        text = file.text([bases[source].tag if source in bases else qualified(source) for source in sources])
        key = _key(text, file.files, options, context and fingerprint(context, contents=True))
        on_host = any(base.on_host for base in bases.values())
        return Recipe(name, key, text, context, None, file.files, options, list(bases.values()), on_host)

    def _stand_in(self, source: str) -> Recipe:
        with self._lock:
            if source in self._within:
                raise Fault(f"sandbox.images: {source} is a stand-in for its own base")
            if source not in self._stand_ins:
                self._within.append(source)
                try:
                    self._stand_ins[source] = self._read_stand_in(source)
                finally:
                    self._within.pop()
            return self._stand_ins[source]

    def _read_stand_in(self, source: str) -> Recipe:
        path = self._host_root if source == HOST else Path(source)
        if source == HOST:
            host.write_root(path, {})
        elif not path.exists():
            raise Fault(f"sandbox.images: {path} does not exist")
        elif path.suffix == ".sif":
            raise Fault(
                f"sandbox.images: {path} is a SIF, which sandbox.kind=apptainer runs but no Dockerfile builds on"
            )
        elif "dockerfile" in path.name.lower() and path.is_file():
            return self._of_dockerfile(Dockerfile(path, path.parent))
        transport = _transport(path) if path.is_file() else None
        root = f"FROM scratch\nADD {SOURCE} /\nENV PATH={PATH}\nWORKDIR {WORKDIR}\n"
        text = f"FROM {transport}:{SOURCE}\n" if transport else root
        # Reading gigabytes at every start would be slow, so sizes and times stand for a stand-in's contents.
        key = _key(text, fingerprint(path, contents=source == HOST))
        return Recipe(source, key, text, source=path, on_host=source == HOST)


def _transport(archive: Path) -> str | None:
    """Return buildah's name for the kind of a saved image, or None for an archive of a root."""
    try:
        with tarfile.open(archive) as members:
            for member in members:
                top = os.path.normpath(member.name).lstrip("/").partition("/")[0]
                if top in ("bin", "etc", "usr"):
                    return None
                if top in ("manifest.json", "oci-layout"):
                    return "docker-archive" if top == "manifest.json" else "oci-archive"
    except (tarfile.TarError, EOFError):
        pass
    raise Fault(f"sandbox.images: {archive} is not a tar archive of a root or of a saved image")


def qualified(image: str) -> str:
    """Add the registry to a name. Docker takes a name without one for Docker Hub's, and buildah does not."""
    image = image.removeprefix("docker://")
    if not re.fullmatch(r"\w[\w./:@-]*", image):
        raise Fault(f"{image!r} is not the name of an image")
    first, slash, _ = image.partition("/")
    return image if slash and (first == "localhost" or "." in first or ":" in first) else f"docker.io/{image}"


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps([_FORMAT, *parts]).encode()).hexdigest()[:24]


def fingerprint(top: Path, *, contents: bool) -> str:
    """Return a hash of a file or folder: its names, modes and links, and either contents or sizes and times."""
    digest = hashlib.sha256()
    top_name = os.path.realpath(top, strict=True)
    pending = [top_name]
    while pending:
        path = pending.pop()
        status = os.lstat(path)
        detail: object = None
        if stat.S_ISDIR(status.st_mode):
            pending += [os.path.join(path, name) for name in sorted(os.listdir(path))]
        elif stat.S_ISLNK(status.st_mode):
            detail = os.readlink(path)
        elif stat.S_ISREG(status.st_mode) and contents:
            with open(path, "rb") as file:
                detail = hashlib.file_digest(file, "sha256").digest()
        else:
            detail = (status.st_size, status.st_mtime_ns)
        digest.update(ascii((path.removeprefix(top_name), status.st_mode, detail)).encode())
    return digest.hexdigest()
