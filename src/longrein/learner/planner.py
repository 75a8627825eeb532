"""Choosing each pass's plan from the free memory, and a leaner one when that runs out."""

import gc
import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

from longrein.algorithms.examples import Example
from longrein.core.engine import Model
from longrein.core.errors import JobError
from longrein.learner import sizing
from longrein.learner.config import LearnerConfig
from longrein.learner.sizing import Plan
from longrein.models.architecture import check_context_parallel
from longrein.models.device import free_memory, release_memory, uses_host_memory
from longrein.models.kernels.linear import takes

log = logging.getLogger(__name__)
T = TypeVar("T")

USABLE = 0.85
"""The share of the free memory that a plan may fill. The rest is for fragmentation, and for the estimate's error."""
CPU_BUDGET, LOGITS = 1536, 2**24
"""The most tokens, and the most logits that exist at once, where memory is the host's."""
_CPU_LEAST = {torch.bfloat16: 512, torch.float32: 256}
"""Short paths are cut no more often by a smaller budget. Below these, reading the weights for each pass costs much."""
_SMALL_STATES = 2**24
"""A small model's passes may have this many bytes of hidden states in all layers, however short its paths are."""
_LEAST, _EFFICIENT, _MOST = 256, 8192, 2**17
"""Budgets. From the middle one on, a GPU is kept busy."""
_MOST_ROWS, _LOGITS_SHARE = 4096, 8
"""Logits take at most this many rows, and one part in this many of the room."""
_RETREAT = 0.6
"""After running out of memory, a plan may take this share of the one that failed."""
_CERTAIN = 0.6
"""The share of its estimate that the leanest plan takes whatever the tree's shape."""
_ADVICE = "Lower rollout.max_context, or make room: take learner.lora, raise learner.devices, or take a smaller model"


