"""Prompts with images on a real vLLM, and as SGLang's own source takes them."""

import asyncio
import json
import subprocess
from dataclasses import replace

import aiohttp
import numpy as np
import pytest
import torch
from aiohttp import web

from longrein.core.engine import Sampling
from longrein.core.errors import Fault, InputError
from longrein.core.images import Image
from longrein.engines.servers.api import Http
from longrein.engines.sglang import Sglang
from longrein.engines.vllm import Vllm
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from tests.batches import learn_from
from tests.engines.servers import rig, serving, vllm_settings
from tests.engines.test_vllm_hybrid import SHAPE
from tests.vision import image_batch, with_args, write_vision_model

pytestmark = pytest.mark.engines

ASK_SGLANG = """
import ast, json, pathlib, sys
from typing import *
import sglang
from sglang.api.v1.api_types import GenerateRequest

body, counts, placeholder = json.load(sys.stdin)
GenerateRequest.from_json_value(body)
assert set(body) <= set(GenerateRequest.__struct_fields__)
# Its module cannot be imported without CUDA, so the function is cut out.
source = (pathlib.Path(sglang.__file__).parent / "srt/multimodal/processors/base_processor.py").read_text()
exec(next(ast.unparse(n) for n in ast.walk(ast.parse(source)) if getattr(n, "name", "") == "_expand_input_ids"))
print(json.dumps(_expand_input_ids(body["input_ids"], counts, placeholder)))
"""


async def gaps_of(engine, learner, batch, learners_images=None):
    """For each prompt, the mean gap to the learner. Later prompts meet earlier ones in the server's prefix cache."""
    gaps = []
    for example in batch:
        reply = await engine.generate(example.call.prompt, Sampling(12, images=example.call.images))
        call = replace(example.call, reply=reply, images=learners_images or example.call.images)
        logprobs = learner.forward([replace(example, call=call)])
        gaps.append(np.abs(logprobs - reply.logprobs).mean())
    return np.array(gaps)


async def test_vllm_agrees_with_the_learner_on_smolvlms_architecture_with_new_weights_and_with_an_adapter(tmp_path):
    written = write_vision_model("idefics3", tmp_path / "model", head_dim=32, hidden_size=64, intermediate_size=64)
    model = replace(with_args(written, size={"longest_edge": 48}), context=1024)
    batch = image_batch(model)
    async with Vllm(**vllm_settings()).open(replace(model, lora_rank=8)) as first:
        for lora in ({"rank": 8}, None):
            async with Vllm(urls=first.replicas[0].url).open(replace(model, lora_rank=lora and 8)) as engine:
                learner = Learner(LearnerConfig(lora=lora, lr=0.01, max_gap=99), model)
                learn_from(learner, batch)
                assert (await gaps_of(engine, learner, batch)).min() > 0.01
                await engine.update(learner.weights(1))
                assert (await gaps_of(engine, learner, batch)).max() < 1e-4
        async with Vllm(urls=first.replicas[0].url).open(model) as engine:
            call, long = batch[3].call, Sampling(200, stop_texts=("never said",), images=batch[3].call.images)
            replies = asyncio.gather(*(engine.generate(call.prompt, long) for _ in range(8)))
            await engine.generate(call.prompt, replace(long, max_tokens=2))
            await engine.update(learner.weights(1))
            assert {(len(each.ids), *set(each.versions)) for each in await replies} <= {(200, 0, 1), (200, 1)}
            assert not engine.replicas[0].cause
        other = image_batch(written)[1].call
        with pytest.raises(Fault, match=r"tokens of a prompt with images .* --mm-processor-kwargs"):
            await first.generate(other.prompt, Sampling(1, images=other.images))


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="vLLM's kernels need a CPU with AVX-512 BF16")
async def test_vllm_agrees_with_the_learner_on_qwen_3_5(tmp_path):
    shape = {key: value for key, value in SHAPE.items() if key != "vocab_size"}
    model = replace(write_vision_model("qwen3_5", tmp_path / "model", **shape), context=512)
    batch, learner = image_batch(model), Learner(LearnerConfig(), model)
    settings = vllm_settings() | {"args": ["--enforce-eager", "--skip-mm-profiling"]}
    async with Vllm(**settings).open(replace(model, precision="bf16")) as engine:
        gaps = await gaps_of(engine, learner, batch)
        wrong = await gaps_of(engine, learner, batch[1:2], batch[2].call.images)
    assert gaps.mean() < min(0.06, wrong[0] / 3), (gaps, wrong)


async def test_sglangs_source_takes_the_request_and_expands_it_into_the_learners_tokens(seeing):
    call = image_batch(model := seeing("qwen3_5"))[3].call
    counts, heard = [each.stop - each.start for each in call.images], []

    async def generate(request):
        heard.append(await request.json())
        given = json.dumps([heard[-1], counts, call.images[0].placeholder])
        asked = subprocess.run([rig() / "bin/python", "-c", ASK_SGLANG], input=given, stdout=subprocess.PIPE, text=True)
        meta = {"finish_reason": {"type": "length"}, "output_token_logprobs": [[-1.0, 5, None]]}
        return web.json_response({"output_ids": [5], "meta_info": meta, "prompt_token_ids": json.loads(asked.stdout)})

    (app := web.Application()).router.add_post("/generate", generate)
    async with serving(app) as url, aiohttp.ClientSession() as session:
        api = Sglang(urls=url).api(Http(session, url, 60))
        assert (await api.generate(call.prompt, Sampling(1, images=call.images), None)).ids == [5]
        counts[0] += 1
        with pytest.raises(Fault, match="they differ from token"):
            await api.generate(call.prompt, Sampling(1, images=call.images), None)
    sent = [Image.of_url(url).pixels() for url in heard[0]["image_data"]]
    assert sent == [each.image.pixels() for each in call.images]
    with pytest.raises(InputError, match="SGLang counts an image's tokens by the model's own files"):
        await Sglang().open(with_args(model, max_pixels=999)).__aenter__()
