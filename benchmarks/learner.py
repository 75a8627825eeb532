"""Forward and backward: the token tree, beside plain transformers on a sequence an episode and a sequence a call.

All hold fp32 weights, multiply in the same precision, compute logits only where a token was sampled, keep freed memory,
and recompute no activations. The mean logprob shows that they do the same work. The slowest peer does a quarter of it.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.race import Contestant, peak_memory, race
from benchmarks.workload import AGENT, UNSHARED, Workload, model, precision
from longrein.algorithms.examples import Example
from longrein.core.chat import Request, tool_call
from longrein.core.engine import Unsampled
from longrein.core.episode import Call
from longrein.gateway.template import ChatTemplate
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from longrein.system.heap import keep_freed_memory
from tests.batches import set_gradient

TAU2 = "recorded tau2 conversations"
OURS, PER_EPISODE, PER_CALL = "longrein", "a sequence an episode", "a sequence a call"
_CONVERSATIONS = Path(__file__).parents[2] / "shared/data/tau2/conversations.jsonl"
_WEIGHT = 1e-3


def episodes(turn):
    """The calls of each."""
    if turn.case == TAU2:
        yield from _recorded() if turn.seed else [_recorded()[0][:1]]
        return
    workload = Workload(turn)
    for prompt in workload.openings:
        calls = []
        for _ in range(workload.shape.turns):
            calls.append(Call(prompt, Unsampled.of(workload.text(workload.shape.reply)), 1.0))
            prompt = workload.after(prompt, calls[-1].reply.ids)
        yield calls


@cache
def _recorded():
    """The first four airline conversations under the domain's policy, each as far as it fits 4,096 tokens."""
    from longrein.envs.tau2.domains import domain_named

    template, policy, found = ChatTemplate(model().folder), domain_named("airline").build().get_policy(), []
    rows = [row for row in map(json.loads, _CONVERSATIONS.read_text().splitlines()) if row["domain"] == "airline"]
    for row in rows[:4]:
        history, calls = [{"role": "system", "content": policy}], []
        for said in row["messages"][1:]:
            message = {"role": said["role"], "content": said.get("content") or ""}
            if said.get("tool_calls"):
                message["tool_calls"] = [tool_call(call["name"], call["arguments"]) for call in said["tool_calls"]]
            if said["role"] == "assistant":
                request = Request(history)
                calls.append(Call(template.render(request), Unsampled.of(template.write(request, message)), 1.0))
            history = [*history, message]
        found.append([call for call in calls if len(call.tokens) <= 4096])
    return found


def tree(turns):
    learner = Learner(LearnerConfig(), model())
    for turn in turns:
        logprobs = set_gradient(learner, [Example(call, 1.0, _WEIGHT) for calls in episodes(turn) for call in calls])
        turn.notes.update({"mean logprob": float(logprobs.mean()), "GB so far": peak_memory() / 1e9})


def per_episode(turns):
    _plain(turns, lambda calls: [calls])


def per_call(turns):
    _plain(turns, lambda calls: [[call] for call in calls])


def _plain(turns, sequences):
    keep_freed_memory()
    device, dtype = precision()
    module = AutoModelForCausalLM.from_pretrained(model().folder, dtype=torch.float32).to(device)
    for turn in turns:
        found = [backward(module, dtype, some) for calls in episodes(turn) for some in sequences(calls)]
        turn.notes.update({"mean logprob": float(np.concatenate(found).mean()), "GB so far": peak_memory() / 1e9})


def backward(module, dtype, calls):
    """One sequence, of calls that continue each other. Gives the logprobs."""
    tokens = torch.from_numpy(calls[-1].tokens).to(module.device, torch.long)
    rows = torch.cat([torch.arange(len(call.reply.ids)) + len(call.prompt) - 1 for call in calls]).to(module.device)
    with torch.autocast(module.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        logits = module(tokens[None, :-1], use_cache=False, logits_to_keep=rows).logits[0]
    logprobs = logits.float().log_softmax(-1).gather(1, tokens[rows + 1, None])[:, 0]
    if logprobs.requires_grad:
        (-_WEIGHT * logprobs.sum()).backward()
    return logprobs.numpy(force=True)


def measure(repeats):
    contestants = [Contestant(OURS, tree), Contestant(PER_EPISODE, per_episode)]
    contestants += [Contestant(PER_CALL, per_call, stride=4)]
    cases = {AGENT: None, UNSHARED: [OURS, PER_EPISODE]}
    if _CONVERSATIONS.exists():
        cases[TAU2] = [OURS, PER_EPISODE]
    else:
        print(f"  The {TAU2} are left out: there is no {_CONVERSATIONS}.")
    return race(contestants, cases, repeats)[AGENT]
