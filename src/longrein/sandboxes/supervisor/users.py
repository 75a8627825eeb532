"""The sandbox's users. The `pwd` module would load the sandbox's libraries into the supervisor."""

import os
from typing import NamedTuple

from longrein.sandboxes.supervisor import files


class User(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str


def look_up(user: str) -> User:
    """Reads `name`, `uid`, `name:group` or `uid:gid` as Docker does. Raises ValueError for an unknown name."""
    name, _, group = user.partition(":")
    account = next((row for row in _rows("/etc/passwd", 7) if name in (row[0], row[2])), None)
    if account is None:
        if name != "root" and not name.isdigit():
            raise ValueError(f"no user {name} in /etc/passwd")
        uid = "0" if name == "root" else name
        account = [name, "x", uid, "0", "", "/root" if uid == "0" else "/"]
    if group:
        gid = group if group.isdigit() else next((row[2] for row in _rows("/etc/group", 4) if row[0] == group), None)
        if gid is None:
            raise ValueError(f"no group {group} in /etc/group")
        return User(int(account[2]), int(gid), [], account[5])
    groups = [int(row[2]) for row in _rows("/etc/group", 4) if account[0] in row[3].split(",")]
    return User(int(account[2]), int(account[3]), groups, account[5])


def _rows(path: str, columns: int) -> list[list[str]]:
    if (descriptor := files.open_plain(path)) is None:
        return []
    with open(descriptor, "rb", buffering=0) as file:
        rows = (line.split(":") for line in os.fsdecode(file.read(2**20) or b"").splitlines())
    return [row for row in rows if len(row) == columns]
