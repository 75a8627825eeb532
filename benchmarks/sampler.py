"""Sampling: the embedded engine, beside vLLM. Both give each sampled token's logprob."""

import asyncio
import os

from benchmarks.race import RIG, Contestant, race
from benchmarks.workload import SHAPES, Workload, model, precision
from longrein.core.engine import Sampling
from longrein.engines.embedded import Embedded

_VLLM_ENV = {
    "LD_PRELOAD": f"{RIG}/vllm/lib/libiomp5.so",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


def embedded(turns):
    async def episode(engine, workload, number, prompt):
        for turn in range(workload.shape.turns):
            sample = await engine.generate(prompt, Sampling(workload.shape.reply, seed=number * 1000 + turn))
            assert len(sample.ids) == workload.shape.reply
            prompt = workload.after(prompt, sample.ids)

    async def main():
        async with Embedded().open(model()) as engine:
            for workload in map(Workload, turns):
                await asyncio.gather(*(episode(engine, workload, *each) for each in enumerate(workload.openings)))
                engine.executor.clear()  # as each step's new weights do

    asyncio.run(main())


def vllm(turns):
    from vllm import LLM, SamplingParams

    from longrein.system.heap import keep_freed_memory

    keep_freed_memory()
    options = {"enable_prefix_caching": True, "skip_tokenizer_init": True, "distributed_executor_backend": "uni"}
    engine = LLM(str(model().folder), dtype=precision()[1], block_size=32, **options)
    for workload in map(Workload, turns):
        prompts, length = workload.openings, workload.shape.reply
        sampling = SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False)
        for _ in range(workload.shape.turns):
            results = engine.generate([{"prompt_token_ids": p.tolist()} for p in prompts], sampling, use_tqdm=False)
            replies = [result.outputs[0].token_ids for result in results]
            assert all(len(reply) == length for reply in replies)
            prompts = list(map(workload.after, prompts, replies))


def measure(repeats):
    contestants = [Contestant("longrein", embedded), Contestant("vLLM", vllm, "vllm", _VLLM_ENV)]
    return race(contestants, dict.fromkeys(SHAPES), repeats)
