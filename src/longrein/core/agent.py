"""What an agent is to longrein: something that answers a user, given a World and a model's address."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from pydantic import PositiveInt

from longrein.core.settings import Seconds, Settings
from longrein.core.world import World


@dataclass(frozen=True)
class Endpoint:
    """Where one episode's model calls go. The secret is in the URL, so any API key works."""

    base_url: str
    model: str
    native_tools: bool
    """Whether the model's own chat template knows tools."""
    api_key: str = "longrein"


Conversation = Callable[[str], Awaitable[str]]
"""Takes the user's next message and gives the agent's reply."""


class AgentError(Exception):
    """The agent gave up or crashed. The World is still graded."""


class Agent(Settings, ABC):
    """The `agent` section. It holds settings and no state, and knows nothing of tokens or training."""

    kind: str
    max_calls: PositiveInt = 100
    """Model calls in an episode."""
    timeout: Seconds | None = None
    """The agent's time, not counting waits for the model. By default the task's own limit, or else 1800."""
    command_timeout: Seconds = 300
    """The time for one tool call."""

    @abstractmethod
    def open(self, world: World, endpoint: Endpoint) -> AbstractAsyncContextManager[Conversation]:
        """Start the agent for one episode. Leaving the context stops it."""
