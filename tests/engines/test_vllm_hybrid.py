"""A tiny Qwen 3.5, laid out as the published ones are, on a real vLLM. Its CPU kernels for that need bf16."""

import shutil
from dataclasses import replace

import pytest
import torch

from longrein.core.engine import Sampling
from longrein.engines.vllm import Vllm
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from tests import letters
from tests.cli.commands import metric, result_of
from tests.engines.contract import PROMPT, changed, gaps
from tests.engines.servers import LETTERS, chat_model, vllm_settings
from tests.tiny import reference_model, write_multimodal

pytestmark = pytest.mark.engines

SHAPE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 256, "vocab_size": LETTERS, "attention_dropout": 0.0}
SHAPE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 2}
JOB = """
env: {kind: letters.py:Letters}
agent: {prompts: {system: ""}}
rollout: {tasks_per_step: 2, group_size: 8, max_reply_tokens: 8, max_context: 512}
learner: {steps: 16, lr: 0.005}
validation: {every: 16, group_size: 4}
"""


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="vLLM's kernels need a CPU with AVX-512 BF16")
async def test_vllm_loads_a_checkpoint_and_an_adapter_and_the_model_learns_against_it(tmp_path):
    published = chat_model(tmp_path / "published")
    write_multimodal("qwen3_5", published.folder, **SHAPE)
    Learner(LearnerConfig(), published).save(tmp_path / "checkpoint", tmp_path / "optimizer")
    model, settings = replace(published, folder=tmp_path / "checkpoint", context=512), vllm_settings()
    settings["args"] = ["--enforce-eager", "--language-model-only"]
    async with Vllm(**settings).open(replace(model, precision="bf16", lora_rank=8)) as engine:
        weights, adapted = changed(model, 1, lora=True)
        await engine.update(weights)
        sample = await engine.generate(PROMPT, Sampling(20))
        assert gaps(adapted, sample).mean() < gaps(reference_model(model), sample).mean() / 5

        shutil.copy(letters.__file__, tmp_path)
        (tmp_path / "job.yaml").write_text(JOB)
        changes = ["model=./checkpoint", "out=run", f"engine={{kind: vllm, urls: '{engine.replicas[0].url}'}}"]
        before, after = result_of(tmp_path, "train", "job.yaml", *changes)["val"]
    assert max(metric(tmp_path / "run", "gap").values()) < 0.05
    assert after["mean_reward"] > before["mean_reward"] + 0.15
