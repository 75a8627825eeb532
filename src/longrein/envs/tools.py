"""The tools of a World that has a sandbox."""

from pydantic import Field

from longrein.core.tools import Arguments, checked_tool
from longrein.core.world import Tool
from longrein.sandboxes.programs import Programs
from longrein.sandboxes.shell import Shell


class Bash(Arguments):
    """Run a command in a bash shell that keeps its folder and variables from one call to the next."""

    command: str
    """The command to run."""


class Start(Arguments):
    """Start a server or an interactive program in a terminal of its own, and show its screen. It keeps running."""

    name: str
    """Any name, by which to view it and type into it."""
    command: str
    """The command to run."""


class View(Arguments):
    """Show the screen of a program that was started."""

    name: str
    wait: float = Field(0, ge=0)
    """Seconds to wait first, unless it ends sooner."""


class Type(Arguments):
    """Type into a program that was started, and show its screen."""

    name: str
    text: str
    r"""The keys: \n is Enter, \u0003 is Ctrl-C, \u001b is Escape."""


def shell_tools(shell: Shell, programs: Programs) -> tuple[Tool, ...]:
    async def bash(call: Bash, timeout: float) -> str:
        done = await shell.run(call.command, timeout=timeout)
        if done.status == 0:
            return done.output or "(no output)"
        ending = f"stopped after {timeout:g} seconds" if done.status is None else f"exit status {done.status}"
        return f"{done.output.rstrip()}\n({ending})".lstrip("\n")

    return (
        checked_tool("bash", Bash, bash, is_shell=True),
        checked_tool("start", Start, lambda call, _: programs.start(call.name, call.command), is_shell=True),
        checked_tool(
            "view", View, lambda call, limit: programs.view(call.name, wait=min(call.wait, limit)), is_shell=True
        ),
        checked_tool("type", Type, lambda call, _: programs.type(call.name, call.text), is_shell=True),
    )
