"""Playing one episode."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from longrein.core.agent import Agent, AgentError
from longrein.core.checks import check_prompts, checked_grade, checked_message, checked_reference, checked_usage
from longrein.core.episode import Message, Outcome
from longrein.core.errors import Fault
from longrein.core.sandbox import Runtime, SandboxLost
from longrein.core.session import CONTEXT_FULL, GatewaySession
from longrein.core.transcript import READER, Transcript
from longrein.core.world import Environment, Grade, NewConversation, Task, World, as_text
from longrein.sandboxes.defaults import with_mounts
from longrein.system.background import in_background
from longrein.system.clock import pace_of, tick_for

DEFAULT_TIMEOUT = 1800.0
LONGEST_ATTEMPT = 86_400.0
"""The last resort, for an environment's own code that never returns. It is at least ten times `agent.timeout`."""
_TURNS_PER_CALL = 10
"""An agent may answer its user without the model, and so pass by `max_calls`. It may not do so for ever."""


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    grade: Grade | None
    detail: str = ""
    usage: Mapping[str, int] = field(default_factory=dict)
    lost: bool = False
    """Whether it is void because its machine went away, which says nothing about the task."""
    grading: float = 0.0
    """The seconds that it took to grade the World and to close it."""
    user_replies: Sequence[Message] = ()


async def play(env: Environment[Any], task: Task, runtime: Runtime, agent: Agent, session: GatewaySession) -> Result:
    """Open the World, let the agent act until it ends or reaches a limit, and grade what it left."""
    agent, world = agent.variant(task.id, session.rules.seed), None
    try:
        async with _bounded(agent), env.open(task, with_mounts(runtime, agent.sandbox_mounts())) as world:
            await configure_session(session, agent, world)
            if session.rules.user_replies:
                world.user_replies = session.rules.user_replies
            await world.begin(session.rules.seed)
            check_prompts(world)
            if world.earlier_messages and not agent.takes_earlier_messages:
                raise Fault(
                    f"the task's prompt has several turns, and {agent.kind} cannot start from those; take basic"
                )
            outcome, detail = await _act(agent, world, session)
            if not session.was_called:
                raise Fault(f"the agent made no model call: {session.refusal or detail or outcome}")
            if world.sandbox and world.sandbox.out_of_memory and outcome == "agent_error":
                outcome = "out_of_memory"
            acted, grade = time.monotonic(), await _grade(world, session, outcome)
        usage, grading = checked_usage(world.usage), time.monotonic() - acted
        return Result(outcome, grade, detail, usage, grading=grading, user_replies=world.user_replies)
    except (Fault, OSError, SandboxLost) as fault:  # a sandbox that is lost here was lost before the agent began
        cause = str(fault) if isinstance(fault, Fault) else f"{type(fault).__name__}: {fault}"
        usage, replies = (checked_usage(world.usage), world.user_replies) if world else ({}, ())
        return Result("void", None, cause, usage, user_replies=replies)


@asynccontextmanager
async def _bounded(agent: Agent) -> AsyncIterator[None]:
    seconds = max(LONGEST_ATTEMPT, 10 * (agent.timeout or 0))
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise Fault(f"the episode did not end within {seconds:g} s: does the environment's code hang?") from None


async def _grade(world: World, session: GatewaySession, outcome: Outcome) -> Grade:
    async def read() -> Transcript:
        return Transcript(**await session.transcript(), outcome=outcome)

    reader = READER.set(read)
    try:
        grade = await world.grade()
    except SandboxLost as error:
        return Grade(0.0, False, "no_result", log=str(error))
    finally:
        READER.reset(reader)
    return checked_grade(grade)


async def configure_session(session: GatewaySession, agent: Agent, world: World | None) -> None:
    """Tell the session the agent's limit, its tools' names, and the reference solution if it needs that."""
    reference = checked_reference(await world.reference()) if world and session.needs_reference else ()
    if reference is None:
        raise Fault("it has no reference solution")
    actions = agent.translate_all(reference)
    await session.update_rules(
        replace(session.rules, max_calls=agent.max_calls, tool_names=agent.tool_names, reference=actions)
    )


async def _act(agent: Agent, world: World, session: GatewaySession) -> tuple[Outcome, str]:
    started = asyncio.Event()
    limit = asyncio.create_task(_limit(session, world, started, agent.timeout or world.timeout or DEFAULT_TIMEOUT))
    conversation = asyncio.create_task(_converse(agent, world, session, started))
    try:
        await asyncio.wait([limit, conversation], return_when=asyncio.FIRST_COMPLETED)
    finally:
        conversation.cancel()
        with suppress(Fault):  # a gateway that cannot be reached ends `limit` too
            await session.close()
        started.set()
        ended, said = await asyncio.gather(limit, conversation, return_exceptions=True)

    # The gateway's account comes first: an agent that it refused may fail in any way, or pretend not to.
    if isinstance(ended, BaseException):
        raise ended
    if isinstance(said, Fault):
        raise said
    if ended != "done":
        return ended, str(session.refusal or "") if ended != "max_calls" else ""
    if session.refusal and session.refusal.code == CONTEXT_FULL:
        return "context_full", str(session.refusal)
    if isinstance(said, AgentError | SandboxLost):
        return "agent_error", str(said)
    if isinstance(said, BaseException):
        raise said
    return said, ""


async def _limit(session: GatewaySession, world: World, started: asyncio.Event, seconds: float) -> Outcome:
    """Wait for one of the episode's limits. The agent's set-up does not count as its time, unless it hangs."""
    with suppress(TimeoutError):
        await asyncio.wait_for(started.wait(), DEFAULT_TIMEOUT)
    async with in_background(_follow_pace(session, world, tick_for(seconds))):
        return await session.wait_for_limit(seconds)


async def _follow_pace(session: GatewaySession, world: World, tick: float) -> None:
    pace = 1.0
    while True:
        before, pace = pace, min(map(pace_of, [world.sandbox, *session.endpoint.hosts]))
        if pace != before:
            with suppress(Fault):
                await session.set_pace(pace)
        await asyncio.sleep(tick)


async def _converse(agent: Agent, world: World, session: GatewaySession, started: asyncio.Event) -> Outcome:
    turns = iter(range(_TURNS_PER_CALL * agent.max_calls))
    while True:
        async with agent.open(world, session.endpoint) as answer:
            started.set()
            message = agent.first_message(world)
            for _ in turns:
                reply = await answer(message)
                await session.set_paused(True)
                if (response := await world.respond(as_text(reply))) is None:
                    return "max_turns" if world.out_of_turns else "done"
                await session.set_paused(False)
                if isinstance(response, NewConversation):
                    world.opening = str(response)
                    break
                message = checked_message(response, "respond()")
            else:
                return "max_turns"
