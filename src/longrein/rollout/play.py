"""Playing one episode."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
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
    agent = agent.variant(task.id, line.rules.seed)
    try:
        async with env.open(task, runtime) as world:
            reference = await world.reference() if line.needs_reference else ()
            if reference is None:
                raise Fault("it has no reference solution")
            line.rules = replace(line.rules, tool_names=agent.tool_names, reference=[*map(agent.translate, reference)])
            outcome, detail = await _act(agent, world, line)
            if not line.calls:
                raise Fault(f"the agent made no model call: {line.refusal or detail or outcome}")
            if world.sandbox and world.sandbox.out_of_memory and outcome == "agent_error":
                outcome = "out_of_memory"
            return Result(outcome, await world.grade(), detail)
    except Fault as fault:
        return Result("void", None, str(fault))


async def _act(agent: Agent, world: World, line: Line) -> tuple[Outcome, str]:
    started = asyncio.Event()
    limit = asyncio.create_task(_limit(line, started, agent.timeout or world.timeout or _DEFAULT_TIMEOUT))
    conversation = asyncio.create_task(_converse(agent, world, line, started))
    try:
        await asyncio.wait([limit, conversation], return_when=asyncio.FIRST_COMPLETED)
    finally:
        conversation.cancel()
        line.close()
        started.set()
        ended, said = await asyncio.gather(limit, conversation, return_exceptions=True)

    # The gateway's account comes first: an agent that it refused may fail in any way, or pretend not to.
    if isinstance(ended, BaseException):
        raise ended
    if isinstance(said, Fault):
        raise said
    if ended != "done":
        return ended, str(line.refusal or "") if ended != "max_calls" else ""
    if line.refusal and line.refusal.code == CONTEXT_FULL:
        return "context_full", str(line.refusal)
    if isinstance(said, AgentError | SandboxLost):
        return "agent_error", str(said)
    if isinstance(said, BaseException):
        raise said
    return "done", ""


async def _limit(line: Line, started: asyncio.Event, seconds: float) -> Outcome:
    """Setting the agent up is not its time, unless that never ends."""
    with suppress(TimeoutError):
        await asyncio.wait_for(started.wait(), _DEFAULT_TIMEOUT)
    return await line.limit(seconds)


async def _converse(agent: Agent, world: World, line: Line, started: asyncio.Event) -> None:
    async with agent.open(world, line.endpoint) as answer:
        started.set()
        message: str | None = agent.first_message(world)
        while message is not None:
            message = await world.respond(await answer(message))
