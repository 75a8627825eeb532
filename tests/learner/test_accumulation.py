from dataclasses import replace

import pytest
import torch

from longrein.algorithms.losses import Gspo, Ppo
from longrein.learner import learner as learner_module
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from tests.batches import expected, gradient, random_batch
from tests.tiny import reference_model


def scaled(examples, factor):
    return [replace(example, weight=factor * example.weight) for example in examples]


@pytest.fixture
def passes(monkeypatch):
    """The number of calls in each pass."""
    sizes, run_pass = [], learner_module.run_pass
    monkeypatch.setattr(learner_module, "run_pass", lambda *given: sizes.append(len(given[2])) or run_pass(*given))
    return sizes


def assert_exact(learner, model, batch):
    logprobs, (wanted_logprobs, wanted) = learner.backward(batch), expected(reference_model(model), batch)
    assert logprobs == pytest.approx(wanted_logprobs, abs=1e-4)
    assert (gradient(learner.network.module) - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize(("stages", "sizes"), [([[6, 7, 8], [3, 4, 5, 6, 7, 8]], [3, 3, 3]), ([range(9)[::-1]], [9])])
def test_each_call_has_one_pass_and_the_gradient_is_the_whole_batchs(tiny, passes, stages, sizes):
    learner, batch = Learner(LearnerConfig(), tiny("llama")), random_batch(0)
    for stage in stages:
        learner.accumulate(scaled([batch[number] for number in stage], 20 / len(stage)))
    assert_exact(learner, tiny("llama"), batch)
    assert passes == sizes


@pytest.mark.parametrize(
    "early",
    [lambda batch: [replace(batch[0], advantage=3.0), *batch[1:4]], lambda batch: [*batch[:3], *random_batch(1)[:1]]],
    ids=["an advantage changed", "a call was dropped"],
)
def test_a_gradient_that_is_no_part_of_the_batchs_is_discarded(tiny, passes, early):
    learner, batch = Learner(LearnerConfig(), tiny("llama")), random_batch(0)
    learner.accumulate(early(batch))
    assert_exact(learner, tiny("llama"), batch)
    assert passes == [4, 9]


def test_a_step_reports_and_updates_the_same_and_leaves_nothing_for_the_next(tiny):
    early, plain = (Learner(LearnerConfig(max_gap=100), tiny("llama")) for _ in range(2))
    batch = random_batch(2)
    early.accumulate(scaled(batch[3:6], 3))
    for _ in range(2):
        assert early.step(batch) == pytest.approx(plain.step(batch), rel=1e-4)
    torch.testing.assert_close(early.weights().tensors, plain.weights().tensors)


@pytest.mark.parametrize(
    ("config", "loss", "can"),
    [({}, Ppo(), True), ({"minibatches": 2}, Ppo(), False), ({}, Gspo(), False), ({}, Ppo(kl=0.1), False)],
)
def test_only_a_step_of_a_single_pass_is_begun_early(tiny, config, loss, can):
    assert Learner(LearnerConfig(**config), tiny("llama"), loss=loss).can_accumulate == can
