"""The image `host`: the host's system folders, read-only, on a root that lives in memory."""

import os
import shutil
import stat
from pathlib import Path

# Only what programs need to run. The rest of /etc holds keys, tokens, and addresses with passwords in them.
_ETC = (
    "alternatives debian_version fonts ld.so.cache ld.so.conf ld.so.conf.d locale.alias localtime magic mime.types "
    "os-release protocols services terminfo ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem "
    "pki/ca-trust/extracted crypto-policies java-*-openjdk python3*/sitecustomize.py"
)
_ACCOUNTS = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


def host_mounts(etc: Path, files: dict[str, bytes]) -> list[str]:
    """bwrap's options for the image. All sandboxes share one /etc, made here with `files`, since each mount is slow."""
    for pattern in _ETC.split():
        for source in Path("/etc").glob(pattern):
            _copy_public(source, etc / source.relative_to("/etc"))
    contents = {name: text.encode() for name, text in _ACCOUNTS.items()}
    contents |= {os.path.relpath(path, "/etc"): data for path, data in files.items()}
    for name, data in contents.items():
        (etc / name).parent.mkdir(parents=True, exist_ok=True)
        (etc / name).write_bytes(data)
    for path in (etc, *etc.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() else 0o644)

    options = ["--ro-bind", "/usr", "/usr", "--ro-bind", str(etc), "/etc"]
    for folder in ("/bin", "/sbin", "/lib", "/lib32", "/lib64"):
        if os.path.islink(folder):
            options += ["--symlink", os.readlink(folder), folder]
        elif os.path.isdir(folder):
            options += ["--ro-bind", folder, folder]
    # Settings, and homes where a system keeps them under /usr.
    for private in (Path("/usr/etc"), Path("/usr/local/etc"), Path.home().resolve()):
        if private.resolve().is_relative_to("/usr") and private.is_dir() and any(private.iterdir()):
            options += ["--tmpfs", str(private), "--remount-ro", str(private)]
    for folder, mode in {"/tmp": "1777", "/var": "0755", "/var/tmp": "1777", "/run": "0755", "/root": "0700"}.items():
        options += ["--perms", mode, "--dir", folder]
    return options


def _copy_public(source: Path, target: Path) -> None:
    mode = source.lstat().st_mode
    target.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISLNK(mode):
        target.symlink_to(os.readlink(source))
    elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
        shutil.copyfile(source, target)
    elif stat.S_ISDIR(mode) and mode & stat.S_IROTH:
        for child in source.iterdir():
            _copy_public(child, target / child.name)
