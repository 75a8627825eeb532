"""Forward and backward on the agent workload: the token tree, beside plain transformers on a sequence an episode.

Both hold fp32 weights, multiply in the same precision, compute logits only where a token was sampled, and recompute no
activations. The benchmark also shows how far their logprobs lie from those of plain transformers in fp32.
"""

from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.workload import REPLY, TURNS, Workload, compare, set_up
from longrein.core.engine import Sample
from longrein.core.episode import Call
from longrein.learner.advantages import Example
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from longrein.models.device import choose


def episodes(workload):
    """The calls of each."""
    for prompt in workload.openings:
        calls = []
        for _ in range(TURNS):
            reply = Sample(workload.text(REPLY), np.full(REPLY, -15, np.float32), np.zeros(REPLY, np.int32))
            calls.append(Call(prompt, reply, 1.0))
            prompt = workload.after(prompt, reply.ids)
        yield calls


def tree(learner, workload):
    return learner.backward([Example(call, 1.0, 1e-3) for calls in episodes(workload) for call in calls])


def sequences(module, dtype, workload):
    found = []
    for calls in episodes(workload):
        tokens = torch.from_numpy(calls[-1].tokens).to(module.device, torch.long)
        rows = torch.cat([torch.arange(REPLY) + len(call.prompt) - 1 for call in calls]).to(module.device)
        with torch.autocast(module.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = module(tokens[None, :-1], use_cache=False, logits_to_keep=rows).logits[0]
        logprobs = logits.float().log_softmax(-1).gather(1, tokens[rows + 1, None])[:, 0]
        if logprobs.requires_grad:
            (-1e-3 * logprobs.sum()).backward()
        found.append(logprobs.numpy(force=True))
    return np.concatenate(found)


def main():
    model, repeats = set_up(__doc__)
    device, dtype = choose(model.device, model.precision)
    module = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32).to(device)
    cases = {
        "longrein": partial(tree, Learner(LearnerConfig(), model)),
        "a sequence an episode": partial(sequences, module, dtype),
    }
    compare(cases, model, repeats)
    module.requires_grad_(False)
    exact = sequences(module, torch.float32, Workload(model, 0))
    for name, case in cases.items():
        print(f"  {name:36}{np.abs(case(Workload(model, 0)) - exact).mean():7.4f} from fp32 in mean logprob")


if __name__ == "__main__":
    main()
