"""The SGLang engine: how to start its server, and which routes sample and sync weights."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from longrein.core.engine import Engine, Model, Sampling
from longrein.core.errors import Fault, InputError
from longrein.core.tokens import Tokens
from longrein.engines.servers import Servers, images
from longrein.engines.servers.api import Api, Http, ReplyPart, Served, ServerError, sampling_params
from longrein.engines.servers.broadcast import CUMEM, Group, Post, Receiver

_ACTIVATIONS = 0.1
"""The share of a device that SGLang needs beside the weights and the cache, which --mem-fraction-static counts."""
_IMAGE_FIX = "Start SGLang on the model's own files, without --mm-process-config or SGLANG_MM_AVOID_RETOKENIZE=0."
_NAMEABLE = {
    *("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "gate_proj", "up_proj", "down_proj", "gate_up_proj"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
}
"""The linear layers that --lora-target-modules takes by name. Others, such as a hybrid's, come only with `all`."""
_NOT_ADAPTED = {
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "in_proj_ba"),
    *("w1", "w2", "w3", "input_linear", "output_linear"),
}
"""The layers of Qwen 3.5, Qwen3-Next, LFM2 and Granite 4 for which SGLang has no LoRA."""


class Sglang(Servers):
    kind: str = "sglang"

    def api(self, http: Http) -> Api:
        return _Api(http)

    @asynccontextmanager
    async def open(self, model: Model) -> AsyncIterator[Engine]:
        if model.processor_args:
            raise InputError(
                "rollout.processor_args: SGLang counts an image's tokens by the model's own files alone. "
                "Put these settings in a copy of its preprocessor_config.json, or take engine.kind=vllm."
            )
        if self.transfer == "broadcast":
            os.environ.setdefault(CUMEM, "0")  # SGLang's own default, which the learner must have before it starts.
        async with super().open(model) as engine:
            yield engine

    def command(self, model: Model, dtype: str, port: int) -> tuple[Sequence[str], Mapping[str, str]]:
        arguments = [
            *("-m", "sglang.launch_server", "--model-path", str(model.folder), "--dtype", dtype),
            *("--host", "127.0.0.1", "--port", str(port), "--tp-size", str(self.tensor_parallel)),
            *("--context-length", str(model.context)),
        ]
        if model.lora_rank:
            arguments += ["--enable-lora", "--max-lora-rank", str(model.lora_rank)]
            # Each slot is allocated at the start. One is the base model's, and one adapter is loaded at a time.
            arguments += ["--lora-target-modules", *_lora_targets(model), "--max-device-loras", "2"]
        if model.fp32_lm_head:
            arguments += ["--enable-fp32-lm-head"]
        if model.colocation:
            static = f"{model.colocation.spare - _ACTIVATIONS:.2f}"
            arguments += ["--enable-memory-saver", "--enable-weights-cpu-backup", "--mem-fraction-static", static]
        return arguments, {"SGLANG_RETURN_ORIGINAL_LOGPROB": "0"}

    def default_lora_targets(self, folder: Path) -> tuple[str, ...]:
        """Those of the learner's default targets that SGLang adapts too."""
        from longrein.models.architecture import lora_targets, meta_model  # imports torch

        return tuple(name for name in lora_targets(meta_model(folder)) if name.endswith("_proj"))

    def untempered_fix(self) -> str:
        return "Start SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB."


def _lora_targets(model: Model) -> list[str]:
    """Only the layers that are trained, since `all` also adapts the output layer and every expert."""
    from longrein.models.architecture import linear_layers, lora_targets, meta_model  # imports torch

    module = meta_model(model.folder)
    linear = {path.rpartition(".")[2] for path in linear_layers(module)}
    targets = set(model.lora_targets or lora_targets(module))
    if unknown := ", ".join(sorted(targets & _NOT_ADAPTED)):
        raise InputError(f"learner.lora.targets: SGLang cannot adapt {unknown}. Take engine.kind=vllm for these.")
    if targets <= _NAMEABLE:
        return sorted(targets)
    if model.fp32_lm_head:
        raise InputError(
            f"fp32_lm_head: SGLang adapts {min(targets - _NAMEABLE)} only together with the output layer, whose logits "
            f"are then not fp32. Take learner.lora.targets=[{','.join(sorted(linear & _NAMEABLE))}], "
            "or fp32_lm_head=false."
        )
    return ["all"]


