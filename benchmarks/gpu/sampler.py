"""The embedded engine on the agent workload, beside transformers' `generate` and its continuous batching."""

import asyncio
import gc
import time
from importlib.util import find_spec
from statistics import median

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.gpu.shapes import build, describe, random_weights
from benchmarks.workload import AGENT, SHAPES
from longrein.core.engine import Sampling
from longrein.core.tokens import as_tokens
from longrein.engines.embedded import Embedded
from longrein.models.device import choose

SHAPE = SHAPES[AGENT]
SAMPLING = {"max_new_tokens": SHAPE.reply, "do_sample": True, "top_k": 0, "eos_token_id": -1, "pad_token_id": 0}


def play(answer, vocabulary):
    """Gives the seconds, after one turn to warm up. `answer` takes a turn's prompts, and gives their replies."""
    times = []
    for seed, turns in enumerate([1, SHAPE.turns, SHAPE.turns]):
        rng, began = np.random.default_rng(seed), time.perf_counter()
        preamble, tasks = (
            rng.integers(1, vocabulary, SHAPE.preamble),
            rng.integers(1, vocabulary, (SHAPE.tasks, SHAPE.task)),
        )
        prompts = np.array([[*preamble, *task] for task in tasks for _ in range(SHAPE.episodes)])
        for _ in range(turns):
            replies = np.array(answer(prompts))
            assert replies.shape == (len(prompts), SHAPE.reply)
            prompts = np.hstack([prompts, replies, rng.integers(1, vocabulary, (len(prompts), SHAPE.observation))])
        times.append(time.perf_counter() - began)
    return median(times[1:])


async def embedded(model):
    async def replies(prompts):
        asked = (engine.generate(as_tokens(p), Sampling(SHAPE.reply, seed=n)) for n, p in enumerate(prompts))
        return [sample.ids for sample in await asyncio.gather(*asked)]

    def answer(prompts):
        return asyncio.run_coroutine_threadsafe(replies(prompts), loop).result()

    loop = asyncio.get_running_loop()
    async with Embedded().open(model) as engine:
        return await asyncio.to_thread(play, answer, model.vocabulary)


def generate(module, vocabulary):
    def answer(prompts):
        tokens = torch.from_numpy(prompts).to(module.device)
        output = module.generate(tokens, GenerationConfig(**SAMPLING), attention_mask=torch.ones_like(tokens))
        return output[:, prompts.shape[1] :].tolist()

    return play(answer, vocabulary)


def continuous_batching(module, vocabulary):
    """One manager serves all turns, so that it shares their prefixes. Without flash-attn it would fetch a kernel."""

    def answer(prompts):
        requests, done = manager.add_requests(prompts.tolist(), max_new_tokens=SHAPE.reply), {}
        while len(done) < len(requests):
            assert manager.is_running()
            if (result := manager.get_result(timeout=1)) and result.is_finished():
                done[result.request_id] = result.generated_tokens
        return [done[request] for request in requests]

    config = ContinuousBatchingConfig(
        num_blocks=256, max_batch_tokens=4096, auto_switch_to_flash=bool(find_spec("flash_attn"))
    )
    with module.continuous_batching_context_manager(GenerationConfig(**SAMPLING), True, 5, config) as manager:
        return play(answer, vocabulary)


def run(part):
    model = describe("Qwen3-0.6B" if part.device == "cuda" else "small", part.folder, part.device, "auto")
    device, dtype = choose(model.device, model.precision)
    with random_weights(device):
        ours, peers = asyncio.run(embedded(model)), []
    part.figure("sampler: seconds", ours)
    gc.collect()
    for peer in (generate, continuous_batching):
        with part.case(name := f"sampler: {peer.__name__}"):
            peers.append(peer(build(model, dtype, device), model.vocabulary))
            part.figure(f"{name} seconds", peers[-1])
            part.ratio("sampler", min(peers) / ours, 2)
