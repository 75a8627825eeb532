"""Images in the learner and the embedded engine, against plain transformers, which is given the pixels."""

import asyncio
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from longrein.algorithms.losses import Ppo
from longrein.core.engine import Sampling
from longrein.core.errors import InputError
from longrein.engines.embedded import Embedded
from longrein.engines.model import ModelSpec, download
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from longrein.learner.ranks import Ranks
from longrein.learner.ranks.local import local_ranks
from longrein.learner.saving import load_tensors
from longrein.learner.tree import pack
from longrein.models.published import weight_files
from tests.batches import learn_from, set_gradient
from tests.learner.test_ranks import rejoining
from tests.vision import KINDS, Plain, image, image_batch, template_of, user, with_args

ALL_KINDS = [*KINDS, pytest.param("qwen3_5_moe", marks=pytest.mark.integration)]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    one, other = (torch.cat([each[name].flatten() for name in sorted(each)]) for each in (found, expected))
    assert (one - other).norm() < 1e-4 * other.norm()


def gradients(learner):
    return {name: w.grad for name, w in learner.network.module.named_parameters() if w.grad is not None}


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_logprobs_and_gradients_are_exact_wherever_a_run_ends_inside_an_image(seeing, kind):
    model, batch = seeing(kind), image_batch(seeing(kind))
    logprobs, gradient = Plain(model).expected(batch)
    for budget, checkpointing in ((17, True), (999, False)):
        learner = Learner(LearnerConfig(token_budget=budget, gradient_checkpointing=checkpointing), model)
        assert np.abs(set_gradient(learner, batch) - logprobs).max() < 1e-4
        assert_same(gradients(learner), gradient)


@pytest.mark.integration
def test_smolvlm_itself_is_as_exact_and_has_the_tokens_of_its_own_processor():
    folder = download("HuggingFaceTB/SmolVLM-256M-Instruct")
    model = with_args(ModelSpec(None, Embedded(), folder, "cpu", "fp32").describe(folder), do_image_splitting=False)
    batch = image_batch(model, [[user(image(seed, 160, 210), "What is this?")] for seed in (1, 2)])
    learner = Learner(LearnerConfig(token_budget=50), model)
    logprobs, gradient = Plain(model).expected(batch)
    assert np.abs(set_gradient(learner, batch) - logprobs).max() < 1e-4
    assert_same(gradients(learner), gradient)

    wide = image(1, 300, 100)
    parts = [{"type": "image", "image": wide.pixels()}, {"type": "text", "text": "What is this?"}]
    theirs = AutoProcessor.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=True
    )
    [ours] = image_batch(with_args(model), [[user(wide, "What is this?")]])
    assert [ours.call.prompt.tolist()] == theirs


def test_siblings_share_the_tree_up_to_their_pixels_and_the_same_image_is_shared(seeing):
    batch = image_batch(seeing("qwen3_5"), [[user(image(seed), "the")] for seed in (1, 2, 1)])
    one, other, again = (replace(e, call=replace(e.call, reply=batch[0].call.reply)) for e in batch)
    length = len(one.call.tokens) - 1
    assert one.call.prompt.tolist() == other.call.prompt.tolist()
    assert len(pack([one, other])[0]) == 2 * length - one.call.images[0].start
    assert len(pack([one, again])[0]) == length


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_has_the_gradient_that_peft_gives_the_whole_model_and_is_merged_into_it(seeing, kind, tmp_path):
    model, batch = seeing(kind), image_batch(seeing(kind))
    learner = Learner(LearnerConfig(lora={"rank": 3}, lr=0.01, token_budget=40, max_gap=99), model)
    learn_from(learner, batch)
    learner.save(tmp_path / "model", tmp_path / "optimizer", tmp_path / "adapter")
    plain = Plain(model)
    PeftModel.from_pretrained(plain.module, tmp_path / "adapter", is_trainable=True)
    logprobs, gradient = plain.expected(batch)
    assert np.abs(set_gradient(learner, batch) - logprobs).max() < 1e-4
    assert_same(gradients(learner), gradient)
    merged = ModelSpec(str(tmp_path / "adapter"), Embedded(), tmp_path, "cpu", "fp32").fetch()
    for folder in (merged, tmp_path / "model"):
        assert np.abs(Learner(LearnerConfig(), replace(model, folder=folder)).forward(batch) - logprobs).max() < 1e-4


@pytest.fixture(scope="module")
def places():
    with local_ranks([0, 1]) as places:
        yield rejoining(places)


