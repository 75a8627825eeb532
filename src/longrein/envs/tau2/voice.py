"""Asking the simulated user's model, or the judge's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from longrein.core.chat import Request, Responder, Tool
from longrein.core.episode import Message
from longrein.core.errors import Fault
from longrein.core.line import Rules, derive_seed
from longrein.core.speaker import Speaker


@dataclass(frozen=True)
class Voice:
    role: str
    speaker: Speaker
    responder: Responder

    async def ask(self, messages: Sequence[Message], tools: Sequence[Tool], seed: int, usage: Counter[str]) -> Message:
        """Raises Refused if its context is full."""
        rules = Rules(seed, self.speaker.temperature, self.speaker.max_tokens)
        seed = derive_seed(seed, self.role, usage[f"{self.role}_calls"])
        try:
            response = await self.responder.respond(Request(list(messages), tools), rules, seed)
        except Fault as fault:
            raise Fault(f"env.{self.role} failed: {fault}") from fault
        used = {"calls": 1, "prompt_tokens": response.prompt_tokens, "reply_tokens": response.reply_tokens}
        usage.update({f"{self.role}_{name}": count for name, count in used.items()})
        return response.message
