"""The vLLM engine: how to start its server, and which routes sample and sync weights."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from longrein.core.engine import Model, Sampling
from longrein.core.errors import Fault, InputError
from longrein.core.images import PromptImage
from longrein.core.tokens import Tokens
from longrein.engines.servers import Servers, images
from longrein.engines.servers.api import Api, Http, ReplyPart, Served, ServerError, sampling_params
from longrein.engines.servers.broadcast import Group, Post, Receiver

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""All that --max-lora-rank takes."""
_NCCL = '{"backend":"nccl"}'
_WITH_IMAGES = "/inference/v1/generate"
_IMAGE_FIX = (
    "For images, start vLLM 0.32 or later with --enable-scale-out, with rollout.processor_args as "
    "--mm-processor-kwargs, and without --language-model-only."
)
_DEFAULT_SHARE = 0.9
"""About what vLLM takes of a device without --gpu-memory-utilization."""
_BESIDE_CACHE = 2 * 1024**3
"""On each device, for activations and CUDA graphs."""
_STATE_BLOCK = 64 * 1024**2
"""A bound on a block of a hybrid's cache, which holds the state of one group of recurrent layers."""
_FEWEST_SEQUENCES, _MOST_SEQUENCES = 8, 256


class Vllm(Servers):
    kind: str = "vllm"
    nccl_library_variable: ClassVar[str] = "VLLM_NCCL_SO_PATH"

    def api(self, http: Http) -> Api:
        return _Api(http)

    def command(self, model: Model, dtype: str, port: int) -> tuple[Sequence[str], Mapping[str, str]]:
        from longrein.models.vision import load_vision  # imports transformers

        arguments = [
            *("-m", "vllm.entrypoints.cli.main", "serve", str(model.folder), "--dtype", dtype),
            *("--host", "127.0.0.1", "--port", str(port), "--tensor-parallel-size", str(self.tensor_parallel)),
            *("--max-model-len", str(model.context), "--logprobs-mode", "processed_logprobs"),
            *("--generation-config", "vllm", "--disable-uvicorn-access-log"),
            *("--seed", str(port)),  # or all replicas would draw the same numbers
        ]
        variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}
        if sequences := self._max_sequences(model):
            arguments += ["--max-num-seqs", str(sequences)]
        if rank := model.lora_rank:
            _check_lora_precision(model)
            arguments += ["--enable-lora", "--max-lora-rank", str(next((n for n in _RANKS if n >= rank), rank))]
            variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        elif self.transfer == "broadcast" and not model.colocation:
            arguments += ["--weight-transfer-config", _NCCL]
        if model.fp32_lm_head:
            arguments += ["--hf-overrides", '{"head_dtype": "float32"}']
        if vision := load_vision(model.folder, model.processor_args):
            # It then resizes as the learner does. Qwen's processor also reads videos, which only torchvision does.
            backend = {"backend": "pil"} if vision.config["model_type"] == "idefics3" else {}
            settings = json.dumps({**backend, **model.processor_args})
            arguments += ["--enable-scale-out", "--mm-processor-kwargs", settings]
        if model.colocation:
            arguments += ["--enable-sleep-mode", "--gpu-memory-utilization", f"{model.colocation.spare:.2f}"]
        return arguments, variables

    def untempered_fix(self) -> str:
        return "Start vLLM with --logprobs-mode processed_logprobs."

    def _max_sequences(self, model: Model) -> int | None:
        """vLLM refuses to start a hybrid whose cache has fewer blocks than --max-num-seqs. None for other models."""
        from longrein.models.architecture import meta_model, recurrent_layers  # imports torch
        from longrein.models.device import choose, memory_of

        try:
            module = meta_model(model.folder)
        except InputError:  # vLLM serves some models that transformers does not know.
            return None
        if not recurrent_layers(module):
            return None
        device, dtype = choose(model.device, model.precision)
        share = model.colocation.spare if model.colocation else _DEFAULT_SHARE
        room = self.tensor_parallel * (share * memory_of(device) - _BESIDE_CACHE)
        cache = room - dtype.itemsize * module.num_parameters()
        return min(max(int(cache // _STATE_BLOCK), _FEWEST_SEQUENCES), _MOST_SEQUENCES)


def _check_lora_precision(model: Model) -> None:
    from longrein.models.device import choose  # imports torch

    device, dtype = choose(model.device, model.precision)
    if device.type == "cuda" and dtype.itemsize == 4:
        raise InputError(
            "precision: it is fp32, and on a GPU vLLM's kernels for LoRA take only 16-bit numbers. "
            "Take precision=bf16, or engine.kind=embedded."
        )


class _Receiver(Receiver):
    def open(self, device: Any) -> tuple[Group, Post]:
        from longrein.engines.servers.groups import NcclGroup  # imports torch

        group = NcclGroup(1 + self.workers, device)
        info = {"nccl_unique_id_b64": b64encode(group.id).decode(), "rank_offset": 1, "world_size": 1 + self.workers}
        packing = {"packed": True, "packed_buffer_size_bytes": 2**40}  # So each request is one broadcast.
        return group, ("/init_weight_transfer_engine", {"init_info": info | packing})

    def announce(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> Post:
        return "/update_weights", {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}}


class _Api:
    broadcast_fix = f"It needs NCCL, and vLLM 0.32 or later, started with --weight-transfer-config '{_NCCL}'."
    control_fix = "Start vLLM with VLLM_SERVER_DEV_MODE=1."
    adapter_fix = "For LoRA, start vLLM with --enable-lora, --max-lora-rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."

    def __init__(self, http: Http) -> None:
        self.http, self._name = http, ""

    async def describe(self) -> Served:
        match await self.http("/v1/models", seconds=30):
            case {"data": [{"id": str(name), "root": str(root), "max_model_len": int(context)}, *_]}:
                self._name = name
                return Served(root, context)
        raise ServerError("/v1/models lists no model with a root and a max_model_len", 200)

    async def ping(self, seconds: float) -> None:
        await self.http("/health", seconds=seconds)

    async def generate(self, prompt: Tokens, sampling: Sampling, adapter: str | None) -> ReplyPart:
        """Every setting is sent, since the server would take one that is missing from the model's files.

        Only the seed is not. On a CPU, a request with one ends the server if its prompt is read in two parts.
        """
        settings = {"max_tokens": sampling.max_tokens, **sampling_params(sampling)}
        settings |= {"top_k": 0, "ignore_eos": True, "logprobs": 0}
        request: dict[str, Any] = {"model": adapter or self._name, "return_token_ids": True}
        if sampling.images:
            return await self._generate_with_images(prompt, sampling.images, {**request, "sampling_params": settings})
        request |= {"prompt": prompt, **settings, "return_tokens_as_token_ids": True}
        match await self.http("/v1/completions", request):
            case {"choices": [{"finish_reason": _} as choice]}:
                return self._part(choice, (choice.get("logprobs") or {}).get("token_logprobs") or [])
        raise ServerError("/v1/completions gave no choice", 200)

    async def _generate_with_images(
        self, prompt: Tokens, shown: Sequence[PromptImage], request: Mapping[str, Any]
    ) -> ReplyPart:
        """Only this route takes token ids together with images."""
        parts = [{"type": "image_url", "url": url} for url in await images.data_urls(shown)]
        request = {**request, "token_ids": images.collapsed(prompt, shown), "content_parts": parts}
        try:
            answer = await self.http(_WITH_IMAGES, request)
        except ServerError as error:
            if error.status in (400, 403, 404):
                raise Fault(f"{self.http.url} refused a prompt with images: {error}. {_IMAGE_FIX}") from None
            raise
        match answer:
            case {"choices": [{"finish_reason": _} as choice]}:
                if choice.get("token_ids"):
                    images.check_expansion(self.http.url, prompt, answer.get("prompt_token_ids"), _IMAGE_FIX)
                entries = (choice.get("logprobs") or {}).get("content") or []
                return self._part(choice, [entry["logprob"] for entry in entries])
        raise ServerError(f"{_WITH_IMAGES} gave no choice", 200)

    def _part(self, choice: Mapping[str, Any], logprobs: Sequence[float]) -> ReplyPart:
        if (finish := choice["finish_reason"]) not in ("stop", "length", "abort"):
            raise Fault(f"{self.http.url} ended a reply with the finish_reason {finish!r}")
        return ReplyPart(choice.get("token_ids") or [], logprobs, finish == "abort")

    async def score(self, tokens: Tokens, start: int) -> Sequence[float]:
        request = {"model": self._name, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        match await self.http("/v1/completions", request):
            case {"choices": [{"prompt_logprobs": list(entries)}]} if len(entries) == len(tokens):
                return [entries[place][str(tokens[place])]["logprob"] for place in range(start, len(tokens))]
        raise ServerError("/v1/completions gave no prompt_logprobs for these tokens", 200)

    async def abort(self) -> None:
        """Older releases have no route that only aborts."""
        await self.http("/pause?mode=abort&clear_cache=false", {})
        await self.http("/resume", {})

    async def sleep(self) -> None:
        await self.http("/sleep?level=1", {})

    async def wake(self) -> None:
        await self.http("/wake_up", {})

    async def load(self, folder: Path) -> None:
        await self.http("/pause?mode=abort&clear_cache=true", {})
        await self.http("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        await self.http("/resume", {})

    async def receiver(self, name: str) -> Receiver:
        match await self.http("/get_world_size", seconds=30):
            case {"world_size": int(workers)}:
                return _Receiver(self.http.root, name, workers)
        raise ServerError("/get_world_size gave no world_size", 200)

    async def begin_update(self, seconds: float) -> None:
        await self.http("/pause?mode=abort&clear_cache=true", {}, seconds)
        await self.http("/start_weight_update", {}, seconds)

    async def end_update(self, seconds: float) -> None:
        await self.http("/finish_weight_update", {}, seconds)
        await self.http("/resume", {}, seconds)

    async def leave(self, name: str) -> None:
        """vLLM has only one group, which the next replaces."""

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self.http("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self.http("/v1/unload_lora_adapter", {"lora_name": name})
