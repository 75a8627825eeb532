"""A training job's memory: the estimate that `doctor` prints, and what the learner leaves of a shared device."""

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import get_args

import torch
from transformers import AutoTokenizer

from longrein.agents.basic import Basic
from longrein.algorithms.config import Algorithm
from longrein.config.schema import Config
from longrein.core.auxiliary import AuxiliaryModel
from longrein.core.engine import Colocation
from longrein.core.errors import InputError
from longrein.core.images import images_in
from longrein.core.settings import sections_in
from longrein.core.task import Split
from longrein.engines.embedded import Embedded
from longrein.engines.embedded.caches import host_cache
from longrein.engines.embedded.compiled_layer import can_compile
from longrein.engines.policy import fetch_auxiliary
from longrein.envs.dataset.task import PromptTask
from longrein.envs.terminal.task import TerminalTask
from longrein.learner import sizing
from longrein.learner.planner import Planner
from longrein.learner.saving import PART_BYTES
from longrein.models.architecture import decoder_layers, meta_model
from longrein.models.device import choose, memory_of, uses_host_memory
from longrein.rollout.mix import load_mix

_PROCESS = 750 * 10**6
"""A Python process that has loaded torch, transformers and a tokenizer."""
_KEPT = 0.5
"""What glibc keeps of freed tensors and cannot reuse, as a share of the learner's working memory."""
_ON_DEVICE = 3 * 1024**3 // 2
"""What a process holds on a device beside its tensors: its CUDA context, its kernels, and buffers such as NCCL's."""
_ROLES, _OWN_PROMPT = 16, 1024
"""The tokens that a chat template adds to a prompt, and those with an agent's own system prompt and tools."""
_WORKING = 0.25
"""What an embedded engine needs for attention and for a prefill, as a share of its KV cache."""


