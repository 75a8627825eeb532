"""What every engine that is a server must do. A test module gives `settings`, for a server on `model` with LoRA on."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from longrein.algorithms.examples import Example
from longrein.core.engine import Sampling
from longrein.core.errors import InputError
from longrein.core.loss import Teacher
from longrein.core.tokens import as_tokens
from longrein.gateway.template import ChatTemplate
from longrein.jobs.train.teacher import open_servers
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from tests.engines.servers import LETTERS, chat_model
from tests.records import call
from tests.tiny import reference_logprobs, reference_model

PROMPT = as_tokens(np.random.default_rng(0).integers(3, LETTERS, 300))


@torch.no_grad()
def gaps(module, sample, temperature=1.0):
    """A server's own distribution still has the padding ids."""
    return np.abs(reference_logprobs(module, PROMPT, sample.ids, temperature, None).numpy() - sample.logprobs)


def changed(model, version, lora):
    """Other weights, and a plain model that has them."""
    learner = Learner(LearnerConfig(lora={"rank": 8} if lora else None), model)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, learner.network.module.parameters()):
            weight.add_(0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(version)))
    (module := reference_model(model)).load_state_dict(learner.weights().tensors)
    return learner.weights(version), module


async def check_teacher(kind, url, model, templates):
    spans = [(1, 9), (40, 60), (80, 300), (50, 51)]
    batch = [Example(call(PROMPT[:start], PROMPT[start:stop], temperature=0.5), 0, 1) for start, stop in spans]
    batch.append(Example(call(PROMPT[:40], [5, 6, 7]), 0, 1))
    teacher, student = Teacher(kind=kind, urls=url), replace(model, context=512)
    policy = SimpleNamespace(template=ChatTemplate(model.folder), model=student)
    async with open_servers(teacher, policy) as servers:
        for example in await servers.scored(batch):
            plain = reference_logprobs(reference_model(model), example.call.prompt, example.call.reply.ids, 1, None)
            assert example.teacher_logprobs == pytest.approx(plain.tolist(), abs=Contract.bound)
    with pytest.raises(InputError, match="has another tokenizer"):
        await open_servers(teacher, SimpleNamespace(template=templates("smollm2"))).__aenter__()


class Contract:
    long = 200
    """Tokens in a reply that outlasts an update."""
    bound = 1e-4
    adapter_bound = 1e-4

    @asynccontextmanager
    async def opened(self, settings, model, lora=False):
        async with settings.open(replace(model, lora_rank=8 if lora else None)) as engine:
            yield engine

    @pytest.mark.parametrize("temperature", [1.0, 0.7])
    async def test_logprobs_are_those_of_plain_transformers(self, settings, model, temperature):
        async with self.opened(settings, model) as engine:
            requests = [engine.generate(PROMPT, Sampling(20, temperature, seed=seed)) for seed in range(4)]
            samples = await asyncio.gather(*requests)
        assert max(gaps(reference_model(model), sample, temperature).max() for sample in samples) < self.bound
        assert {(len(sample.ids), *set(sample.versions)) for sample in samples} == {(20, 0)}
        assert len({sample.ids.tobytes() for sample in samples}) == 4
        assert max(sample.ids.max() for sample in samples) < LETTERS

    @pytest.mark.parametrize("texts", [(*"abcd",), (*map("".join, product("abcdefghijkl", "mnopqrstuvwx")),)])
    async def test_a_reply_ends_with_its_first_stop_token_or_text(self, settings, model, texts):
        ids = frozenset(range(2, 12))
        async with self.opened(settings, model) as engine:
            by_id = (await engine.generate(PROMPT, Sampling(300, stop_ids=ids))).ids.tolist()
            by_text = (await engine.generate(PROMPT, Sampling(300, stop_texts=texts))).ids.tolist()
        decode = AutoTokenizer.from_pretrained(model.folder).decode
        assert [n + 1 for n, id in enumerate(by_id) if id in ids] == [len(by_id)]
        assert [any(text in decode(reply) for text in texts) for reply in (by_text[:-1], by_text)] == [False, True]

    @pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
    async def test_a_reply_goes_on_across_new_weights_and_no_cached_prefix_outlives_them(self, settings, model, lora):
        (first, old), (second, new) = (changed(model, version, lora) for version in (1, 2))
        async with self.opened(settings, model):  # an adapter goes on top of whatever an earlier test has left
            pass
        async with self.opened(settings, model, lora) as engine:
            await engine.update(first)
            long = asyncio.create_task(engine.generate(PROMPT, Sampling(self.long)))
            await engine.generate(PROMPT, Sampling(3))
            await engine.update(second)
            after, across = await engine.generate(PROMPT, Sampling(5)), await long
        assert (after.versions.tolist(), len(across.ids), set(across.versions)) == ([2] * 5, self.long, {1, 2})
        bound = self.adapter_bound if lora else self.bound
        assert gaps(new, after).max() < bound < gaps(old, after).max() / 5
        assert np.where(across.versions == 2, gaps(new, across), gaps(old, across)).max() < bound
        assert not (model.out / "weights").exists()

    @pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
    async def test_a_reply_waits_while_the_server_sleeps_and_goes_on_with_the_next_weights(self, settings, model, lora):
        weights, new = changed(model, 1, lora)
        async with self.opened(settings, model):
            pass
        async with self.opened(settings, model, lora) as engine:
            engine.replicas[0].colocated = True
            long = asyncio.create_task(engine.generate(PROMPT, Sampling(self.long)))
            for _ in range(5):  # The first ones may overtake it on its way to the server.
                await engine.generate(PROMPT, Sampling(3))
            await engine.sleep()
            late = asyncio.create_task(engine.generate(PROMPT, Sampling(3)))
            assert not (await asyncio.wait([long, late], timeout=0.3))[0]
            await engine.update(weights)
            across = await long
            assert ((await late).versions.tolist(), set(across.versions)) == ([1] * 3, {0, 1})
        found = np.where(across.versions == 1, gaps(new, across), gaps(reference_model(model), across))
        assert (len(found), found.max() < (self.adapter_bound if lora else self.bound)) == (self.long, True)

    async def test_a_server_that_an_earlier_job_trained_gets_the_models_own_weights_back(self, settings, model):
        async with self.opened(settings, model) as engine:
            await engine.update(changed(model, 1, lora=False)[0])
        async with self.opened(settings, model) as engine:
            assert gaps(reference_model(model), await engine.generate(PROMPT, Sampling(5))).max() < self.bound

    async def test_a_reply_may_fill_the_context(self, settings, model):
        prompt = np.resize(PROMPT, model.context - 12)
        async with self.opened(settings, model) as engine:
            assert 6 <= len((await engine.generate(prompt, Sampling(12))).ids) <= 12

    async def test_another_model_or_a_shorter_context_is_named_at_the_start(self, settings, model, tmp_path):
        with pytest.raises(InputError, match=r"whose hidden_size is \d+, and the job's model has 8\. Start the server"):
            async with self.opened(settings, chat_model(tmp_path / "other", hidden_size=8)):
                pass
        with pytest.raises(InputError, match=r"the job needs 9000\. Set rollout\.max_context=409"):
            async with self.opened(settings, replace(model, context=9000)):
                pass
