"""A client for a gateway session on another machine. The gateway keeps the record, the limits and the clock."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import aiohttp

from longrein.core.agent import Endpoint
from longrein.core.chat import Rules
from longrein.core.episode import Call, Message, OtherCall, Outcome, RefusedRequest
from longrein.core.errors import Fault
from longrein.core.session import Refused

_BRIEF = 0.05
"""A pause of fewer seconds is not worth its two requests."""


@dataclass
class RemoteSession:
    endpoint: Endpoint
    rules: Rules
    needs_reference: bool
    control_url: str | None
    calls: list[Call] = field(default_factory=list)
    other_calls: list[OtherCall] = field(default_factory=list)
    refused: list[RefusedRequest] = field(default_factory=list)
    unanswered: Sequence[Message] = ()
    was_called: bool = False
    answered: int = 0
    refusal: Refused | None = None
    cut: bool = False
    http: aiohttp.ClientSession | None = None
    """It keeps its connections open. A new one for each request would cost the gateway as much as the request."""
    _pause_timer: asyncio.TimerHandle | None = field(default=None, init=False)
    _pausing: asyncio.Task[None] | None = field(default=None, init=False)

    async def update_rules(self, rules: Rules) -> None:
        self.rules = rules
        await self._call("update_rules", asdict(rules))

    async def set_paused(self, paused: bool) -> None:
        if paused:
            self._pause_timer = asyncio.get_running_loop().call_later(_BRIEF, self._pause)
        elif pausing := self._take_back_pause():
            await pausing
            await self._call("set_paused", False)

    async def refresh(self) -> None:
        await self._call("refresh")

    async def set_pace(self, pace: float) -> None:
        await self._call("set_pace", pace)

    async def wait_for_limit(self, seconds: float) -> Outcome:
        outcome: Outcome | None = None
        while not outcome:
            outcome = await self._call("wait_for_limit", seconds)
        return outcome

    async def transcript(self) -> dict[str, Any]:
        if not self.control_url:
            raise Fault("this environment's grader reads the transcript, which an app on AgentCore is not given")
        return dict(await self._call("transcript"))

    async def close(self) -> None:
        if pausing := self._take_back_pause():
            await asyncio.gather(pausing, return_exceptions=True)
        await self._call("close")

    def _pause(self) -> None:
        self._pausing = asyncio.create_task(self._call("set_paused", True))

    def _take_back_pause(self) -> asyncio.Task[None] | None:
        """Return the request for it, if that has been made."""
        if self._pause_timer:
            self._pause_timer.cancel()
        pausing, self._pausing = self._pausing, None
        return pausing

    async def _call(self, method: str, *arguments: Any) -> Any:
        assert self.http
        try:
            async with self.http.post(f"{self.control_url}/{method}", json=arguments) as response:
                answer = await response.json()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise Fault(f"the trainer's gateway cannot be reached: {type(error).__name__}") from None
        if "error" in answer:
            raise Fault(answer["error"]["message"])
        self.was_called, self.answered = answer["was_called"], answer["answered"]
        self.refusal = answer["refusal"] and Refused(*answer["refusal"])
        return answer["result"]
