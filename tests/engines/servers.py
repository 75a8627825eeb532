"""Servers for the tests: SGLang's stand-in, and the real vLLM that `.ci/engines` installs."""

import os
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web

from longrein.core.engine import Model
from tests.tiny import write_chat_model

STAND_IN = Path(__file__).with_name("stand_in")
LETTERS = 40


def chat_model(folder, **changes):
    """With heads as wide as vLLM's CPU kernels need, and an output layer that is wider than its tokenizer."""
    write_chat_model(folder, **{"head_dim": 32, "vocab_size": LETTERS + 1, **changes})
    return Model(folder, LETTERS, 4096, "cpu", "fp32", folder.parent)


@asynccontextmanager
async def serving(app, port=0):
    await (runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def rig():
    """The interpreter's folder that has vLLM and SGLang's source."""
    if not (folder := os.environ.get("LONGREIN_TEST_ENGINES")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make engines` installs vLLM for this test")
    return Path(folder, "vllm")


def vllm_settings():
    variables = [f"LD_PRELOAD={rig()}/lib/libiomp5.so", "VLLM_CPU_KVCACHE_SPACE=1", "VLLM_HOST_IP=127.0.0.1"]
    variables += ["VLLM_CPU_OMP_THREADS_BIND=nobind", "KMP_BLOCKTIME=0", f"OMP_NUM_THREADS={os.cpu_count()}"]
    variables += ["VLLM_ENABLE_V1_MULTIPROCESSING=0"]  # a process less to start
    arguments = ["--enforce-eager", "--block-size=32"]
    return {"kind": "vllm", "python": f"{rig()}/bin/python", "args": arguments, "env": variables}
