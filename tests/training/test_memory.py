"""What a job on a CPU holds, and what `doctor` expects of it."""

import platform
import subprocess
import sys

import numpy as np
import pytest

from longrein.config.schema import load_config
from longrein.core.engine import Sampling, Weights
from longrein.engines.embedded import Embedded
from longrein.jobs.memory import MemoryEstimate
from tests.sampling import text
from tests.tiny import reference_model, write_chat_model

STEPS = """
import psutil
from longrein.system.heap import Trimmer, keep_freed_memory

keep_freed_memory()
trimmer = Trimmer()
for step in range(14):
    block = b"x" * 2**20 * (200 if step == 4 else 50)
    del block
    trimmer.after_step()
    print(psutil.Process().memory_info().rss // 2**20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
def test_freed_memory_is_kept_for_the_next_step_and_goes_back_once_it_is_more_than_a_step_needs():
    sizes = list(map(int, subprocess.check_output([sys.executable, "-c", STEPS]).split()))
    assert [round((size - sizes[0]) / 50) for size in sizes] == [0] * 4 + [3] * 5 + [-1] + [0] * 4


async def test_the_kv_cache_grows_with_its_tokens_and_is_freed_with_its_weights(tiny):
    async with Embedded().open(tiny("llama")) as engine:
        await engine.generate(text(np.random.default_rng(0), 100), Sampling(10))
        assert 109 <= engine.executor._kv_cache.layers[0][0].shape[1] < 200
        await engine.update(Weights(1, reference_model(tiny("llama")).state_dict()))
        assert engine.executor._kv_cache.layers[0][0].numel() == 0


def test_the_estimate_is_for_the_longest_task_if_an_episode_is_one_call_and_else_for_the_whole_context(tmp_path):
    write_chat_model(tmp_path, max_position_embeddings=4096)
    one, longer, two = (
        MemoryEstimate(load_config(None, [f"model={tmp_path}", change]), tmp_path).context
        for change in ("seed=0", "rollout.max_reply_tokens=120", "agent.max_calls=2")
    )
    assert (200 < one < 500, longer - one, two) == (True, 100, 4096)