class Planner:
    def __init__(
        self, config: LearnerConfig, model: Model, device: torch.device, dtype: torch.dtype, has_reference: bool = False
    ) -> None:
        self._config, self._model, self._device, self._dtype = config, model, device, dtype
        self.shape = sizing.Shape.read(model.folder)
        self._state = sizing.state(self.shape, config, dtype, has_reference)
        check_context_parallel(config.context_parallel, model.folder)
        self._ceiling: int | None = None
        """The room that is left to later plans, once one has run out of memory."""
        self.latest: Plan | None = None

    def plan(self, longest: int, tokens: int, room: int | None) -> Plan:
        """The fastest whose working memory fits the room, or else the leanest. Without a room, the CPU's.

        Checkpointing costs a forward pass outside attention. A path that is cut costs a whole one, which is worse.
        """
        config = self._config
        if room is None:
            small = _SMALL_STATES // (self.shape.layers * self.shape.hidden * self._dtype.itemsize)
            budget = config.token_budget or min(max(2 * longest, _CPU_LEAST[self._dtype], small), CPU_BUDGET)
            rows = max(1, min(LOGITS // self._model.vocabulary, budget // 2))
            return Plan(budget, rows, bool(config.gradient_checkpointing))
        most = config.token_budget or min(tokens, _MOST)
        least = most if config.token_budget and self._ceiling is None else min(most, _LEAST)
        rows = min(max(room // (_LOGITS_SHARE * sizing.LOGIT_BYTES * self.shape.vocabulary), 16), _MOST_ROWS)
        fitting = []
        for checkpointing, offload in self._means():
            plans = [
                Plan(n, min(rows, -(-n // config.context_parallel)), checkpointing, offload)
                for n in [*range(least, most, _LEAST), most]
            ]
            if count := bisect_right(plans, room, key=lambda plan: self.needs(plan, longest)):
                fitting.append(plans[count - 1])
                if fitting[-1].budget >= min(most, longest, self._efficient if checkpointing else longest):
                    return fitting[-1]
        return max(fitting, key=lambda plan: plan.budget, default=plans[0])

    def plan_in(self, memory: int, longest: int) -> tuple[Plan, dict[str, int]]:
        """On a device of this size, for a large batch: the plan, and the estimated bytes by their use."""
        room = None if uses_host_memory(self._device) else int(USABLE * (memory - self._state))
        whole = 0 if self.reshards(longest, _MOST, room) else sizing.unsharded(self.shape, self._config, self._dtype)
        plan = self.plan(longest, _MOST, room and room - whole)
        working = sizing.working(self.shape, self._config, plan, longest, self._dtype)
        if len(self._config.device_ids) == 1 and takes(self._device, self._dtype):  # It copies one weight at a time.
            working["weight copies"] = self._dtype.itemsize * self.shape.vocabulary * self.shape.hidden
        return plan, {"state": self._state + whole, **working}

    def reshards(self, longest: int, tokens: int, room: int | None) -> bool:
        """Whether FSDP must free each layer after use. It need not if that leaves room for a plan that is as fast."""
        if len(self._config.device_ids) == 1 or self._config.reshard_after_forward is not None:
            return self._config.reshard_after_forward is not False or len(self._config.device_ids) == 1
        if room is None:
            return True
        left = room - sizing.unsharded(self.shape, self._config, self._dtype)
        best, tight = self.plan(longest, tokens, room), self.plan(longest, tokens, left)
        is_slower = tight.offload > best.offload or tight.budget < min(best.budget, self._efficient)
        return is_slower or self.needs(tight, longest) > left

    def reshards_for(self, batch: Sequence[Example]) -> bool:
        lengths = _lengths(batch) or [1]
        return self.reshards(max(lengths), sum(lengths), self._room())

    def needs(self, plan: Plan, longest: int) -> int:
        return sum(sizing.working(self.shape, self._config, plan, longest, self._dtype).values())

    def plan_for(self, batch: Sequence[Example], reshards: bool = True) -> Plan:
        lengths, room = _lengths(batch), self._room()
        whole = 0 if reshards else sizing.unsharded(self.shape, self._config, self._dtype)
        self.latest = self.plan(max(lengths), sum(lengths), room and room - whole)
        log.debug("The learner takes %s.", self.latest)
        return self.latest

    def retrying(self, attempt: Callable[[Plan], T], batch: Sequence[Example]) -> T:
        """`attempt` must start afresh each time. Raises JobError if the leanest plan runs out of memory too."""
        longest, plan = max(_lengths(batch)), self.plan_for(batch)
        while not self._is_hopeless(plan, longest):
            with suppress(torch.OutOfMemoryError):
                return attempt(plan)
            gc.collect()  # only now are the failed pass's frames gone
            release_memory(self._device)
            failed, self._ceiling = plan, int(_RETREAT * self.needs(plan, longest))
            if (plan := self.plan_for(batch)) == failed:
                break
            log.warning("The learner ran out of memory at %s. It repeats the pass at %s.", failed, plan)
        raise JobError(self._shortfall(plan, longest))

    @contextmanager
    def holding_state(self) -> Iterator[None]:
        """For work that allocates weights or optimiser state, where no plan helps."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise JobError(
                f"learner: its weights, gradients and optimiser state need about {self._state / 1e9:.1f} GB on each "
                "device, and that much is not free. Take learner.lora, raise learner.devices, or take a smaller model"
            ) from None

    @property
    def _efficient(self) -> int:
        return _EFFICIENT * self._config.context_parallel

    def _means(self) -> list[tuple[bool, bool]]:
        """Whether to checkpoint and whether to offload, from the fastest pair to the leanest."""
        wanted, means = self._config.gradient_checkpointing, [(False, False), (True, False), (True, True)]
        if wanted is not None:
            means = [(wanted, False), (wanted, True)]
        return [
            (checkpointing, offload) for checkpointing, offload in means if self._device.type != "cpu" or not offload
        ]

    def _room(self) -> int | None:
        if (free := free_memory(self._device)) is None:
            return self._ceiling
        room = int(USABLE * (free - sizing.gradients(self.shape, self._config)))
        return min(room, self._ceiling or room)

    def _is_hopeless(self, plan: Plan, longest: int) -> bool:
        """The leanest plan may compute a long context for minutes before it runs out."""
        free = free_memory(self._device)
        return free is not None and plan.budget <= _LEAST and _CERTAIN * self.needs(plan, longest) > free

    def _shortfall(self, plan: Plan, longest: int) -> str:
        needed, free = self.needs(plan, longest) / USABLE, free_memory(self._device)
        lacking = 0 if free is None else needed - free
        amount = f", which is {lacking / 1e9:.1f} GB more than is free" if lacking > 0 else ""
        hint = (
            ", and leave learner.gradient_checkpointing unset" if self._config.gradient_checkpointing is False else ""
        )
        return (
            f"learner: a path of {longest:,} tokens does not fit in memory, even at {plan}. It needs about "
            f"{needed / 1e9:.1f} GB beside the weights and the optimiser's state{amount}. {_ADVICE}{hint}"
        )


def _lengths(batch: Sequence[Example]) -> list[int]:
    return [len(example.call.prompt) + len(example.call.reply.ids) for example in batch]
