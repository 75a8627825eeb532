"""The runner whose episodes an AgentCore app plays."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

from longrein.config.schema import Config
from longrein.core.errors import Fault, InputError
from longrein.core.sandbox import Runtime
from longrein.core.session import GatewaySession
from longrein.core.world import Split
from longrein.engines.reference import Reference
from longrein.rollout.play import DEFAULT_TIMEOUT, Result, configure_session
from longrein.rollout.task_ref import TaskRef
from longrein.runners import Runner
from longrein.runners.agentcore.client import AgentCoreClient, open_agentcore
from longrein.runners.agentcore.contract import Hints
from longrein.runners.runtime import open_runtime


@dataclass(frozen=True)
class AgentCoreRunner(Runner):
    config: Config
    runtime: Runtime
    """Only for reading reference solutions."""
    client: AgentCoreClient

    @classmethod
    @asynccontextmanager
    async def open(cls, config: Config) -> AsyncIterator[Self]:
        if config.rollout.runner.arn and config.gateway.is_private:
            raise InputError(
                "gateway.public_url: must be given, as the address at which the deployed app reaches this machine"
            )
        warm, experiment = config.learner.warm_start, re.sub(r"[^\w.-]", "_", config.out.name, flags=re.ASCII)
        reads_solutions = any(isinstance(engine, Reference) for engine in (config.engine, warm and warm.engine))
        async with (
            open_agentcore(config.rollout.runner, experiment) as client,
            open_runtime(config, config.env.needs_sandbox and reads_solutions) as runtime,
        ):
            yield cls(config, runtime, client)

    async def play(self, task: TaskRef, split: Split, session: GatewaySession) -> Result:
        env, seed, endpoint = self.config.env, session.rules.seed, session.endpoint
        agent = self.config.agent.variant(task.id, seed)
        try:
            async with env.open(task.task, self.runtime) if session.needs_reference else nullcontext() as world:
                await configure_session(session, agent, world)
        except Fault as fault:
            return Result("void", None, str(fault))
        hints = Hints(str(task.id), split, seed, endpoint.native_tools, endpoint.context, session.needs_reference)
        return await self.client.play(env.payload(task.task), hints, session, agent.timeout or DEFAULT_TIMEOUT)
