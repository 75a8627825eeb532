"""A task's solution as calls of the agent's own tools. A warm start imitates these, so they show the work itself."""

import re

from longrein.core.sandbox import Sandbox
from longrein.core.world import Action
from longrein.envs.terminal.scripts import command_line, put_script
from longrein.envs.terminal.task import Solution, TerminalTask

_SAYS_NOTHING = re.compile(r"\s*(#.*|set( +-[euxo]+| +pipefail)+ *)?")


async def reference_actions(task: TerminalTask, sandbox: Sandbox) -> list[Action] | None:
    if task.solution is None:
        return None
    if not isinstance(task.solution, Solution):
        return [_bash(step.text) for step in task.solution]
    if task.solution.text is not None:
        return [_bash(_typed(task.solution.text))]
    await put_script(sandbox, task.solution.script)
    return [_bash(command_line(task.solution.script))]


def _bash(command: str) -> Action:
    return Action("bash", {"command": command})


def _typed(script: str) -> str:
    """A script of one command is that command. A longer one gets its own bash, as it may `exit` or `set -e`."""
    lines = script.rstrip("\n").split("\n")
    commands = [line for line in lines if not _SAYS_NOTHING.fullmatch(line)]
    if len(commands) == 1 and not re.search(r"\b(exit|exec)\b", commands[0]):
        return commands[0].strip()
    end = "SCRIPT"
    while end in lines:
        end += "_"
    return "\n".join([f"cat > /tmp/solve.sh <<'{end}'", *lines, end, "bash /tmp/solve.sh"])
