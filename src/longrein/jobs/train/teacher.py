"""The teacher of on-policy distillation. An embedded one runs in the learner, and servers are asked from here."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import numpy as np
from transformers import AutoTokenizer

from longrein.algorithms.examples import Example
from longrein.core.errors import InputError, JobError
from longrein.core.loss import Teacher
from longrein.core.tokens import Tokens
from longrein.engines.model import ModelSpec
from longrein.engines.policy import Policy
from longrein.engines.servers import Servers
from longrein.engines.servers.api import Api, Http, ServerError
from longrein.learner.tree import depth_first

_KEY = "algorithm.loss.teacher"
_PROBE = "def f(x):\n    return x + 1024  # Is this the same tokenizer? Größe, 你好."
_REQUESTS_PER_SERVER, _ATTEMPTS = 8, 4


def fetch_teacher(policy: ModelSpec, teacher: Teacher | None) -> Path | None:
    """Return the folder of an embedded teacher, which is downloaded if need be."""
    try:
        return replace(policy, name=teacher.model).fetch() if teacher and teacher.model else None
    except InputError as error:
        raise InputError(f"{_KEY}.{error}") from None


def check_embedded(spec: ModelSpec, folder: Path, policy: Policy) -> None:
    if AutoTokenizer.from_pretrained(folder).get_vocab() != policy.template.tokenizer.get_vocab():
        raise InputError(f"{_KEY}.model: {folder} has another tokenizer than the model, so it cannot score its tokens")
    _check_context(replace(spec, max_context=None).describe(folder).context, policy)


@dataclass(frozen=True)
class TeacherServers:
    apis: Sequence[Api]

    async def scored(self, batch: Sequence[Example]) -> list[Example]:
        """Add the teacher's logprobs. Calls that continue each other take one request."""
        if any(example.call.images for example in batch):
            raise InputError(f"{_KEY}.urls: a prompt has an image, which only an embedded teacher scores; set model")
        scored, slots = list(batch), asyncio.Semaphore(_REQUESTS_PER_SERVER * len(self.apis))

        async def score(first: int, tokens: Tokens, numbers: Sequence[int]) -> None:
            start = min(len(batch[number].call.prompt) for number in numbers)
            async with slots:
                logprobs = np.array(await self._ask(first, tokens, start), np.float32)
            for number in numbers:
                call = batch[number].call
                own = logprobs[len(call.prompt) - start :][: len(call.reply.ids)]
                scored[number] = replace(batch[number], teacher_logprobs=own)

        async with asyncio.TaskGroup() as group:
            for first, (tokens, _, numbers) in enumerate(depth_first(example.call.tokens for example in batch)):
                group.create_task(score(first, tokens, list(numbers)))
        return scored

    async def _ask(self, first: int, tokens: Tokens, start: int) -> Sequence[float]:
        """Each attempt goes to the next server."""
        for attempt in range(_ATTEMPTS):
            api = self.apis[(first + attempt) % len(self.apis)]
            await asyncio.sleep(2**attempt - 1)
            try:
                return await api.score(tokens, start)
            except ServerError as error:
                cause = f"{api.http.url}: {error}"
        raise JobError(f"{_KEY}: {cause}")


@asynccontextmanager
async def open_servers(teacher: Teacher, policy: Policy) -> AsyncIterator[TeacherServers]:
    """Raises InputError if a server cannot be reached, or cannot score the policy's tokens."""
    engine, ours = teacher.engine, policy.template.tokenizer
    assert isinstance(engine, Servers)
    async with aiohttp.ClientSession() as session:
        apis = [engine.api(Http(session, url, teacher.timeout)) for url in teacher.urls]
        for api in apis:
            try:
                served = await api.describe()
                tokenized = await api.http("/tokenize", {"prompt": _PROBE, "add_special_tokens": False})
            except ServerError as error:
                raise InputError(f"{_KEY}.urls: {api.http.url}: {error}") from None
            if (tokenized or {}).get("tokens") != ours.encode(_PROBE, add_special_tokens=False):
                raise InputError(f"{_KEY}.urls: {served.model} at {api.http.url} has another tokenizer than the model")
            _check_context(served.context - 1, policy)  # A server wants room for a token of its own.
        yield TeacherServers(apis)


def _check_context(context: int, policy: Policy) -> None:
    if context < policy.model.context:
        raise InputError(f"{_KEY}: it can score {context} tokens, so set rollout.max_context to at most that")
