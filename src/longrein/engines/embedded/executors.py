"""Running the model for the replies under way: on the token tree if it takes one, or else for each reply alone."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from longrein.core.image_keys import ImageKeys
from longrein.core.tokens import Indices, Tokens, as_tokens
from longrein.engines.embedded.cached_attention import CachedAttention
from longrein.engines.embedded.caches import Budget, KvCache, PrefixCache, StateCache
from longrein.engines.embedded.drafts import Drafter
from longrein.engines.embedded.reply import Reply
from longrein.models.attention.blocks import Span
from longrein.models.device import process_threads, upload
from longrein.models.network import Network
from longrein.models.recurrent import Mix

_PREFILL, _CPU_PREFILL = 4096, 1024
"""A forward pass takes at most this many prompt tokens."""
_FREE_ROWS, _CPU_FREE_ROWS = 128, 24
"""A pass of so few tokens mostly waits for its weights, so drafts may fill it up to these."""
_LONGEST_DRAFT = 4


class Executor(Protocol):
    """Holds the model's state for the replies under way: that of all their tokens but the last."""

    def admit(self, replies: Sequence[Reply]) -> Sequence[Reply]:
        """Take on as many as there is room for, the first ones first."""

    def decode(self, replies: Sequence[Reply]) -> Tensor:
        """Feed each its last token, and any draft that it sets. Gives the logits after each token fed, in order."""

    def release(self, reply: Reply) -> None: ...

    def clear(self) -> None:
        """Drop all state, since the weights that made it are going."""


