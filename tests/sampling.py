"""Conversations with an engine, and how far their logprobs are from those of plain transformers."""

import asyncio

import numpy as np
import torch

from longrein.core.engine import Sampling
from longrein.core.tokens import as_tokens
from tests.tiny import VOCABULARY, reference_logprobs, reference_model


@torch.no_grad()
def gaps(module, prompt, sample, temperature=1.0):
    return np.abs(reference_logprobs(module, prompt, sample.ids, temperature).numpy() - sample.logprobs)


def text(rng, length):
    return as_tokens(rng.integers(0, VOCABULARY, length))


async def converse(engine, prompt, seed, turns=3, most=9):
    """Turns of uneven length, so that replies join and leave the batch at different times."""
    rng, calls = np.random.default_rng(seed), []
    for turn in range(turns):
        sampling = Sampling(int(rng.integers(1, most)), float(rng.choice([1, 0.6])), seed=seed * 10 + turn)
        sample = await engine.generate(prompt, sampling)
        calls.append((prompt, sample, sampling.temperature))
        kept = sample.ids[: len(sample.ids) - rng.integers(2)]  # a harness may not send back what it got
        prompt = np.concatenate([prompt, kept, text(rng, rng.integers(0, 7))])
    return calls


async def crowd(engine, preamble=18, **options):
    rng = np.random.default_rng(0)
    shared = text(rng, preamble)
    prompts = [np.concatenate([shared, text(rng, 4)]) for _ in range(2)] * 2 + [text(rng, preamble)]
    played = await asyncio.gather(*(converse(engine, prompt, seed, **options) for seed, prompt in enumerate(prompts)))
    return [call for calls in played for call in calls]


@torch.no_grad()
def gap_of_plain_bf16(model, calls):
    exact, rounded = reference_model(model), reference_model(model, torch.bfloat16)
    each = [reference_logprobs(rounded, p, s.ids, t) - reference_logprobs(exact, p, s.ids, t) for p, s, t in calls]
    return torch.cat(each).abs().mean()
