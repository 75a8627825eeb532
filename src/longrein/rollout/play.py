"""Playing one episode."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from longrein.core.agent import Agent, AgentError, AgentKilled, ModelReply
from longrein.core.blame import (
    ERRORS,
    graded,
    grader_error,
    raise_unless_policys,
    recording_tool_errors,
    summary_of,
    traceback_of,
)
from longrein.core.checks import check_prompts, checked_grade, checked_reference, checked_response, checked_usage
from longrein.core.episode import AFTER_CALLS, Message, Outcome
from longrein.core.errors import Fault
from longrein.core.sandbox import Runtime, SandboxLost
from longrein.core.session import BAD_IMAGE, CONTEXT_FULL, GatewaySession, too_late
from longrein.core.transcript import READER, Transcript
from longrein.core.world import Environment, Grade, NewConversation, Task, World, as_text
from longrein.sandboxes.defaults import with_mounts
from longrein.system.background import in_background
from longrein.system.clock import pace_of, tick_for

log = logging.getLogger(__name__)

NO_REFERENCE = "it has no reference solution"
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
    tool_errors: Sequence[str] = ()


async def play(env: Environment[Any], task: Task, runtime: Runtime, agent: Agent, session: GatewaySession) -> Result:
    """Open the World, let the agent act until it ends or reaches a limit, and grade what it left."""
    agent, world, result, acted = agent.variant(task.id, session.rules.seed), None, None, None
    user_replies: list[Message] = []
    with recording_tool_errors() as tool_errors:
        try:
            async with _bounded(agent), env.open(task, with_mounts(runtime, agent.sandbox_mounts())) as world:
                await _begin(world, agent, session)
                _note_user_replies(user_replies, world, session)
                result = await _act(agent, world, session, user_replies)
                if not (session.was_called or (session.refusal and session.refusal.code == BAD_IMAGE)):
                    raise Fault(f"the agent made no model call: {session.refusal or result.detail or result.outcome}")
                if world.sandbox and world.sandbox.out_of_memory and result.outcome == "agent_error":
                    result = replace(result, outcome="out_of_memory")
                acted = time.monotonic()
                result = replace(result, grade=result.grade or await _grade(world, session, result.outcome))
        except ERRORS as error:
            result = _after_error(error, result, session)
    if world:
        _note_user_replies(user_replies, world, session)
    usage = checked_usage(world.usage) if world else {}
    grading = time.monotonic() - acted if acted else 0.0
    return replace(result, usage=usage, grading=grading, user_replies=user_replies, tool_errors=tool_errors)


async def _begin(world: World, agent: Agent, session: GatewaySession) -> None:
    await configure_session(session, agent, world)
    if session.rules.user_replies:
        world.user_replies = session.rules.user_replies
    await world.begin(session.rules.seed)
    check_prompts(world)


def _note_user_replies(noted: list[Message], world: World, session: GatewaySession) -> None:
    """Note when the user's new replies came, so that a branch replays only those before its fork."""
    noted += ({**reply, AFTER_CALLS: session.answered} for reply in world.user_replies[len(noted) :])


def _after_error(error: BaseException, so_far: Result | None, session: GatewaySession) -> Result:
    """Until the model is called, no error is the policy's: the machine's make the episode void, and others are bugs."""
    try:
        raise_unless_policys(error)
    except Fault as fault:
        return Result("void", None, str(fault))
    if not session.was_called:
        if isinstance(error, OSError | SandboxLost):
            return Result("void", None, summary_of(error))
        raise error
    if not so_far and too_late(session):  # The last resort has struck while the agent waited for the engine.
        return Result("void", None, summary_of(error))
    if so_far and so_far.grade:
        log.warning("A World failed as it was closed, and keeps its grade: %s", summary_of(error))
        return so_far
    return replace(so_far or Result("timeout", None), grade=grader_error(error))


@asynccontextmanager
async def _bounded(agent: Agent) -> AsyncIterator[None]:
    seconds = max(LONGEST_ATTEMPT, 10 * (agent.timeout or 0))
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise TimeoutError(f"the episode did not end within {seconds:g} s: does the environment's code hang?") from None


async def _grade(world: World, session: GatewaySession, outcome: Outcome) -> Grade:
    async def read() -> Transcript:
        return Transcript(**await session.transcript(), outcome=outcome)

    reader = READER.set(read)
    try:
        return checked_grade(await graded(world.grade()))
    finally:
        READER.reset(reader)


async def configure_session(session: GatewaySession, agent: Agent, world: World | None) -> None:
    """Tell the session the agent's limit, its tools' names, and the reference solution if it needs that."""
    reference = checked_reference(await world.reference()) if world and session.needs_reference else ()
    if reference is None:
        raise Fault(NO_REFERENCE)
    actions = agent.translate_all(reference)
    await session.update_rules(
        replace(session.rules, max_calls=agent.max_calls, tool_names=agent.tool_names, reference=actions)
    )


async def _act(agent: Agent, world: World, session: GatewaySession, user_replies: list[Message]) -> Result:
    """Play the conversation. Its result has a grade only if the World has failed on a reply."""
    started = asyncio.Event()
    limit = asyncio.create_task(_limit(session, world, started, agent.timeout or world.timeout or DEFAULT_TIMEOUT))
    conversation = asyncio.create_task(_converse(agent, world, session, started, user_replies))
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
    # A policy that kills its agent or wrecks its sandbox breaks the connection, however fast the engine is.
    is_wrecked = isinstance(said, AgentKilled | SandboxLost) or (world.sandbox and world.sandbox.out_of_memory)
    if too_late(session) and not is_wrecked:
        raise Fault(str(session.refusal))
    if isinstance(said, ERRORS):
        said = _agent_error(said, session)
    grade = said.grade if isinstance(said, Result) else None
    if ended != "done":
        return Result(ended, grade, str(session.refusal or "") if ended != "max_calls" else "")
    if session.refusal and session.refusal.code == CONTEXT_FULL:
        return Result("context_full", grade, str(session.refusal))
    if isinstance(said, BaseException):
        raise said
    return said


def _agent_error(error: BaseException, session: GatewaySession) -> Result:
    if isinstance(error, AgentError | SandboxLost):
        return Result("agent_error", None, str(error))
    raise_unless_policys(error)
    if not (session.was_called or session.refusal):
        raise error
    session.endpoint.stderr.add(traceback_of(error).encode())
    return Result("agent_error", None, summary_of(error))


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


async def _converse(
    agent: Agent, world: World, session: GatewaySession, started: asyncio.Event, user_replies: list[Message]
) -> Result:
    turns = iter(range(_TURNS_PER_CALL * agent.max_calls))
    while True:
        async with agent.open(world, session.endpoint) as answer:
            started.set()
            message = agent.first_message(world)
            for _ in turns:
                reply = await answer(message)
                reply = reply if isinstance(reply, ModelReply) else as_text(reply)
                await session.set_paused(True)
                try:
                    response = checked_response(await world.respond(reply))
                except SandboxLost:
                    raise
                except ERRORS as error:
                    return Result("done", grader_error(error))
                if len(world.user_replies) > len(user_replies):
                    await session.refresh()
                    _note_user_replies(user_replies, world, session)
                if response is None:
                    return Result("max_turns" if world.out_of_turns else "done", None)
                await session.set_paused(False)
                agent.check_images(message := as_text(response))
                if isinstance(response, NewConversation):
                    world.opening = message
                    break
            else:
                return Result("max_turns", None)
