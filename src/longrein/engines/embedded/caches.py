"""How `engine.cache` is spent: on the slots of the KV cache, and on the states of a hybrid's recurrent layers."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from longrein.core.engine import Colocation, Model
from longrein.core.tokens import Indices, Tokens, common_prefix
from longrein.engines.embedded.reply import Reply
from longrein.models.architecture import attention_heads
from longrein.models.attention.blocks import Span
from longrein.models.device import free_memory, memory_of, upload, uses_host_memory
from longrein.models.network import Network
from longrein.models.recurrent import ROOT, Mix, Mixer, Scan, Segment, State

_MOST_ON_HOST, _HOST_SHARE = 4 * 1024**3, 1 / 8
_SHARE = 0.75
"""The cache takes this share of an accelerator's free memory. The rest is for a pass's activations and logits."""
_MOST_STATES = 1024
_GROWTH = 1.5

States = Mapping[Mixer, State]


@dataclass(frozen=True)
class Budget:
    """The size of the caches. `store` counts slots, each of which holds one token's keys and values in all layers."""

    store: int
    states: int
    """A hybrid's replies under way, and also its snapshots. As many states again are working memory."""

    @classmethod
    def of(cls, network: Network, cache: int | None, model: Model) -> "Budget":
        _, key_heads, size = attention_heads(network.config)
        slot = len(network.attention_layers) * 2 * key_heads * size * network.module.dtype.itemsize
        cache = cache or _default_cache(network, model.colocation)
        state = 3 * sum(part.nbytes for state in network.empty_states.values() for part in state.values())
        states = min(max(cache // 2 // (state or 1), 2), _MOST_STATES)
        slots = max(cache - states * state, 0) // slot
        return cls(max(model.context, min(slots, 64 * model.context)), states)


def host_cache() -> int:
    """The default cache where memory is the host's. Finished episodes fill it, so it must leave a laptop room."""
    return min(_MOST_ON_HOST, int(_HOST_SHARE * memory_of(torch.device("cpu"))))


def _default_cache(network: Network, colocation: Colocation | None) -> int:
    if (free := free_memory(network.device)) is None:
        return host_cache()
    if colocation and 0 in colocation.devices:  # A judge on this device may not have made its own cache yet.
        weights = sum(weight.nbytes for weight in network.module.parameters())
        free = min(free, int(colocation.spare * memory_of(network.device)) - weights)
    return int(_SHARE * free)


class KvCache:
    """For each attention layer, the keys and the values [K, slots, D].

    In the host's memory it grows as slots are taken, so that it shares the learner's freed memory.
    """

    def __init__(self, network: Network, capacity: int) -> None:
        _, heads, size = attention_heads(network.config)
        self._capacity, self._grows = capacity, uses_host_memory(network.device)
        self._empty = torch.empty(2, heads, 0, size, dtype=network.module.dtype, device=network.device)
        self.layers = {layer: self._empty.unbind() for layer in network.attention_layers}
        self._slots = 0
        self.hold(0 if self._grows else capacity)

    def hold(self, slots: int) -> None:
        """Make room for this many slots, and keep what it has."""
        if slots > self._slots:
            self._resize(min(int(_GROWTH * slots), self._capacity))

    def clear(self) -> None:
        if self._grows:
            self._resize(0)

    def _resize(self, slots: int) -> None:
        kept, self._slots = min(slots, self._slots), slots
        for layer, old in self.layers.items():
            self.layers[layer] = self._empty.new_empty(2, len(old[0]), slots, old[0].shape[2]).unbind()
            for new, part in zip(self.layers[layer], old, strict=True):
                new[:, :kept] = part[:, :kept]


class PrefixCache:
    """Knows which slots hold which prefixes. A slot is free when neither a sequence nor this cache refers to it."""

    def __init__(self, capacity: int) -> None:
        self._references = np.zeros(capacity, np.int32)
        self.used = 0  # No slot from here on has been taken, and there may be millions of them.
        self._paths: OrderedDict[bytes, Indices] = OrderedDict()  # by their tokens' bytes, the oldest first
        self._sorted: list[bytes] = []  # the longest match of any sequence is one of its two neighbours here

    def reserve(self, tokens: Tokens, length: int) -> tuple[Indices, int] | None:
        """Return slots for a sequence that starts with `tokens` and grows to `length`, and how many are filled.

        Return None if the sequences under way leave no room.
        """
        found = self._match(tokens)
        self._references[found] += 1
        searched = self._references[: self.used + length - len(found)]
        while len(free := np.flatnonzero(searched == 0)) < length - len(found):
            if not self._paths:
                self._references[found] -= 1
                return None
            self._forget(next(iter(self._paths)))
        fresh = _in_few_runs(free, length - len(found))
        self._references[fresh] += 1
        self.used = max(self.used, int(fresh.max(initial=0)) + 1)
        return np.concatenate([found, fresh]), len(found)

    def release(self, slots: Indices) -> None:
        self._references[slots] -= 1

    def remember(self, tokens: Tokens, slots: Indices) -> None:
        """Let later sequences share these slots."""
        key = tokens.tobytes()
        at = bisect_left(self._sorted, key)
        for neighbour in self._sorted[max(at - 1, 0) : at + 1]:
            if key.startswith(neighbour):
                self._forget(neighbour)
        self._references[slots] += 1
        self._paths[key] = slots
        insort(self._sorted, key)

    def _match(self, tokens: Tokens) -> Indices:
        at = bisect_left(self._sorted, tokens.tobytes())
        matches = [
            self._paths[key][: common_prefix(tokens, np.frombuffer(key, tokens.dtype))]
            for key in self._sorted[max(at - 1, 0) : at + 1]
        ]
        return max(matches, key=len, default=np.arange(0))

    def _forget(self, key: bytes) -> None:
        self.release(self._paths.pop(key))
        del self._sorted[bisect_left(self._sorted, key)]


def _in_few_runs(free: Indices, count: int) -> Indices:
    """Return the first run of consecutive slots that is long enough, or else the longest ones.

    A run is read at once.
    """
    starts = np.flatnonzero(np.diff(free, prepend=-2) != 1)
    lengths = np.diff(starts, append=len(free))
    order = np.argsort(-np.minimum(lengths, count), kind="stable")
    taken = order[: 1 + np.searchsorted(np.cumsum(lengths[order]), count)]
    runs = [free[starts[run] : starts[run] + min(lengths[run], count)] for run in taken]
    return np.concatenate([free[:0], *runs])[:count]


class StateCache:
    """The states of a hybrid's recurrent layers: a row for each reply, and snapshots that let a prompt skip ahead.

    A snapshot is known by the KV cache's slot for the last token that it has seen. They are taken at the ends of
    prompts and replies, and where a prompt leaves the cached prefixes.
    """

    def __init__(self, empty: States, capacity: int, device: torch.device) -> None:
        self._empty, self._device = empty, device
        self._snapshots = LRUCache[int, States](capacity)
        self._prefilled: dict[Mixer, dict[int, State]] = {mixer: {} for mixer in empty}
        """The states that the prefill under way starts from, or has made."""
        self._wanted: set[int] = set()
        self._joining: dict[Reply, States] = {}
        self._rows: dict[Reply, int] = {}
        self._table: dict[Mixer, State] = {}

    def forget(self, slots: Indices) -> None:
        """Drop the snapshots at these slots, which are about to hold other tokens."""
        for slot in np.intersect1d(slots, list(self._snapshots)).tolist():
            del self._snapshots[slot]

    def plan(self, prompts: Sequence[tuple[Indices, int]]) -> list[Span]:
        """Return what to prefill, given each prompt's slots and how many of them are cached.

        Each span ends at a snapshot.
        """
        self._wanted = {int(path[end - 1]) for path, cached in prompts for end in (cached, len(path)) if end}
        spans, planned = [], list[int]()
        for path, _ in prompts:
            start = 1 + max(np.flatnonzero(np.isin(path, [*self._snapshots, *planned])), default=-1)
            if start and (slot := int(path[start - 1])) in self._snapshots:
                self._wanted.add(slot)
                for mixer, state in self._snapshots[slot].items():
                    self._prefilled[mixer][slot] = state
            ends = start + 1 + np.flatnonzero(np.isin(path[start:], list(self._wanted)))
            spans += [Span(path[:end], end - before) for before, end in pairwise(map(int, [start, *ends]))]
            planned += path[ends - 1].tolist()
        return spans

    def prefilling(self, spans: Sequence[Span]) -> Mix:
        segments = [Segment(int(s.path[s.start - 1]) if s.start else ROOT, int(s.path[-1]), s.new) for s in spans]
        scan = Scan(segments, {segment.last for segment in segments}, self._device)

        def mix(mixer: Mixer, hidden: Tensor) -> Tensor:
            output = scan(mixer.step, hidden, self._prefilled[mixer])
            for slot in {segment.above for segment in segments} - self._wanted - {ROOT}:
                del self._prefilled[mixer][slot]
            return output

        return mix

    def finish_prefill(self, prompts: Mapping[Reply, Indices]) -> None:
        made = next(iter(self._prefilled.values()))
        states = {slot: {mixer: own[slot] for mixer, own in self._prefilled.items()} for slot in made}
        self._snapshots.update(states)
        self._joining |= {reply: states[int(path[-1])] if len(path) else self._empty for reply, path in prompts.items()}
        self._prefilled = {mixer: {} for mixer in self._empty}

    def arrange(self, replies: Sequence[Reply]) -> None:
        """Give the table a row for each of these replies, in this order."""
        if list(self._rows) == list(replies) and not self._joining:
            return
        parts = [*filter(None, [self._table]), *self._joining.values()]
        known = self._rows | {reply: len(self._rows) + number for number, reply in enumerate(self._joining)}
        order = upload(np.array([known[reply] for reply in replies]), self._device)
        for mixer, state in self._empty.items():
            self._table[mixer] = {name: torch.cat([part[mixer][name] for part in parts])[order] for name in state}
        self._rows = {reply: row for row, reply in enumerate(replies)}
        self._joining = {}

    def decode(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Run a mixer on one token for each row. `hidden` is [rows, 1, hidden]."""
        output, self._table[mixer] = mixer.step(hidden, self._table[mixer])
        return output

    def snapshot(self, reply: Reply, slot: int) -> None:
        row = slice(self._rows[reply], self._rows[reply] + 1)
        self._snapshots[slot] = {
            m: {name: part[row].clone() for name, part in own.items()} for m, own in self._table.items()
        }
