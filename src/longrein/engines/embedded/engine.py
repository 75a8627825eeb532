"""The embedded engine batches continuously: replies join and leave between one token and the next."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import AutoTokenizer

from longrein.core.engine import Model, Sample, Sampling, Weights
from longrein.core.errors import Fault
from longrein.core.tokens import Tokens
from longrein.engines.embedded.caches import Budget
from longrein.engines.embedded.executors import Executor, PlainExecutor, TreeExecutor
from longrein.engines.embedded.layers import attach_adapter, fuse_norms, pack_weights
from longrein.engines.embedded.reply import Reply, sample_tokens
from longrein.models.device import choose, release_memory, tune
from longrein.models.network import Network
from longrein.system.background import OwnThread, in_background, in_own_thread

log = logging.getLogger(__name__)
T = TypeVar("T")


class EmbeddedEngine:
    """The model, the executor and the two lists of replies are touched by one thread at a time."""

    def __init__(self, model: Model, max_batch: int, cache_bytes: int | None) -> None:
        self._model = model
        self._max_batch = max_batch
        self._cache_bytes = cache_bytes
        device, dtype = choose(model.device, model.precision)
        tune(device)
        self._network = Network(model, device, dtype)
        pack_weights(self._network.module.requires_grad_(False), whole_layers=not self._network.why_no_tree)
        self._adapter: list[RemovableHandle] = []
        if self._network.why_no_tree:
            log.info("Sampling each reply alone, with no shared prefixes: %s.", self._network.why_no_tree)
        else:
            fuse_norms(self._network.module)
        self.executor: Executor | None = None
        """The executor is made when it is needed, so that its cache takes only what a learner leaves."""
        self._is_asleep = False
        self._version = 0
        self._waiting: list[Reply] = []
        self._running: list[Reply] = []
        self._arrivals: asyncio.Queue[Reply] = asyncio.Queue()
        self._turn = asyncio.Lock()

    def running(self) -> AbstractAsyncContextManager[None]:
        return in_background(self._serve())

    async def generate(self, prompt: Tokens, sampling: Sampling) -> Sample:
        assert 0 < len(prompt) < len(prompt) + sampling.max_tokens <= self._model.context
        reply = Reply(prompt, sampling)
        self._arrivals.put_nowait(reply)
        return await reply.future

    async def update(self, weights: Weights) -> None:
        if not self._is_asleep:
            await self._turn.acquire()
        try:
            await in_own_thread(self._load, weights)
        finally:
            self._is_asleep = False
            self._turn.release()

    async def sleep(self) -> None:
        """Free the device for the learner.

        It keeps the turn until `update`, which brings back all the weights that it drops.
        """
        if self._model.colocation and 0 in self._model.colocation.devices and not self._is_asleep:
            await self._turn.acquire()
            self._is_asleep = True
            await in_own_thread(self._free)

    async def _serve(self) -> None:
        while True:
            first = await self._arrivals.get()
            with OwnThread() as thread:
                await self._until_idle(thread, [first])

    async def _until_idle(self, thread: OwnThread, arrived: list[Reply]) -> None:
        unfinished: set[Reply] = set()
        try:
            while arrived or unfinished:
                arrived += [self._arrivals.get_nowait() for _ in range(self._arrivals.qsize())]
                unfinished.update(arrived)
                for reply in await self._in(thread, self._step, arrived):
                    if not reply.future.done():
                        reply.future.set_result(reply.sample())
                    unfinished.remove(reply)
                arrived = []
        except Exception as error:
            log.debug("The engine failed.", exc_info=True)
            for reply in unfinished:
                if not reply.future.done():
                    reply.future.set_exception(Fault(f"the engine failed: {error}"))
            await self._in(thread, self._drop_all)

    def _step(self, arrived: Sequence[Reply]) -> list[Reply]:
        """Sample at least one more token for each running reply. Return those that have ended or were cancelled."""
        self._waiting += arrived
        ended = [reply for reply in self._waiting if reply.future.cancelled()]
        self._waiting = [reply for reply in self._waiting if reply not in ended]
        self.executor = self.executor or self._new_executor()
        admitted = self.executor.admit(self._waiting[: self._max_batch - len(self._running)])
        self._running += admitted
        del self._waiting[: len(admitted)]
        if not self._running:
            return ended

        replies, self._running = self._running, []
        logits = self.executor.decode(replies)
        places = [(reply, ahead) for reply in replies for ahead in range(1 + len(reply.draft))]
        drawn = zip(*sample_tokens(logits, places), strict=True)
        for reply in replies:
            if self._extend(reply, list(islice(drawn, 1 + len(reply.draft)))):
                self.executor.release(reply)
                ended.append(reply)
            else:
                self._running.append(reply)
        return ended

    def _extend(self, reply: Reply, drawn: Sequence[tuple[int, float]]) -> bool:
        """Add the tokens that were drawn, up to the first that is not the draft's. Return whether the reply ends."""
        for (token, logprob), guess in zip_longest(drawn, reply.draft):
            reply.ids.append(token)
            reply.logprobs.append(logprob)
            reply.versions.append(self._version)
            if self._has_ended(reply):
                return True
            if token != guess:
                break
        return False

    def _has_ended(self, reply: Reply) -> bool:
        sampling = reply.sampling
        if reply.future.cancelled() or reply.last in sampling.stop_ids or len(reply.ids) == sampling.max_tokens:
            return True
        return bool(sampling.stop_texts) and sampling.ends_with_text(reply.ids, self._tokenizer.decode)

    def _new_executor(self) -> Executor:
        budget = Budget.of(self._network, self._cache_bytes, self._model)
        return (PlainExecutor if self._network.why_no_tree else TreeExecutor)(self._network, budget)

    @torch.no_grad()
    def _load(self, weights: Weights) -> None:
        """Load new weights. Replies under way are prefilled again, since no cached key may outlive its weights."""
        self._waiting = self._running + self._waiting
        self._running = []
        if self.executor:
            self.executor.clear()
        has_base = bool(self._adapter)
        self._detach_adapter()
        if weights.unmerged and self._network.module.dtype != torch.float32:
            if not has_base:
                self._copy(weights.unmerged.base, whole_layers=False)
            self._adapter = attach_adapter(self._network.module, weights.unmerged.adapter)
        else:  # In fp32 a merged adapter loses nothing, and costs nothing.
            self._copy(weights.tensors, whole_layers=not self._network.why_no_tree)
        self._version = weights.version

    def _copy(self, tensors: Mapping[str, Tensor], *, whole_layers: bool) -> None:
        for name, parameter in self._network.module.named_parameters():
            if not parameter.numel():  # Sleep or a compiled layer has taken it.
                parameter.data = parameter.new_empty(tensors[name].shape)
            parameter.copy_(tensors[name])
        pack_weights(self._network.module, whole_layers=whole_layers)

    def _detach_adapter(self) -> None:
        while self._adapter:
            self._adapter.pop().remove()

    def _free(self) -> None:
        self.executor = None
        self._detach_adapter()
        for parameter in self._network.module.parameters():
            parameter.data = parameter.new_empty(0)
        release_memory(self._network.device)

    def _drop_all(self) -> None:
        self._waiting = []
        self._running = []
        self.executor = None

    async def _in(self, thread: OwnThread, work: Callable[..., T], *arguments: Any) -> T:
        async with self._turn:
            return await thread.run(torch.inference_mode()(work), *arguments)

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._model.folder, trust_remote_code=False)
