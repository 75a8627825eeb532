"""Downloading an opencode release from npm's registry into the cache, without Node or npm."""

import base64
import hashlib
import json
import logging
import os
import shutil
import tarfile
import tempfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock

from longrein.core.errors import Fault
from longrein.system.cache import cache_folder

log = logging.getLogger(__name__)

VERSION = "1.19.5"
_RIPGREP_VERSION = "1.18.0"
_ARCHITECTURES = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}
_TIMEOUT = 60


def fetch(version: str, machine: str) -> tuple[Path, Path]:
    """Return opencode and ripgrep, which its search tools would try to download. `machine` is from `uname -m`."""
    if not (architecture := _ARCHITECTURES.get(machine.lower())):
        raise Fault(f"opencode has no release for {machine!r}")
    build = architecture.replace("x64", "x64-baseline")  # The baseline build also runs on an x86 without AVX2.
    opencode = _program(f"opencode-linux-{build}", version, "opencode")
    return opencode, _program(f"@vscode/ripgrep-linux-{architecture}", _RIPGREP_VERSION, "rg")


def _program(package: str, version: str, name: str) -> Path:
    target = cache_folder("npm") / f"{package.rpartition('/')[2]}-{version}"
    if not target.exists():
        with FileLock(f"{target}.lock"), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            try:
                if not target.exists():
                    log.info("Fetching %s %s.", package, version)
                    _unpack(_download(package, version, Path(scratch)), name).rename(target)
            except (OSError, HTTPException, ValueError, KeyError, tarfile.TarError) as error:
                raise Fault(f"cannot fetch {package}@{version} from npm's registry: {error}") from error
    return target


def _download(package: str, version: str, scratch: Path) -> Path:
    settings = {name.lower(): value for name, value in os.environ.items()}
    registry = settings.get("npm_config_registry") or "https://registry.npmjs.org"
    with urlopen(f"{registry.rstrip('/')}/{package}/{version}", timeout=_TIMEOUT) as response:
        published = json.load(response)["dist"]
    with urlopen(published["tarball"], timeout=_TIMEOUT) as response, open(scratch / "package.tgz", "w+b") as file:
        shutil.copyfileobj(response, file)
        file.seek(0)
        digest = base64.b64encode(hashlib.file_digest(file, "sha512").digest()).decode()
    if f"sha512-{digest}" not in published["integrity"].split():
        raise ValueError("the download does not have the published checksum")
    return scratch / "package.tgz"


def _unpack(package: Path, name: str) -> Path:
    program = package.with_name(name)
    with tarfile.open(package) as archive, program.open("wb") as file:
        if not (member := archive.extractfile(f"package/bin/{name}")):
            raise ValueError(f"its {name} is no file")
        shutil.copyfileobj(member, file)
    program.chmod(0o755)
    return program
