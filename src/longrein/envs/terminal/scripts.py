"""Putting a task's files and scripts in a sandbox, and the commands that run them."""

import posixpath
import shlex
from collections.abc import Iterable

from longrein.core.sandbox import Sandbox
from longrein.envs.terminal.task import Copy, Script

START_UP = (
    """for _file in /etc/profile.d/*.sh; do . "$_file"; done >/dev/null 2>&1; """
    """{ PS1='$ ' . <(sed 's/\\$-/i/g' ~/.bashrc); } >/dev/null 2>&1"""
)
"""Reads what bash in a terminal would. A .bashrc tests `$PS1` or `$-` to learn whether it is in one."""


async def put_files(sandbox: Sandbox, files: Iterable[Copy]) -> None:
    for file in files:
        await sandbox.put(file.source, posixpath.normpath(posixpath.join(sandbox.workdir, file.target)))


async def put_script(sandbox: Sandbox, script: Script) -> None:
    await put_files(sandbox, script.files)
    for path, text in script.repaired.items():
        await sandbox.run(["sh", "-c", 'cat > "$0"', path], stdin=text, user="root")


def command_line(script: Script) -> str:
    variables = ["env", *(f"{name}={value}" for name, value in script.env.items())] if script.env else []
    return shlex.join([*variables, *script.interpreter, script.path])
