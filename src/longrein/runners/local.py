"""What plays a job's episodes: this machine, a cluster, or an app elsewhere."""

import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol

from longrein.config.schema import Config
from longrein.core.agent import Agent
from longrein.core.errors import Fault, InputError
from longrein.core.sandbox import Blueprint, Runtime
from longrein.core.session import GatewaySession
from longrein.core.settings import as_list
from longrein.core.world import Broken, Environment, Split, Task
from longrein.engines.reference import Reference
from longrein.inference.auxiliary import connect
from longrein.rollout.play import DEFAULT_TIMEOUT, Result, brief, play
from longrein.runners.agentcore.client import AgentCore, open_agentcore
from longrein.runners.agentcore.contract import Hints
from longrein.system.extras import require_ray
from longrein.system.progress import Progress
from longrein.tasks.loading import prepare_each
from longrein.tasks.order import TaskRef


class Runner(Protocol):
    async def prepare_each(self, tasks: Sequence[Task], progress: Progress) -> list[Task | Broken]:
        """Each task in its place, or else why it cannot be played."""

    async def play(self, task: Task, split: Split, session: GatewaySession) -> Result: ...


@dataclass(frozen=True)
class Here:
    env: Environment[Any]
    runtime: Runtime
    agent: Agent
    recorded: bool = True
    """Whether a Line's calls are known on this machine."""

    async def prepare_each(self, tasks: Sequence[Task], progress: Progress) -> list[Task | Broken]:
        return await prepare_each(self.env, tasks, self.runtime, progress)

    async def play(self, task: Task, split: Split, session: GatewaySession) -> Result:
        return await play(self.env, task, self.runtime, self.agent, session, recorded=self.recorded)


@dataclass(frozen=True)
class _Mix:
    parts: Mapping[str, Here]

    async def prepare_each(self, tasks: Sequence[Task], progress: Progress) -> list[Task | Broken]:
        prepared: list[Task | Broken] = list(tasks)
        for name, here in self.parts.items():
            own = {n: task.task for n, task in enumerate(tasks) if isinstance(task, TaskRef) and task.part == name}
            for number, task in zip(own, await here.prepare_each(list(own.values()), progress), strict=True):
                if isinstance(task, Broken):
                    prepared[number] = Broken(tasks[number].id, task.cause)
        return prepared

    async def play(self, task: Task, split: Split, session: GatewaySession) -> Result:
        assert isinstance(task, TaskRef)
        here = self.parts[task.part]
        await session.update_rules(replace(session.rules, max_calls=here.agent.max_calls))
        return await here.play(task.task, split, session)


@dataclass(frozen=True)
class _Elsewhere:
    config: Config
    runtime: Runtime
    """Only for reading reference solutions."""
    app: AgentCore

    async def prepare_each(self, tasks: Sequence[Task], progress: Progress) -> list[Task | Broken]:
        return list(tasks)

    async def play(self, task: Task, split: Split, session: GatewaySession) -> Result:
        env, agent, endpoint = self.config.env, self.config.agent.variant(task.id, session.rules.seed), session.endpoint
        try:
            async with env.open(task, self.runtime) if session.needs_reference else nullcontext() as world:
                await brief(session, agent, world)
        except Fault as fault:
            return Result("void", None, str(fault))
        name = str(task.id)
        hints = Hints(name, split, session.rules.seed, endpoint.native_tools, endpoint.context, session.needs_reference)
        return await self.app.play(env.payload(task), hints, session, agent.timeout or DEFAULT_TIMEOUT)


def open_runner(config: Config) -> AbstractAsyncContextManager[Runner]:
    if config.rollout.runner.kind == "ray":
        require_ray("rollout.runner.kind")
        from longrein.runners.ray.runner import open_cluster

        return open_cluster(config)
    return open_local(config) if config.rollout.runner.kind == "local" else _open_elsewhere(config)


@asynccontextmanager
async def open_local(config: Config, *, recorded: bool = True) -> AsyncIterator[Runner]:
    async with AsyncExitStack() as stack:
        opening = {name: open_here(part, recorded=recorded) for name, part in config.parts().items()}
        parts = {name: await stack.enter_async_context(here) for name, here in opening.items()}
        yield _Mix(parts) if config.mix else parts[""]


@asynccontextmanager
async def open_here(config: Config, *, recorded: bool = True) -> AsyncIterator[Here]:
    async with AsyncExitStack() as stack:
        env = config.env
        runtime = await stack.enter_async_context(open_runtime(config, env.needs_sandbox or config.agent.needs_sandbox))
        agent = await stack.enter_async_context(config.agent.ready(runtime))
        if not isinstance(config.engine, Reference):  # a reference solution brings its own user
            env = await stack.enter_async_context(env.ready(partial(connect, config)))
        yield Here(env, runtime, agent, recorded)


@asynccontextmanager
async def _open_elsewhere(config: Config) -> AsyncIterator[Runner]:
    if config.rollout.runner.arn and config.gateway.is_private:
        raise InputError(
            "gateway.public_url: must be given, as the address at which the deployed app reaches this machine"
        )
    warm = config.learner.warm_start
    reads_solutions = any(isinstance(engine, Reference) for engine in (config.engine, warm and warm.engine))
    async with (
        open_agentcore(config.rollout.runner, re.sub(r"[^\w.-]", "_", config.out.name, flags=re.ASCII)) as app,
        open_runtime(config, config.env.needs_sandbox and reads_solutions) as runtime,
    ):
        yield _Elsewhere(config, runtime, app)


def open_runtime(config: Config, needed: bool) -> AbstractAsyncContextManager[Runtime]:
    """A job that needs no sandbox runs on a machine that has none."""
    if not needed:
        return nullcontext(_NoRuntime())
    sources = [source for key in ("train", "val", "root") for source in as_list(getattr(config.env, key, None))]
    paths = [Path(source) for source in sources if isinstance(source, str | Path) and os.path.isabs(source)]
    hidden = [*config.sandbox.hide, config.out, *(path.parent if path.is_file() else path for path in paths)]
    return config.sandbox.model_copy(update={"hide": tuple(hidden)}).open()


class _NoRuntime:
    async def prepare(self, blueprint: Blueprint) -> None:
        self.start(blueprint)

    def start(self, blueprint: Blueprint) -> NoReturn:
        raise Fault("a sandbox was asked for, but neither the environment nor the agent has needs_sandbox")
