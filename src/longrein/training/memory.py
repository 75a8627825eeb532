"""The estimate of the learner's memory that `longrein doctor` prints."""

from bisect import bisect_right
from pathlib import Path

import torch

from longrein.config.schema import Config
from longrein.core.errors import InputError
from longrein.inference.model import describe_model
from longrein.learner import sizing
from longrein.learner.planner import Planner
from longrein.models.device import choose, memory_of, uses_host_memory


def describe_memory(config: Config, folder: Path) -> str:
    """Raises InputError if a path of the whole context would not fit."""
    (device, dtype), model = choose(config.device, config.precision), describe_model(config, folder, 2**31)
    planner, host = Planner(config.learner, model, device, dtype), memory_of(torch.device("cpu"))
    host //= len(config.learner.device_ids)
    there = host if uses_host_memory(device) else memory_of(device)

    def overflows(context: int) -> bool:
        plan, parts = planner.plan_in(there, context)
        return sum(parts.values()) > there or (plan.offload and sizing.context(planner.shape, context, dtype) > host)

    plan, parts = planner.plan_in(there, model.context)
    longest = bisect_right(range(1, 2**24), False, key=overflows)
    offloaded = f", and {sizing.context(planner.shape, model.context, dtype) / 1e9:.1f} GB on the host" * plan.offload
    found = (
        f"a rank of the learner needs about {sum(parts.values()) / 1e9:.1f} GB at {model.context:,} tokens "
        f"({', '.join(f'{name} {size / 1e9:.1f}' for name, size in parts.items())}){offloaded}, at {plan}; "
        f"{there / 1e9:.0f} GB hold {longest:,} tokens, with nothing else there"
    )
    if overflows(model.context):
        raise InputError(f"{found}. Raise learner.devices, take learner.lora, or lower rollout.max_context")
    return found
