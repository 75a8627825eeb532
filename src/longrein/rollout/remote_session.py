"""A client for a gateway session on another machine. The gateway keeps the record, the limits and the clock."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import aiohttp

from longrein.core.agent import Endpoint
from longrein.core.chat import Rules
from longrein.core.episode import Call, Message, OtherCall, Outcome, RefusedRequest
from longrein.core.errors import Fault
from longrein.core.session import Refused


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

    async def update_rules(self, rules: Rules) -> None:
        self.rules = rules
        await self._call("update_rules", asdict(rules))

    async def set_paused(self, paused: bool) -> None:
        await self._call("set_paused", paused)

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
        await self._call("close")

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            async with aiohttp.request("POST", f"{self.control_url}/{method}", json=arguments) as response:
                answer = await response.json()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise Fault(f"the trainer's gateway cannot be reached: {type(error).__name__}") from None
        if "error" in answer:
            raise Fault(answer["error"]["message"])
        self.was_called, self.answered = answer["was_called"], answer["answered"]
        self.refusal = answer["refusal"] and Refused(*answer["refusal"])
        return answer["result"]
