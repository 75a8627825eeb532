"""The six tools of CAMEL's TerminalToolkit, acting in a sandbox."""

import hashlib
from pathlib import Path

from longrein.core.sandbox import Sandbox
from longrein.core.tools import Arguments, checked_tool
from longrein.core.world import Tool

_SCRIPT = Path(__file__).with_name("terminal.sh").read_text()
_DEFAULT_WAIT = 20.0
_GRACE = 30.0


class _Session(Arguments):
    id: str


class _Input(_Session):
    command: str


class _Exec(_Input):
    block: bool | None = None
    timeout: float | None = None


class _Question(_Session):
    prompt: str


class _File(Arguments):
    content: str
    file_path: str


def terminal_tools(sandbox: Sandbox) -> list[Tool]:
    async def act(verb: str, id: str, text: str = "", wait: float = 0) -> str:
        folder = f"/tmp/.camel/{hashlib.sha256(id.encode(errors='replace')).hexdigest()[:16]}"
        argv = ["bash", "-c", _SCRIPT, verb, folder, id.replace("\0", "")[:200], f"{wait:g}"]
        return (await sandbox.run(argv, stdin=text.encode(errors="replace"), timeout=wait + _GRACE)).stdout

    async def execute(call: _Exec, limit: float) -> str:
        wait = min(max(call.timeout or _DEFAULT_WAIT, 0.01), limit)
        return await act("start" if call.block is False else "run", call.id, call.command, wait)

    async def write_file(call: _File, limit: float) -> str:
        script = 'IFS= read -r -d "" path && mkdir -p -- "$(dirname -- "$path")" && cat >"$path"'
        data = f"{call.file_path}\0{call.content}".encode(errors="replace")
        done = await sandbox.run(["bash", "-c", script], stdin=data, timeout=limit)
        return f"Wrote {call.file_path}." if done.status == 0 else f"Error: {done.output}"

    async def ask(call: _Question, limit: float) -> str:
        return "Nobody is there to help. Go on by yourself."

    return [
        checked_tool("shell_exec", _Exec, execute),
        checked_tool("shell_view", _Session, lambda call, _: act("view", call.id)),
        checked_tool("shell_write_content_to_file", _File, write_file),
        checked_tool("shell_write_to_process", _Input, lambda call, _: act("write", call.id, f"{call.command}\n")),
        checked_tool("shell_kill_process", _Session, lambda call, _: act("kill", call.id)),
        checked_tool("shell_ask_user_for_help", _Question, ask),
    ]
