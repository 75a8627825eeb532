"""The learner against plain transformers, run call by call."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from longrein.learner.advantages import Example
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from tests.records import call
from tests.tiny import PLAIN, TREE, VOCABULARY, reference_logprobs, reference_model


def random_batch(seed, calls=9, scale=1):
    """Calls that continue, edit, repeat and replace earlier ones, as harnesses do."""
    rng = np.random.default_rng(seed)

    def text(least, most):
        return rng.integers(0, VOCABULARY, rng.integers(least, scale * most + 1)).tolist()

    histories, batch = [text(8, 12)], []
    for _ in range(calls):
        history = histories[rng.integers(len(histories))]
        cut = rng.integers(1, len(history))
        prompt, reply = [
            (history + text(0, 6), text(1, 8)),
            (history + text(0, 6), text(1, 8)),
            (history[:cut] + text(1, 6), text(1, 8)),
            (history[:cut], history[cut:] + text(0, 2)),
            (text(1, 9), text(1, 8)),
        ][rng.integers(5)]
        histories.append(prompt + reply)
        sampled = -rng.uniform(2, 7, len(reply))
        batch.append(Example(call(prompt, reply, sampled, rng.choice([1, 0.7])), rng.normal(), rng.uniform(0.5, 1)))
    return batch


def expected(module, batch):
    module.zero_grad()
    logprobs = []
    for example in batch:
        own = reference_logprobs(module, example.call.prompt, example.call.reply.ids, example.call.temperature)
        behaviour = (own.detach() - torch.from_numpy(example.call.reply.logprobs)).exp().clamp(max=2)
        (-example.weight * example.advantage * behaviour * own).sum().backward()
        logprobs.append(own.detach().numpy())
    return np.concatenate(logprobs), gradient(module)


def gradient(module):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in module.parameters()])


def assert_exact(model, batch, budgets):
    logprobs, grad = expected(reference_model(model), batch)
    for budget in budgets:
        learner = Learner(LearnerConfig(token_budget=budget), model)
        assert np.abs(learner.backward(batch) - logprobs).max() < 1e-4
        assert (gradient(learner.network.module) - grad).norm() < 1e-4 * grad.norm()


@pytest.mark.parametrize("name", [*TREE, *PLAIN])
@pytest.mark.parametrize("seed", [0, 1])
def test_logprobs_and_gradients_are_exact_however_the_tree_is_split(tiny, name, seed):
    assert_exact(tiny(name), random_batch([seed, *name.encode()]), [4, 23, 999])


@pytest.mark.parametrize("seed", range(2, 12))
def test_more_trees_down_to_one_token_at_a_time(tiny, seed):
    assert_exact(tiny("qwen3"), random_batch(seed, calls=seed), [1 + seed % 3, 2 * seed])


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_tree_that_takes_several_attention_blocks_and_logit_chunks(tiny, name, monkeypatch):
    monkeypatch.setattr("longrein.learner.head.LOGITS", 100 * VOCABULARY)
    assert_exact(tiny(name), random_batch(0, calls=14, scale=15), [300, 9999])


@pytest.mark.parametrize("name", [*TREE, *PLAIN])
def test_the_tree_is_used_where_it_can_be_and_a_reason_is_given_where_not(tiny, name):
    assert bool(Learner(LearnerConfig(), tiny(name)).why_no_tree) == (name in PLAIN)


def test_each_node_is_computed_once_and_only_context_again(tiny):
    preamble = list(range(20))
    batch = [Example(call(preamble, [30 + index] * 11), 1, 1) for index in range(8)]
    learner = Learner(LearnerConfig(token_budget=40), tiny("llama"))
    seen = {True: 0, False: 0}

    def count(module, inputs):
        seen[torch.is_grad_enabled()] += inputs[0].numel()

    learner.network.module.get_input_embeddings().register_forward_pre_hook(count)
    learner.backward(batch)
    assert seen == {True: 20 + 8 * 10, False: 20}


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_in_bf16_the_gradient_errs_at_most_twice_as_much_as_plain_transformers(tiny, name, monkeypatch):
    monkeypatch.setattr("longrein.models.attention.CPU_ROWS", 16)
    model, batch = tiny(name), random_batch(3, calls=20, scale=3)
    (_, exact), (_, plain) = (
        expected(reference_model(model, dtype), batch) for dtype in (torch.float32, torch.bfloat16)
    )
    learner = Learner(LearnerConfig(token_budget=50), replace(model, precision="bf16"))
    learner.backward(batch)
    assert 0 < (gradient(learner.network.module) - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_oss", "qwen3_next"])
def test_in_bf16_the_gap_is_at_most_twice_that_of_plain_transformers(tiny, name):
    model, batch = tiny(name), random_batch(3, calls=20)
    exact, _ = expected(reference_model(model), batch)
    plain, _ = expected(reference_model(model, torch.bfloat16), batch)
    ours = Learner(LearnerConfig(token_budget=50), replace(model, precision="bf16")).backward(batch)
    assert 0 < np.abs(ours - exact).mean() <= 2 * np.abs(plain - exact).mean()
