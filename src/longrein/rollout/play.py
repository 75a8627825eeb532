"""Playing one episode."""

import asyncio
from dataclasses import dataclass
from typing import Any

from longrein.core.agent import Agent, AgentError
from longrein.core.episode import Outcome
from longrein.core.errors import Fault
from longrein.core.line import CONTEXT_FULL, Line
from longrein.core.sandbox import Runtime, SandboxLost
from longrein.core.world import Environment, Grade, Task, World

_DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    grade: Grade | None
    detail: str = ""


async def play(env: Environment[Any], task: Task, runtime: Runtime, agent: Agent, line: Line) -> Result:
    """Open the World, let the agent act until it ends or meets a limit, and grade what it left."""
    try:
        async with env.open(task, runtime) as world:
            outcome, detail = await _act(agent, world, line)
            if not line.calls:
                raise Fault(f"the agent made no model call: {line.refusal or detail or outcome}")
            if world.sandbox and world.sandbox.out_of_memory and outcome == "agent_error":
                outcome = "out_of_memory"
            return Result(outcome, await world.grade(), detail)
    except Fault as fault:
        return Result("void", None, str(fault))


async def _act(agent: Agent, world: World, line: Line) -> tuple[Outcome, str]:
    limit = asyncio.create_task(line.limit(agent.timeout or world.timeout or _DEFAULT_TIMEOUT))
    conversation = asyncio.create_task(_converse(agent, world, line))
    try:
        await asyncio.wait([limit, conversation], return_when=asyncio.FIRST_COMPLETED)
    finally:
        conversation.cancel()
        line.close()
        ended, said = await asyncio.gather(limit, conversation, return_exceptions=True)

    # The gateway's account comes first: an agent that it refused may fail in any way, or pretend not to.
    if isinstance(ended, BaseException):
        raise ended
    if ended != "done":
        return ended, ""
    if line.refusal and line.refusal.code == CONTEXT_FULL:
        return "context_full", str(line.refusal)
    if isinstance(said, AgentError | SandboxLost):
        return "agent_error", str(said)
    if isinstance(said, BaseException):
        raise said
    return "done", ""


async def _converse(agent: Agent, world: World, line: Line) -> None:
    async with agent.open(world, line.endpoint) as answer:
        message: str | None = world.opening
        while message is not None:
            message = await world.respond(await answer(message))
