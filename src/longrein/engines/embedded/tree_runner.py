"""Runs all replies in one batch, on a key store in which they share their prefixes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longrein.core.tokens import Indices, Tokens
from longrein.engines.embedded.cohort import Cohort, cohorts
from longrein.engines.embedded.prefix_cache import PrefixCache
from longrein.engines.embedded.reply import Reply
from longrein.models.attention import Paths, Scoring
from longrein.models.blocks import Span
from longrein.models.network import Network

_PREFILL = 1024
"""Prompt tokens in one forward pass."""


class TreeRunner:
    def __init__(self, network: Network, cache_bytes: int, context: int) -> None:
        self._network = network
        config, dtype = network.config, network.module.dtype
        layers, heads = config.num_hidden_layers, config.num_key_value_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._capacity = max(context, min(cache_bytes // (layers * 2 * heads * size * dtype.itemsize), 64 * context))
        self._store = torch.empty(layers, 2, heads, self._capacity, size, dtype=dtype, device=network.device)
        self._store[:, :, :, 0] = 0  # padding may read it before any token has
        self.prefilled = 0
        """How many prompt tokens it has had to compute."""
        self.clear()

    def clear(self) -> None:
        self._cache = PrefixCache(self._capacity)
        self._slots: dict[Reply, Indices] = {}
        self._filled: dict[Reply, int] = {}
        self._cohorts: dict[tuple[Reply, ...], Cohort] = {}
        self._twin: dict[Reply, Reply] = {}
        """Replies with the same twin were alike before their last token, as a group's are at first."""

    def admit(self, replies: Sequence[Reply]) -> Sequence[Reply]:
        """A prompt is remembered before it is computed, so those that arrive together share it too."""
        admitted, work, twins = [], [], dict[bytes, Reply]()
        for reply in replies:
            tokens = reply.tokens[:-1]
            reserved = self._cache.reserve(tokens, len(reply.prompt) + reply.sampling.max_tokens - 1)
            if reserved is None:
                break
            slots, cached = reserved
            self._slots[reply], self._filled[reply] = slots, len(tokens)
            self._cache.remember(tokens, slots[: len(tokens)])
            self._twin[reply] = twins.setdefault(tokens.tobytes(), reply)
            admitted.append(reply)
            for start in range(cached, len(tokens), _PREFILL):
                new = tokens[start : start + _PREFILL]
                work.append((new, Span(slots[: start + len(new)], len(new))))
        while work:
            count = int(np.searchsorted(np.cumsum([span.new for _, span in work]), _PREFILL, side="right"))
            self._prefill(np.concatenate([new for new, _ in work[:count]]), [span for _, span in work[:count]])
            del work[:count]
        return admitted

    def advance(self, replies: Sequence[Reply]) -> Tensor:
        """Outside attention, replies that are alike so far are computed once."""
        self._regroup(replies)
        ordered = [reply for members in self._cohorts for reply in members]
        sizes, device = [len(members) for members in self._cohorts], self._network.device
        firsts: dict[tuple[Reply, int], tuple[int, int]] = {}  # its row among the distinct, and its place among all
        for place, reply in enumerate(ordered):
            firsts.setdefault((self._twin[reply], reply.last), (len(firsts), place))
        row = {reply: firsts[self._twin[reply], reply.last] for reply in ordered}
        self._twin |= {reply: ordered[place] for reply, (_, place) in row.items()}
        spread = torch.tensor([row[reply][0] for reply in ordered], device=device)
        distinct, shared = torch.tensor([place for _, place in firsts.values()], device=device), len(firsts) < len(row)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            parts = (
                (new.index_select(1, spread) if shared else new).split(sizes, 1) for new in (queries, keys, values)
            )
            pieces = zip(self._cohorts.values(), *parts, strict=True)
            mixed = torch.cat([cohort.attend(layer, q, k, v, scoring) for cohort, q, k, v in pieces])
            return mixed.index_select(0, distinct) if shared else mixed

        rows = [(reply.last, len(reply) - 1, self._slots[reply][len(reply) - 1]) for reply in ordered]
        tokens, positions, slots = torch.tensor(rows, device=device).T
        hidden = self._network.along(tokens[distinct], positions[distinct], attend)
        self._store.index_copy_(3, slots, torch.cat([cohort.finish_step() for cohort in self._cohorts.values()], 3))
        self._filled |= {reply: len(reply) for reply in replies}
        return self._network.logits(hidden)[[row[reply][0] for reply in replies]]

    def release(self, reply: Reply) -> None:
        slots, filled = self._slots.pop(reply), self._filled.pop(reply)
        del self._twin[reply]
        self._cache.remember(reply.tokens[:filled], slots[:filled])
        self._cache.release(slots)
        self._cohorts = {members: cohort for members, cohort in self._cohorts.items() if reply not in members}

    def _prefill(self, tokens: Tokens, spans: Sequence[Span]) -> None:
        device = self._network.device
        paths = Paths(spans, device, self._store.dtype)
        slots = torch.from_numpy(np.concatenate([span.path[-span.new :] for span in spans])).to(device)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            stored_keys, stored_values = self._store[layer]
            stored_keys.index_copy_(1, slots, keys)
            stored_values.index_copy_(1, slots, values)
            return paths.attend(queries, stored_keys, stored_values, scoring)

        self._network.along(torch.from_numpy(tokens).to(device, torch.long), paths.positions, attend)
        self.prefilled += len(tokens)

    def _regroup(self, replies: Sequence[Reply]) -> None:
        """Copy keys only for the cohorts whose members changed or whose rows are full."""
        kept = {members: cohort for members, cohort in self._cohorts.items() if not cohort.is_full}
        self._cohorts = kept
        if sum(map(len, kept)) == len(replies):
            return
        path = {reply: self._slots[reply][: len(reply) - 1] for reply in replies}
        ordered = sorted(replies, key=lambda reply: path[reply].tobytes())
        self._cohorts = {}
        for rows in cohorts([path[reply] for reply in ordered]):
            members = tuple(ordered[rows.start : rows.stop])
            self._cohorts[members] = kept.get(members) or Cohort([path[reply] for reply in members], self._store)
