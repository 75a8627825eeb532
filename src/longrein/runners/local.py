"""Episodes on this machine."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from longrein.config.schema import Config
from longrein.core.agent import Agent
from longrein.core.sandbox import Runtime
from longrein.core.session import GatewaySession
from longrein.core.world import Broken, Environment, Split
from longrein.engines.reference import Reference
from longrein.inference.auxiliary import connect
from longrein.rollout.play import Result, play
from longrein.rollout.task_ref import TaskRef
from longrein.runners import Runner
from longrein.runners.runtime import open_runtime
from longrein.system.progress import Progress
from longrein.tasks.loading import prepare_each


class ReadyPart(NamedTuple):
    env: Environment[Any]
    runtime: Runtime
    agent: Agent


@dataclass(frozen=True)
class LocalRunner(Runner):
    parts: Mapping[str, ReadyPart]

    @classmethod
    @asynccontextmanager
    async def open(cls, config: Config) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            parts, enter = {}, stack.enter_async_context
            for name, part in config.parts().items():
                runtime = await enter(open_runtime(part, part.env.needs_sandbox or part.agent.needs_sandbox))
                agent, env = await enter(part.agent.ready(runtime)), part.env
                if not isinstance(config.engine, Reference):  # a reference solution brings its own user
                    env = await enter(env.ready(partial(connect, part)))
                parts[name] = ReadyPart(env, runtime, agent)
            yield cls(parts)

    async def prepare(self, tasks: Sequence[TaskRef], progress: Progress) -> list[TaskRef | Broken]:
        async def prepare(ref: TaskRef) -> None:
            await self.parts[ref.part].env.prepare(ref.task, self.parts[ref.part].runtime)

        return await prepare_each(tasks, prepare, progress)

    async def play(self, task: TaskRef, split: Split, session: GatewaySession) -> Result:
        env, runtime, agent = self.parts[task.part]
        return await play(env, task.task, runtime, agent, session)