class _Receiver(Receiver):
    def open(self, device: Any) -> tuple[Group, Post]:
        from longrein.engines.servers.groups import TorchGroup  # imports torch

        group = TorchGroup(self.name, 1 + self.workers, address := self.our_address(), device)
        place = {"master_address": address, "master_port": group.port, "rank_offset": 1, "world_size": 1 + self.workers}
        return group, ("/init_weights_update_group", {**place, "group_name": self.name, "backend": group.backend})

    def announce(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> Post:
        bucket = {"names": names, "dtypes": dtypes, "shapes": shapes, "load_format": "flattened_bucket"}
        return "/update_weights_from_distributed", {**bucket, "group_name": self.name, "flush_cache": True}


class _Api:
    broadcast_fix = "It needs SGLang 1.0 or later, which must be able to connect to the learner's first rank."
    control_fix = "Name each SGLang server itself and not a router, and start it without --api-key or --admin-api-key."
    adapter_fix = "For LoRA, start SGLang with --enable-lora, --max-lora-rank and --lora-target-modules."

    def __init__(self, http: Http) -> None:
        self.http = http

    async def describe(self) -> Served:
        match await self.http("/server_info", seconds=30):
            case {"model_path": str(path), "max_req_input_len": int(context)}:
                return Served(path, context)
        raise ServerError("/server_info has no model_path or max_req_input_len", 200)

    async def ping(self, seconds: float) -> None:
        await self.http("/ready", seconds=seconds)

    async def generate(self, prompt: Tokens, sampling: Sampling, adapter: str | None) -> ReplyPart:
        settings = {
            "max_new_tokens": sampling.max_tokens,
            "sampling_seed": sampling.seed % 2**31,
            **sampling_params(sampling),
            "top_k": -1,
            "ignore_eos": not sampling.stop_ids,  # here it would switch off our stop tokens too
        }
        request = {"input_ids": prompt, "sampling_params": settings, "return_logprob": True, "lora_path": adapter}
        if shown := sampling.images:
            request |= {"input_ids": images.collapsed(prompt, shown), "return_prompt_token_ids": True}
            request["image_data"] = await images.data_urls(shown)
        match await self.http("/generate", request):
            case {"meta_info": {"finish_reason": {"matched": "NaN happened"}}}:  # it then makes up a stop token
                raise Fault(f"{self.http.url} computed NaN logits in a reply")
            case {"meta_info": {"finish_reason": {"type": finish}} as meta} as answer:
                entries = meta.get("output_token_logprobs") or []  # one that was aborted in the queue has none
                if shown and entries:
                    images.check_expansion(self.http.url, prompt, answer.get("prompt_token_ids"), _IMAGE_FIX)
                return ReplyPart(answer.get("output_ids") or [], [entry[0] for entry in entries], finish == "abort")
        raise ServerError("/generate gave no finish_reason", 200)

    async def score(self, tokens: Tokens, start: int) -> Sequence[float]:
        """The first entry of its answer has no logprob, so one more is asked for."""
        request = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
        match await self.http("/generate", {**request, "logprob_start_len": start - 1}):
            case {"meta_info": {"input_token_logprobs": [_, *entries]}} if len(entries) == len(tokens) - start:
                return [entry[0] for entry in entries]
        raise ServerError("/generate gave no input_token_logprobs for these tokens", 200)

    async def abort(self) -> None:
        await self.http("/abort_request", {"abort_all": True})

    async def sleep(self) -> None:
        """SGLang refuses until its scheduler is idle, which may be a moment after the last answer."""
        for pause in (0.1, 0.5, 2, 5, None):
            try:
                await self.http("/release_memory_occupation", {})
                return
            except ServerError as error:
                if error.status != 400 or not pause:
                    raise
                await asyncio.sleep(pause)

    async def wake(self) -> None:
        await self.http("/resume_memory_occupation", {})

    async def load(self, folder: Path) -> None:
        request = {"model_path": str(folder), "flush_cache": True, "abort_all_requests": True}
        await self.http("/update_weights_from_disk", request)

    async def receiver(self, name: str) -> Receiver:
        match await self.http("/server_info", seconds=30):
            case {"tp_size": int(workers)}:
                return _Receiver(self.http.root, name, workers)
        raise ServerError("/server_info has no tp_size", 200)

    async def begin_update(self, seconds: float) -> None:
        await self.http("/begin_weight_update", {}, seconds)

    async def end_update(self, seconds: float) -> None:
        await self.http("/end_weight_update", {}, seconds)

    async def leave(self, name: str) -> None:
        await self.http("/destroy_weights_update_group", {"group_name": name}, 10)

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self.http("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self.http("/unload_lora_adapter", {"lora_name": name})
