import pytest
import torch
from transformers import AutoConfig

from longrein.learner.advantages import Example
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from longrein.learner.sizing import Shape, estimate, longest_context
from tests.records import call

QWEN3_8B = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("lora", [None, {"rank": 3}])
def test_the_state_is_that_of_a_real_learner(tiny, name, lora):
    weights = list(Learner(config := LearnerConfig(lora=lora), tiny(name)).network.module.parameters())
    held = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in weights)
    assert estimate(Shape.read(tiny(name).folder), config, 100, torch.float32, "cpu")["state"] == held


def test_what_the_backward_pass_keeps_does_not_grow_with_a_long_path(tiny):
    def most_kept(length):
        kept, learner = [{}], Learner(LearnerConfig(token_budget=8), tiny("qwen3"))
        learner.network.module.get_decoder().register_forward_pre_hook(lambda *_: kept.append({}))

        def note(tensor):
            kept[-1][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            learner.backward([Example(call([5] * length, [6]), 1, 1)])
        return max(sum(run.values()) for run in kept)

    assert most_kept(400) < 1.1 * most_kept(80)


def test_qwen3_8b_fits_8_gpus_at_40000_tokens_as_the_docs_say():
    shape = Shape.of(AutoConfig.for_model("qwen3", **QWEN3_8B, num_key_value_heads=8))
    config, how = LearnerConfig(devices=8), (torch.bfloat16, "cuda")
    assert [round(size / 1e9) for size in estimate(shape, config, 40000, *how).values()] == [16, 17, 21, 20]
    assert longest_context(shape, config, 80 * 10**9, *how) // 1000 == 51
    assert longest_context(shape, LearnerConfig(), 80 * 10**9, *how) == 0
