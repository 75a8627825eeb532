"""Any program that talks to an OpenAI-compatible API, run inside the task's sandbox."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field

from longrein.core.agent import Agent, AgentError, Conversation, Endpoint
from longrein.core.errors import Fault
from longrein.core.world import World

_LAST_WORDS = 2000


def _as_argv(command: Any) -> Any:
    return ["sh", "-c", command] if isinstance(command, str) else command


class Command(Agent):
    kind: str = "command"
    command: Annotated[tuple[str, ...], BeforeValidator(_as_argv), Field(min_length=1)]
    """A program and its arguments, or a line for `sh`. It runs once for each user message, which it gets on standard
    input, with OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL set. Its standard output is the reply."""

    @asynccontextmanager
    async def open(self, world: World, endpoint: Endpoint) -> AsyncIterator[Conversation]:
        sandbox, url = world.sandbox, urlsplit(endpoint.base_url)
        if sandbox is None:
            raise Fault("the command agent needs a task with a sandbox")
        if url.scheme != "http" or not url.hostname:
            raise Fault("the command agent reaches the gateway over plain HTTP; leave gateway.public_url unset")
        port = await sandbox.expose(url.hostname, url.port or 80)
        env = {
            "OPENAI_BASE_URL": url._replace(netloc=f"127.0.0.1:{port}").geturl(),
            "OPENAI_API_KEY": endpoint.api_key,
            "OPENAI_MODEL": endpoint.model,
        }

        async def answer(message: str) -> str:
            done = await sandbox.run(self.command, stdin=message.encode(), env=env)
            if done.status:
                raise AgentError(f"{self.command[0]} ended with status {done.status}: {done.output[-_LAST_WORDS:]}")
            return done.stdout

        yield answer
