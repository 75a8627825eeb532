from dataclasses import replace

import pytest
import torch

from longrein.core.errors import JobError
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from tests.batches import random_batch

LENIENT = LearnerConfig(lr=1e-3, max_gap=100)


def flat(learner):
    return torch.cat([weight.flatten() for weight in learner.weights().tensors.values()])


def test_in_bf16_a_small_update_is_not_rounded_away(tiny):
    learner = Learner(LearnerConfig(lr=1e-6, max_gap=100), replace(tiny("llama"), precision="bf16"))
    before = flat(learner)
    learner.step(random_batch(0))
    assert (flat(learner) - before).abs().median() == pytest.approx(1e-6, rel=0.1)


def test_a_saved_learner_goes_on_exactly_as_an_unbroken_one(tiny, tmp_path):
    unbroken = Learner(LENIENT, tiny("qwen2"))
    unbroken.step(random_batch(0))
    unbroken.save(tmp_path / "model", tmp_path / "optimizer")
    resumed = Learner(LENIENT, replace(tiny("qwen2"), folder=tmp_path / "model"), version=1)
    resumed.restore(tmp_path / "optimizer")
    for learner in (unbroken, resumed):
        learner.step(random_batch(1))
    assert resumed.weights().version == 2
    assert torch.equal(flat(resumed), flat(unbroken))


def test_an_empty_batch_changes_only_the_version(tiny):
    learner = Learner(LENIENT, tiny("llama"))
    learner.step(random_batch(0))
    before = flat(learner)
    assert learner.step([]) == {}
    assert learner.weights().version == 2
    assert torch.equal(flat(learner), before)


@pytest.mark.parametrize(
    ("advantage", "max_gap", "message"), [(1, 0.3, "differ by .* learner.max_gap"), (float("inf"), 100, "not finite")]
)
def test_a_wide_gap_or_a_broken_gradient_stops_before_the_weights_change(tiny, advantage, max_gap, message):
    learner = Learner(LearnerConfig(lr=1e-3, max_gap=max_gap), tiny("llama"))
    before = flat(learner)
    with pytest.raises(JobError, match=message):
        learner.step([replace(example, advantage=advantage) for example in random_batch(0)])
    assert torch.equal(flat(learner), before)
