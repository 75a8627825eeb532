"""Sampling the agent workload: the embedded engine, beside transformers' `generate` on a batch of all episodes."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.workload import REPLY, TURNS, compare, set_up
from longrein.core.engine import Sampling
from longrein.engines.embedded import Embedded
from longrein.models.device import choose


async def embedded(engine, workload):
    async def episode(number, prompt):
        for turn in range(TURNS):
            sample = await engine.generate(prompt, Sampling(REPLY, seed=number * TURNS + turn))
            assert len(sample.ids) == REPLY
            prompt = workload.after(prompt, sample.ids)

    await asyncio.gather(*(episode(*opening) for opening in enumerate(workload.openings)))


def generate(module, workload):
    prompts = workload.openings
    for _ in range(TURNS):
        ids = torch.from_numpy(np.stack(prompts)).to(module.device, torch.long)
        lengths = {"min_new_tokens": REPLY, "max_new_tokens": REPLY}
        whole = module.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths)
        prompts = list(map(workload.after, prompts, whole[:, -REPLY:].numpy(force=True)))


def main():
    model, repeats = set_up(__doc__)
    device, dtype = choose(model.device, model.precision)
    module = AutoModelForCausalLM.from_pretrained(model.folder, dtype=dtype).to(device)
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        engine = runner.run(stack.enter_async_context(Embedded().open(model)))
        cases = {
            "longrein": lambda workload: runner.run(embedded(engine, workload)),
            "transformers generate": lambda workload: generate(module, workload),
        }
        compare(cases, model, repeats)
        runner.run(stack.aclose())


if __name__ == "__main__":
    main()