class TreeExecutor:
    """Runs all replies in one batch, on a KV cache in which they share their prefixes."""

    def __init__(self, network: Network, budget: Budget) -> None:
        self._network, self._budget = network, budget
        is_cpu, is_fixed = network.device.type == "cpu", process_threads().is_fixed
        self._chunk = _CPU_PREFILL if is_cpu else _PREFILL
        # A hybrid's recurrent states can neither be taken back after a draft, nor be made and used in one pass.
        mixes_passes = not (network.empty_states or is_fixed)
        self._free_rows = (_CPU_FREE_ROWS if is_cpu else _FREE_ROWS) if mixes_passes else 0
        self._defers_prefill = mixes_passes and is_cpu  # A GPU would copy all the keys of such a pass.
        self._kv_cache = KvCache(network, budget.store)
        self._logits = network.head(network.module.dtype)
        self._tokens = np.zeros(budget.store, np.int64)
        """The prompt token in each slot."""
        self.prefilled = 0
        """How many prompt tokens it has had to compute."""
        self.clear()

    def clear(self) -> None:
        self._cache = PrefixCache(self._budget.store)
        self._kv_cache.clear()
        self._keys = ImageKeys()
        self._positions: Indices | None = None
        """M-RoPE's positions [slots, 3], once an image has made them differ from the depths."""
        empty, device = self._network.empty_states, self._network.device
        self._states = StateCache(empty, self._budget.states, device) if empty else None
        self._slots: dict[Reply, Indices] = {}
        self._drafter = Drafter()
        self._pending: Sequence[Span] = ()
        """The last chunk of a prefill, if it is deferred to share the pass of the next decoding step."""
        self._twin: dict[Reply, Reply] = {}
        """Replies with the same twin were alike before the last step, as a group's are at first."""

    def admit(self, replies: Sequence[Reply]) -> Sequence[Reply]:
        """Reserve slots for the replies, and prefill them. `decode` must come next.

        A prompt is remembered before it is computed, so those that arrive together share it too.
        """
        prompts = dict[Reply, tuple[Indices, int]]()
        twins = dict[tuple[bytes, int], Reply]()
        for reply in replies[: self._budget.states - len(self._slots)] if self._states else replies:
            tokens = self._keyed(reply)[:-1]
            reserved = self._cache.reserve(tokens, len(reply.prompt) + reply.sampling.max_tokens - 1)
            if reserved is None:
                break
            slots, cached = reserved
            self._slots[reply] = slots
            prompts[reply] = (slots[: len(tokens)], cached)
            self._tokens[slots[: len(tokens)]] = tokens
            self._place(tokens, slots)
            self._cache.remember(tokens, slots[: len(tokens)])
            self._twin[reply] = twins.setdefault((tokens.tobytes(), len(slots)), reply)
            if self._states:
                self._states.forget(slots[cached:])
        self._kv_cache.hold(self._cache.used)
        if self._states:
            self._prefill(self._states.plan(list(prompts.values())))
            self._states.finish_prefill({reply: path for reply, (path, _) in prompts.items()})
        else:
            self._prefill([Span(path, len(path) - cached) for path, cached in prompts.values()])
        return list(prompts)

    def decode(self, replies: Sequence[Reply]) -> Tensor:
        """Replies that are alike so far are computed once. Sorting makes neighbours of those that share keys."""
        alike: dict[tuple[Reply, int, int], Reply] = {}
        self._twin |= {reply: alike.setdefault((self._twin[reply], len(reply), reply.last), reply) for reply in replies}
        distinct = sorted(alike.values(), key=lambda reply: self._slots[reply][: len(reply)].tobytes())
        pending, self._pending = self._pending, ()
        before = _new_slots(pending)
        self._draft(distinct, self._free_rows - len(before))
        for reply in replies:
            reply.draft = self._twin[reply].draft

        spans = {r: Span(self._slots[r][: len(r) + len(r.draft)], 1 + len(r.draft)) for r in replies}
        firsts = dict(zip(distinct, accumulate((spans[reply].new for reply in distinct), initial=0), strict=False))
        sources = np.array([firsts[self._twin[reply]] + row for reply in replies for row in range(spans[reply].new)])
        rows = upload(sources, self._network.device)
        tokens = np.concatenate([self._tokens[before], *([reply.last, *reply.draft] for reply in distinct)])
        order = np.argsort(sources)
        stores = np.r_[: len(before), len(before) + sources[order]], np.r_[before, _new_slots(spans.values())[order]]
        mix = self._decoding(replies, distinct, rows)
        hidden = self._forward([*pending, *(spans[reply] for reply in distinct)], tokens, stores, mix)
        return self._logits(hidden[len(before) :]).index_select(0, rows)

    def release(self, reply: Reply) -> None:
        slots, tokens = self._slots.pop(reply), self._keyed(reply)[:-1]
        del self._twin[reply]
        if self._states:
            self._states.snapshot(reply, int(slots[len(tokens) - 1]))
        self._drafter.remember(reply.tokens, len(reply.ids))
        self._cache.remember(tokens, slots[: len(tokens)])
        self._cache.release(slots)

    def _draft(self, replies: Sequence[Reply], rows: int) -> None:
        each = min(rows // len(replies) - 1, _LONGEST_DRAFT)
        for reply in replies:
            most = min(each, len(self._slots[reply]) - len(reply))
            reply.draft = self._drafter.draft(reply.tokens, most) if most > 0 else []

    def _keyed(self, reply: Reply) -> Tokens:
        return self._keys.keyed(reply.tokens, reply.sampling.images)

    def _place(self, tokens: Tokens, slots: Indices) -> None:
        """Note the positions of a sequence that starts with these tokens, and goes on as text."""
        if not self._keys:
            return
        positions = self._network.tower.positions(self._keys, np.pad(tokens, (0, len(slots) - len(tokens))))
        if positions is None:
            return
        if self._positions is None and (tokens < 0).any():
            self._positions = np.zeros((self._budget.store, 3), np.int64)
            for earlier in self._slots.values():  # None of the others has an image.
                self._positions[earlier] = np.arange(len(earlier))[:, None]
        if self._positions is not None:
            self._positions[slots] = positions

    def _prefill(self, spans: Sequence[Span]) -> None:
        """Prefill the spans, a chunk at a time."""
        starts = [(span.path, start) for span in spans for start in range(span.start, len(span.path), self._chunk)]
        work = [Span(path[: start + self._chunk], min(self._chunk, len(path) - start)) for path, start in starts]
        while work:
            count = int(np.searchsorted(np.cumsum([span.new for span in work]), self._chunk, side="right"))
            chunk, work = work[:count], work[count:]
            self.prefilled += sum(span.new for span in chunk)
            if work or not self._defers_prefill:
                self._prefill_chunk(chunk)
            else:
                self._pending = chunk

    def _prefill_chunk(self, spans: Sequence[Span]) -> None:
        slots = _new_slots(spans)
        mix = self._states.prefilling(spans) if self._states else None
        self._forward(spans, self._tokens[slots], (np.arange(len(slots)), slots), mix)

    def _decoding(self, replies: Sequence[Reply], distinct: Sequence[Reply], rows: Tensor) -> Mix | None:
        """Return how the recurrent layers run in this decoding step.

        Each reply has states of its own, also while it is like another.
        """
        if not (states := self._states):
            return None
        states.arrange(replies)
        place = {reply: number for number, reply in enumerate(replies)}
        places = upload(np.array([place[reply] for reply in distinct]), self._network.device)
        return lambda mixer, hidden: states.decode(mixer, hidden[0, rows, None])[None, places, 0]

    def _forward(
        self, spans: Sequence[Span], tokens: Indices, stores: tuple[Indices, Indices], mix: Mix | None
    ) -> Tensor:
        """Return the hidden states of the spans' new tokens. `stores` are rows, and the slots for their keys."""
        device = self._network.device
        attend = CachedAttention(self._kv_cache.layers, spans, stores, device)
        positions = attend.paths.positions
        if self._positions is not None:
            positions = upload(self._positions[_new_slots(spans)], device)
        features = self._network.tower.embeddings(self._keys, tokens) if self._keys else None
        return self._network.forward_tree(upload(tokens, device), positions, attend, mix, features)


def _new_slots(spans: Iterable[Span]) -> Indices:
    return np.concatenate([np.arange(0), *(span.path[-span.new :] for span in spans)])


class PlainExecutor:
    """Runs each reply alone, on the model's own cache. It serves models that cannot take a tree."""

    def __init__(self, network: Network, budget: Budget) -> None:
        self._network, self._capacity = network, budget.store
        self._module = network.with_output_layer(network.module, network.module.dtype)
        self._caches: dict[Reply, Any] = {}

    def admit(self, replies: Sequence[Reply]) -> Sequence[Reply]:
        """Admit the replies that fit.

        Each counts with the longest that it may become, and as if every layer kept keys.
        """
        for number, reply in enumerate(replies):
            if reply.sampling.images:
                raise self._network.no_images()
            if sum(len(each.prompt) + each.sampling.max_tokens for each in [*self._caches, reply]) > self._capacity:
                return replies[:number]
            self._caches[reply] = None
        return replies

    def decode(self, replies: Sequence[Reply]) -> Tensor:
        return torch.stack([self._decode(reply) for reply in replies])

    def release(self, reply: Reply) -> None:
        self._caches.pop(reply, None)

    def clear(self) -> None:
        self._caches.clear()

    def _decode(self, reply: Reply) -> Tensor:
        network = self._network
        rope = getattr(network.config, "rope_parameters", None) or {}
        if network.length_matters and len(reply) - 1 == rope.get("original_max_position_embeddings"):
            self._caches[reply] = None  # from this length on, all positions are encoded another way
        cache = self._caches.get(reply)
        tokens = upload(reply.tokens if cache is None else as_tokens([reply.last]), network.device).long()[None]
        output = self._module(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        self._caches[reply] = getattr(output, "cache", None)
        logits: Tensor = output.logits[0, -1, : network.vocabulary].float()
        return logits
