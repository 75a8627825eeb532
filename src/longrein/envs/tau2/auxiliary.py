"""Asking the simulated user's model, or the judge's."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from longrein.core.auxiliary import AuxiliaryModel
from longrein.core.chat import Request, Responder, Rules, Tool
from longrein.core.episode import Message
from longrein.core.errors import Fault
from longrein.core.session import derive_seed


@dataclass(frozen=True)
class AuxiliaryClient:
    role: str
    model: AuxiliaryModel
    responder: Responder
    seed: int = 0
    usage: Counter[str] = field(default_factory=Counter)
    """Each episode has a copy of the client, with its own seed and counts."""
    to_replay: deque[Message] = field(default_factory=deque)
    """Stored replies, which it gives before it asks the model."""
    replies: list[Message] = field(default_factory=list)

    async def ask(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Message:
        """Raises Refused if its context is full."""
        self.replies.append(self.to_replay.popleft() if self.to_replay else await self._ask(messages, tools))
        return self.replies[-1]

    async def _ask(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Message:
        rules = Rules(self.seed, self.model.temperature, self.model.max_tokens)
        seed = derive_seed(self.seed, self.role, self.usage[f"{self.role}_calls"])
        try:
            response = await self.responder.respond(Request(list(messages), tools), rules, seed)
        except Fault as fault:
            raise Fault(f"env.{self.role} failed: {fault}") from fault
        used = {"calls": 1, "prompt_tokens": response.prompt_tokens, "reply_tokens": response.reply_tokens}
        self.usage.update({f"{self.role}_{name}": count for name, count in used.items()})
        return response.message
