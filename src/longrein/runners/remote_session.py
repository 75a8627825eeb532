"""A Line as a worker has it. The trainer's gateway keeps the record, the limits and the clock."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import aiohttp

from longrein.core.agent import Endpoint
from longrein.core.chat import Rules
from longrein.core.episode import Call, Outcome
from longrein.core.errors import Fault
from longrein.runners.agentcore.contract import Rollout

_PULSE = 5.0
_MOST_MISSES = 24


class RemoteSession:
    calls: Sequence[Call] = ()
    refusal = None
    cut = False

    def __init__(self, rollout: Rollout) -> None:
        hints, most = rollout.longrein, rollout.sampling_params.get("max_tokens")
        self.needs_reference = hints.reference
        self.rules = Rules(hints.seed, 1.0, most if isinstance(most, int) else 1024)
        self.endpoint = Endpoint(
            rollout.base_url.rstrip("/"),
            rollout.model_id,
            hints.native_tools,
            rollout.api_key,
            hints.context,
            self.rules.max_reply_tokens,
        )
        self._closed = asyncio.Event()

    async def update_rules(self, rules: Rules) -> None:
        self.rules = rules

    async def limit(self, seconds: float) -> Outcome:
        """Raises Fault once the trainer has ended the episode, or has been gone for two minutes."""
        misses, headers = 0, {"Authorization": f"Bearer {self.endpoint.api_key}"}
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(30), headers=headers) as http:
            while not await self._closes_within(_PULSE):
                try:
                    async with http.get(f"{self.endpoint.base_url}/models") as answer:
                        misses, ended = 0, "No episode is running" in await answer.text(errors="replace")
                except (aiohttp.ClientError, TimeoutError):
                    misses, ended = misses + 1, misses >= _MOST_MISSES
                if ended:
                    raise Fault("the trainer has ended the episode, or is gone")
        return "done"

    def waiting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def set_pace(self, pace: float) -> None:
        """The contract has no call for it."""

    def close(self) -> None:
        self._closed.set()

    async def _closes_within(self, seconds: float) -> bool:
        try:
            return await asyncio.wait_for(self._closed.wait(), seconds)
        except TimeoutError:
            return False
