"""The remote session of `longrein worker`. AgentCore's contract gives an app the endpoint, but no control URL."""

import asyncio
from contextlib import suppress
from typing import Any

import aiohttp

from longrein.core.agent import Endpoint
from longrein.core.chat import Rules
from longrein.core.episode import Outcome
from longrein.core.errors import Fault
from longrein.runners.agentcore.contract import Rollout
from longrein.runners.remote_session import RemoteSession

_POLL_SECONDS = 5.0
_MAX_MISSES = 24


class WorkerSession(RemoteSession):
    def __init__(self, rollout: Rollout) -> None:
        hints, most = rollout.longrein, rollout.sampling_params.get("max_tokens")
        rules, url = Rules(hints.seed, 1.0, most if isinstance(most, int) else 1024), rollout.base_url.rstrip("/")
        known = hints.native_tools, rollout.api_key, hints.context, rules.max_reply_tokens
        super().__init__(Endpoint(url, rollout.model_id, *known), rules, hints.reference, None, was_called=True)
        self._closed = asyncio.Event()

    async def wait_for_limit(self, seconds: float) -> Outcome:
        """Raises Fault once the trainer has ended the episode, or has been gone for two minutes."""
        misses, headers = 0, {"Authorization": f"Bearer {self.endpoint.api_key}"}
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(30), headers=headers) as http:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closed.wait(), _POLL_SECONDS)
                    return "done"
                try:
                    async with http.get(f"{self.endpoint.base_url}/models") as answer:
                        misses, ended = 0, "No episode is running" in await answer.text(errors="replace")
                except (aiohttp.ClientError, TimeoutError):
                    misses, ended = misses + 1, misses >= _MAX_MISSES
                if ended:
                    raise Fault("the trainer has ended the episode, or is gone")

    async def _call(self, method: str, *arguments: Any) -> None:
        if method == "close":
            self._closed.set()
