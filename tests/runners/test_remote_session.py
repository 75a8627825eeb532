"""An episode whose runner has only the session's URLs, as on a Ray node."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest

from longrein.agents.basic import Basic
from longrein.core.chat import Rules
from longrein.core.errors import Fault
from longrein.core.world import Grade
from longrein.engines.reference import Reference
from longrein.gateway.config import GatewayConfig
from longrein.gateway.server import Gateway
from longrein.rollout.play import play
from longrein.rollout.remote_session import RemoteSession
from tests.episodes import Counting, ending


@asynccontextmanager
async def sessions():
    async with Reference().open() as responder, Gateway(responder).listening(GatewayConfig()) as gateway:
        with gateway.open(Rules(2**62, 1.0, 500)) as own:
            async with aiohttp.ClientSession() as http:
                yield own, RemoteSession(own.endpoint, own.rules, own.needs_reference, own.control_url, http=http)


@pytest.mark.parametrize(("max_calls", "wanted"), [(4, ("done", 1)), (3, ("max_calls", 0))])
async def test_the_reference_and_the_limits_reach_the_gateway(max_calls, wanted):
    async with sessions() as (own, remote):
        result = await play(Counting(), Counting().load("val")[0], None, Basic(max_calls=max_calls), remote)
    assert (ending(result), len(own.calls)) == (wanted, max_calls)


async def test_the_clock_pauses_and_goes_on_over_several_polls(monkeypatch):
    monkeypatch.setattr("longrein.gateway.server._LONG_POLL_SECONDS", 0.05)
    async with sessions() as (_, remote):
        await remote.set_paused(True)
        limit = asyncio.create_task(remote.wait_for_limit(0.3))
        assert not (await asyncio.wait([limit], timeout=0.6))[0]
        await remote.set_paused(False)
        assert await asyncio.wait_for(limit, 30) == "timeout"


async def test_a_brief_pause_makes_no_request_and_a_refresh_brings_the_count_of_calls():
    async with sessions() as (own, remote):
        own.calls.append(None)
        await remote.set_paused(True)
        await remote.set_paused(False)
        await asyncio.sleep(0.1)
        assert remote.answered == 0
        await remote.refresh()
        assert remote.answered == 1
        assert await asyncio.wait_for(remote.wait_for_limit(0.01), 30) == "timeout"


async def test_the_agents_secret_controls_nothing_and_an_ended_session_is_a_fault():
    async with sessions() as (own, remote):
        url = own.endpoint.base_url.removesuffix("/v1")
        async with aiohttp.request("POST", f"{url}/control/set_paused", json=[True]) as response:
            assert response.status == 404
    async with aiohttp.ClientSession() as remote.http:
        with pytest.raises(Fault, match="cannot be reached"):
            await remote.close()


async def test_a_grader_gets_the_transcript_from_the_gateway(monkeypatch):
    async def grade(world):
        seen = await world.transcript()
        return Grade(0, False, log=f"{seen.calls} {seen.outcome} {seen.messages[-1]['content']}")

    monkeypatch.setattr("tests.episodes.Counter.grade", grade)
    async with sessions() as (_, remote):
        result = await play(Counting(), Counting().load("val")[0], None, Basic(max_calls=2), remote)
    assert result.grade.log == "2 max_calls Two."
