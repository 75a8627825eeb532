import asyncio
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from longrein.core.engine import Colocation, Sampling, Weights
from longrein.core.errors import Fault
from longrein.core.tokens import as_tokens
from longrein.engines.embedded import Embedded
from longrein.engines.embedded.drafts import Drafter
from longrein.models import kernels
from longrein.models.device import process_threads
from tests.batches import random_batch
from tests.sampling import crowd, gap_of_plain_bf16, gaps, text
from tests.tiny import PLAIN, TREE, VOCABULARY, reference_logprobs, reference_model, write_model


def only_quick(quick, names):
    """The other architectures are left to the integration tests."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.integration) for name in names]


ONE_OF_EACH_KIND = ("llama", "gemma2", "gpt_oss", "qwen3_5_text", "nemotron_h", "lfm2", "llama-dynamic", "opt")


@pytest.mark.parametrize("name", only_quick(ONE_OF_EACH_KIND, [*TREE, *PLAIN]))
async def test_logprobs_are_those_of_plain_transformers_with_the_cache_cold_and_warm(tiny, name):
    module = reference_model(tiny(name))
    async with Embedded().open(tiny(name)) as engine:
        cold, warm = await crowd(engine), await crowd(engine)
    assert max(gaps(module, *call).max() for call in cold + warm) < 1e-4
    assert [sample.ids.tolist() for _, sample, _ in cold] == [sample.ids.tolist() for _, sample, _ in warm]


@pytest.mark.parametrize("name", only_quick(["llama"], ["llama", "gpt_oss", "qwen3_5_text"]))
async def test_long_prompts_and_replies_in_a_cache_that_must_evict_and_queue(tiny, name):
    model = replace(tiny(name), context=1500)
    async with Embedded(cache=1, max_batch=4).open(model) as engine:
        calls = await crowd(engine, preamble=1100, turns=2, most=90)
    assert max(gaps(reference_model(model), *call).max() for call in calls) < 1e-4


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("name", only_quick(["mistral"], ["qwen2", "mistral", "qwen3_5_text"]))
async def test_without_a_compiler_it_is_as_exact(tiny, name):
    async with Embedded().open(tiny(name)) as engine:
        calls = await crowd(engine, preamble=700, most=50)
    assert max(gaps(reference_model(tiny(name)), *call).max() for call in calls) < 1e-4


@pytest.mark.usefixtures("gpu_path")
@pytest.mark.parametrize("name", only_quick(["gpt_oss"], ["llama", "gpt_oss", "granitemoehybrid"]))
async def test_the_path_of_a_gpu_is_as_exact(tiny, name):
    async with Embedded().open(replace(tiny(name), context=600)) as engine:
        calls = await crowd(engine, preamble=300, turns=2, most=30)
    assert max(gaps(reference_model(tiny(name)), *call).max() for call in calls) < 1e-4


async def test_a_model_that_takes_no_tree_runs_only_the_replies_that_the_cache_holds(tiny):
    async with Embedded(cache=1).open(replace(tiny("opt"), context=90)) as engine:
        await engine.generate(as_tokens([5]), Sampling(1))
        advance, together = engine.executor.decode, []
        engine.executor.decode = lambda replies: together.append(len(replies)) or advance(replies)
        await asyncio.gather(*(engine.generate(as_tokens(range(30)), Sampling(10)) for _ in range(6)))
    assert (max(together), sum(together)) == (2, 60)


@pytest.mark.parametrize("name", ["qwen2", "qwen3_next"])
async def test_a_reply_waits_while_the_engine_sleeps_and_goes_on_with_the_next_weights(tiny, tmp_path, name):
    old, new = reference_model(tiny(name)), reference_model(write_model(name, tmp_path, seed=1))
    prompt = text(np.random.default_rng(0), 30)
    async with Embedded().open(replace(tiny(name), colocation=Colocation((0,), 0.5))) as engine:
        long = asyncio.create_task(engine.generate(prompt, Sampling(60)))
        await engine.generate(prompt, Sampling(3))
        await engine.sleep()
        assert not (await asyncio.wait([long], timeout=0.3))[0]
        await engine.update(Weights(1, new.state_dict()))
        across = await long
    assert set(across.versions) == {0, 1}
    assert np.where(across.versions, gaps(new, prompt, across), gaps(old, prompt, across)).max() < 1e-4


async def test_unrelated_prompts_of_very_different_lengths(tiny):
    rng = np.random.default_rng(0)
    prompts = [text(rng, length) for length in (1, 1, 2, 900, 40, 1300)]
    async with Embedded().open(tiny("mistral")) as engine:
        samples = await asyncio.gather(*(engine.generate(p, Sampling(5 + len(p) % 7)) for p in prompts))
    module = reference_model(tiny("mistral"))
    assert max(gaps(module, *pair).max() for pair in zip(prompts, samples, strict=True)) < 1e-4


async def test_long_rope_switches_in_the_middle_of_a_reply(tiny):
    model, prompt = tiny("phi3-longrope"), as_tokens(range(12))
    async with Embedded().open(model) as engine:
        sample = await engine.generate(prompt, Sampling(10))
    module = reference_model(model)
    with torch.no_grad():
        each = [reference_logprobs(module, [*prompt, *sample.ids[:i]], sample.ids[i : i + 1]).item() for i in range(10)]
    assert sample.logprobs == pytest.approx(each, abs=1e-4)


async def test_in_bf16_the_gap_is_at_most_twice_that_of_plain_transformers(tiny):
    model = tiny("llama")
    async with Embedded().open(replace(model, precision="bf16")) as engine:
        calls = await crowd(engine, most=30)
    found = np.concatenate([gaps(reference_model(model), *call) for call in calls])
    assert 0 < found.mean() <= 2 * gap_of_plain_bf16(model, calls)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
async def test_a_prefix_is_computed_once_for_requests_that_arrive_together_and_across_turns(tiny, name):
    prompt = text(np.random.default_rng(0), 200)
    async with Embedded().open(tiny(name)) as engine:
        samples = await asyncio.gather(*(engine.generate(prompt, Sampling(10, seed=seed)) for seed in range(16)))
        assert engine.executor.prefilled == 199
        await engine.generate(as_tokens([*prompt, *samples[3].ids, 1, 2, 3]), Sampling(1))
        assert engine.executor.prefilled == 199 + 3


async def test_a_hybrid_goes_back_to_its_last_snapshot_and_takes_one_where_prompts_part(tiny):
    shared, counts = text(np.random.default_rng(0), 100), []
    async with Embedded().open(tiny("qwen3_5_text")) as engine:
        for token in (1, 2, 3):
            await engine.generate(as_tokens([*shared, *[token] * 11]), Sampling(2))
            counts.append(engine.executor.prefilled)
    assert np.diff([0, *counts]).tolist() == [110, 110, 10]


@pytest.mark.parametrize("seed", range(3))
async def test_a_hybrid_is_exact_when_its_snapshots_and_slots_are_evicted_in_any_order(tiny, seed, monkeypatch):
    monkeypatch.setattr("longrein.engines.embedded.executors._CPU_PREFILL", 7)
    monkeypatch.setattr("longrein.engines.embedded.caches._MOST_STATES", 3)
    model = replace(tiny("nemotron_h"), context=200)
    prompts = [example.call.prompt for example in random_batch(seed, calls=24)]
    async with Embedded(cache=70_000).open(model) as engine:
        samples = await asyncio.gather(*(engine.generate(p, Sampling(1 + len(p) % 4)) for p in prompts))
    module = reference_model(model)
    assert max(gaps(module, *pair).max() for pair in zip(prompts, samples, strict=True)) < 1e-4


async def test_no_cached_prefix_outlives_its_weights_and_a_reply_goes_on_across_the_change(tiny, tmp_path):
    old, new = reference_model(tiny("llama")), reference_model(write_model("llama", tmp_path, seed=1))
    prompt = text(np.random.default_rng(0), 100)
    async with Embedded().open(tiny("llama")) as engine:
        long = asyncio.create_task(engine.generate(prompt, Sampling(200)))
        await engine.generate(prompt, Sampling(3))
        await engine.update(Weights(1, new.state_dict()))
        after, across = await engine.generate(prompt, Sampling(5)), await long
    assert after.versions.tolist() == [1] * 5
    assert gaps(new, prompt, after).max() < 1e-4
    assert len(across.ids) == 200
    assert set(across.versions) == {0, 1}
    assert np.where(across.versions, gaps(new, prompt, across), gaps(old, prompt, across)).max() < 1e-4


@pytest.mark.parametrize(("temperature", "top_p"), [(0.5, 1.0), (1.0, 0.5), (0.0, 1.0)])
@pytest.mark.integration
async def test_tokens_follow_the_distribution_and_padding_ids_never_come(tiny, temperature, top_p):
    prompt, draws = as_tokens([5, 6]), 2000 if temperature else 20
    async with Embedded(max_batch=500).open(tiny("llama")) as engine:
        requests = [engine.generate(prompt, Sampling(1, temperature, top_p, seed)) for seed in range(draws)]
        counts = Counter(int(sample.ids[0]) for sample in await asyncio.gather(*requests))
    logits = reference_model(tiny("llama"))(torch.tensor([[5, 6]])).logits[0, -1, :VOCABULARY].detach()
    wanted = (logits / (temperature or 1e-6)).softmax(-1)
    wanted *= torch.stack([wanted[wanted > own].sum() < top_p for own in wanted])
    assert set(counts) <= set(wanted.nonzero()[:, 0].tolist())
    assert sum(abs(counts[token] / draws - share) for token, share in enumerate(wanted / wanted.sum())) < 0.15


@pytest.mark.parametrize(("name", "as_on_a_gpu"), [("qwen3", False), ("mistral", False), ("gpt_oss", True)])
async def test_drafts_from_finished_replies_save_passes_and_change_no_token(
    tiny, name, as_on_a_gpu, monkeypatch, request
):
    if as_on_a_gpu:
        request.getfixturevalue("gpu_path")

    async def played():
        """A cold temperature makes the replies alike, but not equal. Some end in the middle of a draft."""
        prompt, passes = text(np.random.default_rng(0), 30), []
        async with Embedded().open(tiny(name)) as engine:
            first = await engine.generate(prompt, Sampling(40, 0))
            advance = engine.executor.decode
            engine.executor.decode = lambda replies: passes.append(1) or advance(replies)
            stops = [frozenset(), frozenset({int(first.ids[22])})]
            settings = [Sampling(38 + n // 4, 0.02 * (n % 3), seed=n, stop_ids=stops[n % 2]) for n in range(8)]
            samples = await asyncio.gather(*(engine.generate(prompt, sampling) for sampling in settings))
            alone = len(passes)
            longer = as_tokens([*prompt, *(await engine.generate(prompt, Sampling(40, 0))).ids])
            alone = len(passes) - alone
            assert gaps(reference_model(tiny(name)), longer, await engine.generate(longer, Sampling(3))).max() < 1e-4
        return samples, alone

    drafted, few = await played()
    monkeypatch.setattr("longrein.engines.embedded.executors._LONGEST_DRAFT", 0)
    plain, many = await played()
    assert [sample.ids.tolist() for sample in drafted] == [sample.ids.tolist() for sample in plain]
    assert len({sample.ids.tobytes() for sample in plain}) >= 3
    assert max(np.abs(a.logprobs - b.logprobs).max() for a, b in zip(drafted, plain, strict=True)) < 1e-3
    assert few < 30 < many == 40


async def test_with_fixed_threads_a_reply_is_the_same_bit_for_bit_whatever_is_cached(tiny):
    if not kernels.runs_on(torch.device("cpu")):
        pytest.skip("torch's own products round by their shape")
    prompt, found = text(np.random.default_rng(0), 700), set()
    with process_threads().fixed():
        for cached in (1, 333, 698, 700):
            async with Embedded().open(tiny("llama")) as engine:
                await engine.generate(prompt[:cached], Sampling(20))
                found.add((await engine.generate(prompt, Sampling(20))).logprobs.tobytes())
    assert len(found) == 1


def test_a_draft_is_what_last_followed_the_same_three_tokens_in_a_finished_reply_or_else_in_the_context():
    drafter, context = Drafter(), as_tokens([1, 2, 3, 4, 1, 2, 3, 5, 6, 1, 2, 3])
    assert (drafter.draft(context, 3), drafter.draft(context[:9], 3)) == ([5, 6, 1], [])
    drafter.remember(as_tokens([7, 7, 7, 7, 1, 2, 3, 8, 9]), sampled=2)
    assert (drafter.draft(context, 3), drafter.draft(as_tokens([7, 7, 7]), 3)) == ([8, 9], [])
    assert drafter.draft(as_tokens([256, 256, 256, 0, 0, 1, 1, 1]), 3) == []  # The bytes match, between the tokens.


async def test_a_reply_ends_with_its_stop_token(tiny):
    prompt = as_tokens([5, 6])
    async with Embedded().open(tiny("llama")) as engine:
        whole = (await engine.generate(prompt, Sampling(20))).ids.tolist()
        stopped = await engine.generate(prompt, Sampling(20, stop_ids=frozenset({whole[7]})))
    assert stopped.ids.tolist() == whole[: whole.index(whole[7]) + 1]


async def test_cancelling_stops_a_reply_and_frees_its_place(tiny):
    finished = []
    async with Embedded(max_batch=1).open(tiny("llama")) as engine:
        await engine.generate(as_tokens([5]), Sampling(1))
        advance = engine.executor.decode
        engine.executor.decode = lambda replies: finished.append(1) or advance(replies)
        endless = [asyncio.create_task(engine.generate(as_tokens([5]), Sampling(4000))) for _ in range(2)]
        while not finished:
            await asyncio.sleep(0)
        for task in endless:
            task.cancel()
        assert len((await engine.generate(as_tokens([6]), Sampling(3))).ids) == 3
    assert len(finished) < 4000


async def test_broken_weights_are_a_fault_and_the_engine_recovers(tiny):
    good = reference_model(tiny("llama")).state_dict()
    async with Embedded().open(tiny("llama")) as engine:
        await engine.update(Weights(1, {name: weight * torch.nan for name, weight in good.items()}))
        with pytest.raises(Fault, match="logprob nan"):
            await engine.generate(as_tokens([5, 6]), Sampling(2))
        await engine.update(Weights(2, good))
        assert (await engine.generate(as_tokens([5, 6]), Sampling(2))).versions.tolist() == [2, 2]