class MemoryEstimate:
    """Bytes by their use, for contexts of a given length."""

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, model = config, config.policy.describe(folder)
        self._device, self._dtype = choose(config.device, config.precision)
        self._planner = Planner(config.learner, model, self._device, self._dtype, _has_reference(config))
        self.context = model.context
        with suppress(InputError, OSError, ValueError):  # Other checks report tasks or a tokenizer that cannot be read.
            self.context = min(model.context, _longest_episode(config, folder) or model.context)
        is_unmerged = config.learner.lora and self._dtype == torch.bfloat16
        layers = [] if is_unmerged else decoder_layers(meta_model(folder))
        self._is_compiled = any(can_compile(layer, self._device, self._dtype) for layer in layers[:1])
        self._shape, self._ranks = self._planner.shape, len(config.learner.device_ids)
        self._memory, self._host_memory = memory_of(self._device), memory_of(torch.device("cpu"))

    def describe(self) -> str:
        """Raises InputError if the whole context would not fit."""
        plan, rank = self._planner.plan_in(self._memory, self.context)
        longest = bisect_right(range(1, 2**24), False, key=self._overflows)
        found = (
            f"with contexts of {self.context:,} tokens, a rank of the learner needs about {_sum_of(rank)}, at {plan}. "
            f"The whole job needs about {_sum_of(self.on_host(self.context))} of the host's "
            f"{self._host_memory / 1e9:.0f} GB, without its agents, sandboxes and servers. "
            f"This machine holds contexts of {longest:,} tokens"
        )
        if self._overflows(self.context):
            advice = "Raise learner.devices or its context_parallel, take learner.lora, or lower rollout.max_context"
            raise InputError(f"{found}. {advice}")
        return found

    def on_host(self, context: int) -> dict[str, int]:
        plan, rank = self._planner.plan_in(self._memory, context)
        is_shared = uses_host_memory(self._device)
        local_ranks = 1 if self._config.learner.runner == "ray" else self._ranks
        processes = _PROCESS * (1 if self._ranks == 1 else 1 + local_ranks)
        # The widest that a checkpoint holds of a weight is its merged value, or else AdamW's two moments.
        width = self._dtype.itemsize if self._config.learner.lora else 8
        checkpoint = min(width * self._shape.weights, PART_BYTES + width * self._largest_layer())
        if not is_shared:
            paths = -(-local_ranks // self._config.learner.context_parallel)
            offloaded = paths * sizing.context(self._shape, context, self._dtype) if plan.offload else 0
            # One rank loads the whole model before it moves it to the device. Several load a layer at a time.
            size = self._dtype.itemsize if self._config.learner.lora else 4
            loading = size * self._shape.weights if self._ranks == 1 else 0
            return {"offloaded paths": offloaded, "loading or saving": max(loading, checkpoint), "Python": processes}
        is_copied = self._ranks > 1 or self._config.learner.lora
        working = max(sum(rank.values()) - rank["state"], checkpoint if is_copied else 0)
        return {
            "learner": local_ranks * (rank["state"] + working),
            **self._embedded_engine(context),
            "freed memory": int(local_ranks * _KEPT * working),
            "Python": processes,
        }

    def _largest_layer(self) -> int:
        """A checkpoint takes all the weights outside the layers as one more layer."""
        shape = self._shape
        return max(shape.layer_weights, shape.weights - shape.layers * shape.layer_weights)

    def _embedded_engine(self, context: int) -> dict[str, int]:
        """The engine has a packed copy of its weights, and a compiled layer has only that."""
        if not isinstance(engine := self._config.engine, Embedded):
            return {}
        rollout, size = self._config.rollout, self._dtype.itemsize
        path = context * self._shape.attention_layers * 2 * self._shape.keys * size
        is_one_call = all(part.agent.max_calls == 1 for part in self._config.parts)  # A group then has one prompt.
        each = context + rollout.group_size * rollout.max_reply_tokens if is_one_call else rollout.group_size * context
        cache = min(rollout.tasks_per_step * each * path // context, max(engine.cache or host_cache(), path))
        held_once = self._shape.layers * self._shape.layer_weights if self._is_compiled else 0
        return {"sampler": size * (2 * self._shape.weights - held_once), "KV cache": cache}

    def _overflows(self, context: int) -> bool:
        rank = self._planner.plan_in(self._memory, context)[1]
        return sum(rank.values()) > self._memory or sum(self.on_host(context).values()) > self._host_memory


def _longest_episode(config: Config, folder: Path) -> int | None:
    """The most tokens in an episode, if each is one call of `basic` on a text that its task holds."""
    longest, tokenizer = 0, AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    for part in config.parts:
        if not isinstance(part.agent, Basic) or part.agent.max_calls > 1:
            return None
        texts = [_text_of(ref.task) for split in get_args(Split) for ref in load_mix([part], split)]
        if None in texts:
            return None
        for prompt in part.agent.prompts:
            text = f"{prompt.system or ''}{prompt.user}{max(map(str, texts), key=len, default='')}"
            is_bare = prompt.system is not None and part.agent.tool_style == "fenced"
            longest = max(longest, len(tokenizer.encode(text, verbose=False)) + (_ROLES if is_bare else _OWN_PROMPT))
    return longest + config.rollout.max_reply_tokens


def _text_of(task: object) -> str | None:
    if isinstance(task, PromptTask):
        contents = [message["content"] for message in task.messages]
        return None if images_in(*contents) else "".join(contents)
    return task.instruction if isinstance(task, TerminalTask) else None


def _has_reference(config: Config) -> bool:
    return "ref_logprobs" in Algorithm(config.algorithm).loss.needs


def _sum_of(parts: Mapping[str, int]) -> str:
    terms = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size)
    return f"{sum(parts.values()) / 1e9:.1f} GB ({terms})"


def colocation(config: Config, folder: Path, teacher: Path | None) -> Colocation | None:
    """Describe the accelerators that an engine may share with the learner. None on a CPU, and under Ray.

    `teacher` is the folder of an embedded teacher.
    """
    (device, dtype), settings = choose(config.device, config.precision), config.learner
    if uses_host_memory(device) or settings.runner == "ray":
        return None
    shape, devices = sizing.Shape.read(folder), tuple(settings.device_ids)
    resting = sizing.state(shape, settings, dtype, _has_reference(config)) - sizing.gradients(shape, settings)
    resting += 2 * _ON_DEVICE  # The learner's, and the server's, which its own budget leaves out.
    if teacher:
        resting += dtype.itemsize * sizing.Shape.read(teacher).weights // len(devices)
    if 0 in devices and (auxiliary := _auxiliary_bytes(config, dtype)):
        # They live in the trainer's process, which is the learner's only if that has one rank.
        resting += auxiliary + (_ON_DEVICE if len(devices) > 1 else 0)
    return Colocation(devices, 1 - resting / memory_of(device))


def _auxiliary_bytes(config: Config, dtype: torch.dtype) -> int:
    """What the embedded judges and simulated users hold on the first device. They never sleep."""
    total = 0
    sections = (section for part in config.parts for section in sections_in(part.env))
    for model in sections if config.rollout.runner.kind == "local" else ():
        if isinstance(model, AuxiliaryModel) and model.kind == "embedded":
            spec, folder = fetch_auxiliary(config.policy, model)
            assert folder and spec.max_context
            shape = sizing.Shape.read(folder)
            path = spec.max_context * shape.attention_layers * 2 * shape.keys * dtype.itemsize
            total += dtype.itemsize * shape.weights + int((1 + _WORKING) * max(dict(spec.engine)["cache"], path))
    return total
