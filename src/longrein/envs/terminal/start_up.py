"""Getting a task's container, and each of its steps, ready for the agent."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from longrein.core.errors import Fault
from longrein.core.sandbox import Guarded, Runtime, Sandbox, SandboxLost
from longrein.envs.terminal.task import Container, Copy, Healthcheck, Step
from longrein.system.clock import Clock

_PROBE_INTERVAL = 0.5
_SET_UP_TIMEOUT = 600


@asynccontextmanager
async def start_container(
    container: Container, runtime: Runtime, healthcheck: Healthcheck | None = None, warm_up: float = 0
) -> AsyncIterator[Sandbox]:
    async with runtime.start(container.blueprint) as sandbox:
        try:
            await container.fill(sandbox)
            if warm_up:
                await Clock(sandbox, warm_up).wait()
            await _wait_until_healthy(healthcheck, sandbox)
        except SandboxLost as error:
            raise Fault(f"while it was being set up, {error}") from error
        yield sandbox


async def set_up_step(step: Step, sandbox: Sandbox) -> None:
    if step.workdir:
        await Copy(step.workdir, ".").put(sandbox)
    if step.workdir and (step.workdir / "setup.sh").is_file():
        done = await sandbox.run(["bash", f"{sandbox.workdir.rstrip('/')}/setup.sh"], timeout=_SET_UP_TIMEOUT)
        if done.status != 0:
            raise Fault(f"the setup.sh of the step {step.name} failed: {done.output.strip()[-300:]}")
    await _wait_until_healthy(step.ready, sandbox)


async def begin_agent(sandbox: Sandbox) -> None:
    if isinstance(sandbox, Guarded):
        await sandbox.begin_agent()


async def _wait_until_healthy(check: Healthcheck | None, sandbox: Sandbox) -> None:
    """It gets at least Harbor's time and Harbor's tries, but is asked more often, so that the agent starts sooner."""
    if check is None:
        return
    clock, failures = Clock(sandbox, check.start_period + check.retries * check.interval), 0
    async with clock.running():
        while (done := await sandbox.run(["bash", "-c", check.command], timeout=check.timeout)).status != 0:
            failures += 1
            if clock.expired and failures >= check.retries:
                raise Fault(f"its healthcheck, {check.command!r}, kept failing: {done.output.strip()[-300:]}")
            await asyncio.sleep(min(check.interval, _PROBE_INTERVAL))