@pytest.mark.integration
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("changes", [{}, {"context_parallel": 2}, {"lora": {"rank": 3}}])
def test_two_ranks_have_the_logprobs_and_the_gradient_of_plain_transformers(places, seeing, kind, changes, tmp_path):
    model, batch = replace(seeing(kind), out=tmp_path), image_batch(seeing(kind))
    ranks = Ranks(places, LearnerConfig(devices=2, token_budget=40, max_grad_norm=1e9, **changes), model)
    plain, files = Plain(model), (tmp_path / "model", tmp_path / "optimizer.safetensors", tmp_path / "adapter")
    if "lora" in changes:  # Half of an adapter has no gradient at first.
        ranks.forward_backward(batch, Ppo())
        ranks.optim_step(0.01)
        ranks.reset_optimizer()
        ranks.save(tmp_path / "first", tmp_path / "first.safetensors", files[2])
        PeftModel.from_pretrained(plain.module, files[2], is_trainable=True)
    logprobs, gradient = plain.expected(batch)
    assert np.abs(ranks.forward_backward(batch, Ppo())[0] - logprobs).max() < 1e-4
    ranks.optim_step(0)
    ranks.save(*files)
    moments = {name: t for name, t in load_tensors(files[1]).items() if name.startswith("exp_avg/")}
    assert_same({name.partition("/")[2]: t / (1 - LearnerConfig().betas[0]) for name, t in moments.items()}, gradient)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_is_the_published_model_with_its_tower_unchanged(seeing, kind, tmp_path):
    model, batch = seeing(kind), image_batch(seeing(kind))
    learner = Learner(LearnerConfig(lr=0.01, max_gap=99), model)
    learn_from(learner, batch)
    learner.save(saved := tmp_path / "model", tmp_path / "optimizer")
    template_of(model).save(saved)
    before, after = (
        {n: t for path in weight_files(f) for n, t in load_file(path).items()} for f in (model.folder, saved)
    )
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) == ("vis" in name or "connector" in name) for name in before)
    assert not any(AutoModelForImageTextToText.from_pretrained(saved, output_loading_info=True)[1].values())
    logprobs = learner.forward(batch)
    assert np.abs(Plain(model, saved).expected(batch)[0] - logprobs).max() < 1e-4
    if kind == "idefics3":  # Qwen's processor needs torchvision.
        assert AutoProcessor.from_pretrained(saved).chat_template == template_of(model).tokenizer.chat_template

    resumed = Learner(LearnerConfig(), replace(model, folder=saved))
    shutil.rmtree(saved)  # as when the checkpoint is pruned before the first image comes
    assert np.abs(resumed.forward(batch) - logprobs).max() < 1e-4


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_the_sampler_is_exact_with_its_prefix_cache_and_encodes_an_image_once_with_the_learner(
    seeing, kind, tmp_path, monkeypatch
):
    monkeypatch.setattr("longrein.engines.embedded.executors._CPU_PREFILL", 13)
    model = replace(seeing(kind), folder=shutil.copytree(seeing(kind).folder, tmp_path / "model"))
    batch, plain = image_batch(model), Plain(model)
    calls = [example.call for example in batch]
    async with Embedded().open(model) as engine:

        def ask(call, tokens=4, seed=0):
            return engine.generate(call.prompt, Sampling(tokens, seed=seed, images=call.images))

        running = asyncio.create_task(ask(calls[0], 30))  # It is under way when the first image comes.
        samples = [await ask(call) for call in calls]
        prefilled = engine.executor.prefilled
        samples += await asyncio.gather(*(ask(call, seed=1) for call in calls))
        assert engine.executor.prefilled == prefilled < sum(len(call.prompt) - 1 for call in calls)
        samples.append(await running)
        for call, sample in zip([*calls, *calls, calls[0]], samples, strict=True):
            assert plain.gaps(call.prompt, call.images, sample).max() < 1e-4
        learner = Learner(LearnerConfig(), model, reference=seeing(kind).folder)
        learner.forward(batch, "reference")
        set_gradient(learner, batch)
        await engine.update(learner.weights(1))
        assert plain.gaps(calls[3].prompt, calls[3].images, await ask(calls[3])).max() < 1e-4
    assert learner.network.tower.encoded == 3


def test_a_teacher_without_a_tower_and_an_architecture_that_cannot_be_loaded_are_refused(seeing, tiny, tmp_path):
    model = seeing("idefics3")
    with pytest.raises(InputError, match="is given an image, but the model has no vision tower"):
        Learner(LearnerConfig(), tiny("llama")).forward(image_batch(model))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_vl", "vision_config": {"depth": 1}}))
    with pytest.raises(InputError, match="cannot give images to the architecture qwen3_vl exactly"):
        Learner(LearnerConfig(), replace(model, folder=tmp_path))
