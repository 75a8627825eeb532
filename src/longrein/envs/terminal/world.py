"""One episode of a terminal task: a fresh sandbox, the agent's tools in it, and its tests at the end."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from longrein.core.errors import Fault
from longrein.core.sandbox import Runtime, Sandbox, SandboxLost
from longrein.core.world import Action, Grade, World
from longrein.envs.terminal.grading import Scoring, grade
from longrein.envs.terminal.reference import reference_actions
from longrein.envs.terminal.task import START_UP, Healthcheck, TerminalTask
from longrein.envs.tools import shell_tools
from longrein.sandboxes.defaults import with_defaults
from longrein.sandboxes.programs import Programs, open_programs
from longrein.sandboxes.shell import Shell, open_shell
from longrein.system.clock import Clock

_SET_UP_TIMEOUT = 60
_PROBE_INTERVAL = 0.5


class TerminalWorld(World):
    sandbox: Sandbox

    def __init__(
        self, task: TerminalTask, scoring: Scoring, sandbox: Sandbox, shell: Shell, programs: Programs
    ) -> None:
        self.opening, self.timeout = task.instruction, task.timeout
        self.sandbox = with_defaults(sandbox, user=task.user)
        self.tools = shell_tools(shell, programs)
        self._task, self._scoring, self._shell, self._container = task, scoring, shell, sandbox

    async def reference(self) -> Sequence[Action] | None:
        return await reference_actions(self._task, self.sandbox)

    async def grade(self) -> Grade:
        return await grade(self._task, self._container, self._shell, self._scoring)


@asynccontextmanager
async def open_world(task: TerminalTask, runtime: Runtime, scoring: Scoring) -> AsyncIterator[World]:
    # All three last through grading: tests may call a service that the agent started, or run in its shell.
    async with (
        runtime.start(task.blueprint) as sandbox,
        open_shell(with_defaults(sandbox, user=task.user)) as shell,
        open_programs(with_defaults(sandbox, user=task.user)) as programs,
    ):
        try:
            await _set_up(task, sandbox, shell)
        except SandboxLost as error:
            raise Fault(f"before the agent started, {error}") from error
        yield TerminalWorld(task, scoring, sandbox, shell, programs)


async def _set_up(task: TerminalTask, sandbox: Sandbox, shell: Shell) -> None:
    if task.folders:
        await sandbox.clear((), make=task.folders)
    for file in task.files:
        await file.put(sandbox)
    if task.warm_up:
        await Clock(sandbox, task.warm_up).wait()
    if task.healthcheck:
        await _wait_until_healthy(task.healthcheck, sandbox)
    if task.interactive:
        await shell.run(START_UP, timeout=_SET_UP_TIMEOUT)


async def _wait_until_healthy(check: Healthcheck, sandbox: Sandbox) -> None:
    """It gets at least Harbor's time and Harbor's tries, but is asked more often, so that the agent starts sooner."""
    clock, failures = Clock(sandbox, check.start_period + check.retries * check.interval), 0
    async with clock.running():
        while (done := await sandbox.run(["bash", "-c", check.command], timeout=check.timeout)).status != 0:
            failures += 1
            if clock.expired and failures >= check.retries:
                raise Fault(f"its healthcheck, {check.command!r}, kept failing: {done.output.strip()[-300:]}")
            await asyncio.sleep(min(check.interval, _PROBE_INTERVAL))
