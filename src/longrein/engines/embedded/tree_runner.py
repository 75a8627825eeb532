"""Runs all replies in one batch, on a KV cache in which they share their prefixes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices
from longrein.engines.embedded.budget import Budget
from longrein.engines.embedded.decode_batch import DecodeBatch, decode_batches
from longrein.engines.embedded.paged_batch import PagedBatch
from longrein.engines.embedded.prefix_cache import PrefixCache
from longrein.engines.embedded.reply import Reply
from longrein.engines.embedded.state_cache import StateCache
from longrein.models import kernels
from longrein.models.architecture import attention_heads
from longrein.models.attention import Paths, Scoring
from longrein.models.blocks import Span
from longrein.models.device import upload
from longrein.models.network import Network
from longrein.models.recurrent import Mixer

_PREFILL, _CPU_PREFILL = 4096, 1024
"""Prompt tokens in one forward pass."""


class TreeRunner:
    def __init__(self, network: Network, budget: Budget) -> None:
        self._network, self._budget = network, budget
        self._chunk = _CPU_PREFILL if network.device.type == "cpu" else _PREFILL
        (_, heads, size), dtype = attention_heads(network.config), network.module.dtype
        self._kv_cache = torch.empty(budget.layers, 2, heads, budget.store, size, dtype=dtype, device=network.device)
        self._layer = {layer: number for number, layer in enumerate(network.attention_layers)}
        self._is_paged = network.scores_plainly and kernels.runs_on(network.device)
        self._logits = network.head(dtype)
        self._kv_cache[:, :, :, 0] = 0  # padding may read it before any token has
        self._tokens = np.zeros(budget.store, np.int64)
        """The prompt token in each slot."""
        self.prefilled = 0
        """How many prompt tokens it has had to compute."""
        self.clear()

    def clear(self) -> None:
        self._cache = PrefixCache(self._budget.store)
        empty, device = self._network.empty_states, self._network.device
        self._states = StateCache(empty, self._budget.states, device) if empty else None
        self._slots: dict[Reply, Indices] = {}
        self._filled: dict[Reply, int] = {}
        self._batches: dict[tuple[Reply, ...], DecodeBatch | PagedBatch] = {}
        self._twin: dict[Reply, Reply] = {}
        """Replies with the same twin were alike before their last token, as a group's are at first."""

    def admit(self, replies: Sequence[Reply]) -> Sequence[Reply]:
        """A prompt is remembered before it is computed, so those that arrive together share it too."""
        prompts, twins = dict[Reply, tuple[Indices, int]](), dict[bytes, Reply]()
        for reply in replies[: self._budget.states - len(self._slots)] if self._states else replies:
            tokens = reply.tokens[:-1]
            reserved = self._cache.reserve(tokens, len(reply.prompt) + reply.sampling.max_tokens - 1)
            if reserved is None:
                break
            slots, cached = reserved
            self._slots[reply], self._filled[reply], prompts[reply] = slots, len(tokens), (slots[: len(tokens)], cached)
            self._tokens[slots[: len(tokens)]] = tokens
            self._cache.remember(tokens, slots[: len(tokens)])
            self._twin[reply] = twins.setdefault(tokens.tobytes(), reply)
            if self._states:
                self._states.forget(slots[cached:])
        if self._states:
            self._prefill(self._states.plan(list(prompts.values())))
            self._states.finish_prefill({reply: path for reply, (path, _) in prompts.items()})
        else:
            self._prefill([Span(path, len(path) - cached) for path, cached in prompts.values()])
        return list(prompts)

    def decode(self, replies: Sequence[Reply]) -> Tensor:
        """Outside attention, replies that are alike so far are computed once."""
        self._regroup(replies)
        ordered = [reply for members in self._batches for reply in members]
        sizes, device = [len(members) for members in self._batches], self._network.device
        batches = list(self._batches.values())
        firsts: dict[tuple[Reply, int], tuple[int, int]] = {}  # its row among the distinct, and its place among all
        for place, reply in enumerate(ordered):
            firsts.setdefault((self._twin[reply], reply.last), (len(firsts), place))
        row = {reply: firsts[self._twin[reply], reply.last] for reply in ordered}
        self._twin |= {reply: ordered[place] for reply, (_, place) in row.items()}
        rows = [(r.last, len(r) - 1, self._slots[r][len(r) - 1], row[r][0]) for r in ordered]
        tokens, positions, slots, spread = upload(np.array(rows).T.copy(), device)
        distinct, shared = upload(np.array([place for _, place in firsts.values()]), device), len(firsts) < len(row)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            if shared:
                queries, keys, values = (new.index_select(1, spread) for new in (queries, keys, values))
            if len(batches) == 1:
                mixed = batches[0].attend(self._layer[layer], queries, keys, values, scoring)
            else:
                pieces = zip(batches, *(new.split(sizes, 1) for new in (queries, keys, values)), strict=True)
                mixed = torch.cat([batch.attend(self._layer[layer], q, k, v, scoring) for batch, q, k, v in pieces])
            return mixed.index_select(0, distinct) if shared else mixed

        def mix(mixer: Mixer, hidden: Tensor) -> Tensor:
            assert self._states
            return self._states.decode(mixer, hidden[0, spread, None])[None, distinct, 0]

        if self._states:
            self._states.arrange(ordered)
        hidden = self._network.forward_tree(tokens[distinct], positions[distinct], attend, mix)
        for batch, own in zip(batches, slots.split(sizes), strict=True):
            batch.finish_step(own)
        self._filled |= {reply: len(reply) for reply in replies}
        return self._logits(hidden).index_select(0, upload(np.array([row[reply][0] for reply in replies]), device))

    def release(self, reply: Reply) -> None:
        slots, filled = self._slots.pop(reply), self._filled.pop(reply)
        del self._twin[reply]
        if self._states:
            self._states.snapshot(reply, int(slots[filled - 1]))
        self._cache.remember(reply.tokens[:filled], slots[:filled])
        self._cache.release(slots)
        self._batches = {members: batch for members, batch in self._batches.items() if reply not in members}

    def _prefill(self, spans: Sequence[Span]) -> None:
        """Chunked prefill."""
        starts = [(span.path, start) for span in spans for start in range(span.start, len(span.path), self._chunk)]
        work = [Span(path[: start + self._chunk], min(self._chunk, len(path) - start)) for path, start in starts]
        while work:
            count = int(np.searchsorted(np.cumsum([span.new for span in work]), self._chunk, side="right"))
            self._prefill_chunk(work[:count])
            del work[:count]

    def _prefill_chunk(self, spans: Sequence[Span]) -> None:
        device = self._network.device
        paths = Paths(spans, device, self._kv_cache.dtype)
        new = np.concatenate([span.path[-span.new :] for span in spans])
        slots, mix = upload(new, device), self._states.prefilling(spans) if self._states else None

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            stored_keys, stored_values = self._kv_cache[self._layer[layer]]
            stored_keys.index_copy_(1, slots, keys)
            stored_values.index_copy_(1, slots, values)
            return paths.attend(queries, stored_keys, stored_values, scoring)

        self._network.forward_tree(upload(self._tokens[new], device), paths.positions, attend, mix)
        self.prefilled += len(new)

    def _regroup(self, replies: Sequence[Reply]) -> None:
        """Copy keys only for the decode batches whose members changed or whose rows are full."""
        kept = {members: batch for members, batch in self._batches.items() if not batch.is_full}
        self._batches = kept
        if sum(map(len, kept)) == len(replies):
            return
        path = {reply: self._slots[reply][: len(reply) - 1] for reply in replies}
        ordered = sorted(replies, key=lambda reply: path[reply].tobytes())
        if self._is_paged:
            self._batches = {tuple(ordered): PagedBatch([self._slots[r][: len(r)] for r in ordered], self._kv_cache)}
            return
        runs = decode_batches([path[reply] for reply in ordered], self._budget.fits)
        groups = [tuple(ordered[rows.start : rows.stop]) for rows in runs]
        self._batches = kept = {members: kept[members] for members in groups if members in kept}
        for members in (members for members in groups if members not in kept):
            room = self._budget.copies - sum(batch.copied for batch in kept.values())
            kept[members] = DecodeBatch([path[reply] for reply in members], self._kv_cache, room)
