"""Several servers, their loss and return, and servers that longrein starts. All are SGLang's stand-in."""

import asyncio
import os
import re
import signal
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from longrein.core.engine import Colocation, Sampling
from longrein.core.errors import Fault, InputError, JobError
from longrein.engines.servers.launch import device_ids, device_variables
from longrein.engines.sglang import Sglang
from longrein.engines.vllm import Vllm
from tests.engines.contract import PROMPT, changed, gaps
from tests.engines.servers import STAND_IN, chat_model, serving
from tests.engines.stand_in.sglang.launch_server import StandIn
from tests.sandboxes.machine import eventually
from tests.tiny import reference_model


@pytest.fixture(autouse=True)
def quick_pulse(monkeypatch):
    monkeypatch.setattr("longrein.engines.servers.pool._PING_INTERVAL", 0.05)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("pool") / "model", vocab_size=40)


def seeds(server):
    return [body["sampling_params"]["sampling_seed"] for route, body in server.heard if route == "/generate"]


async def test_episodes_are_spread_and_each_stays_on_its_replica(model):
    one, other = StandIn(model.folder), StandIn(model.folder)
    async with serving(one.app()) as a, serving(other.app()) as b, Sglang(urls=[a, f"{b}/v1/"]).open(model) as engine:
        await asyncio.gather(*(engine.generate(PROMPT, Sampling(2, seed=n, episode=n)) for n in range(4)))
        for number in (3, 2, 1, 0):
            await engine.generate(PROMPT, Sampling(2, seed=number, episode=number))
    assert (sorted(seeds(one)), sorted(seeds(other))) == ([0, 0, 2, 2], [1, 1, 3, 3])


async def test_a_request_to_a_lost_replica_goes_elsewhere_and_the_replica_rejoins_on_the_current_weights(model):
    doomed, (weights, new) = StandIn(model.folder), changed(model, 1, lora=False)
    async with AsyncExitStack() as first, serving(StandIn(model.folder).app()) as other:
        url = await first.enter_async_context(serving(doomed.app()))
        async with Sglang(urls=[url, other]).open(model) as engine:
            long = asyncio.create_task(engine.generate(PROMPT, Sampling(100)))
            while not doomed.running:
                await asyncio.sleep(0)
            await first.aclose()
            assert gaps(reference_model(model), sample := await long).max() < 1e-4
            assert (len(sample.ids), engine.replicas[0].version) == (100, None)
            await engine.update(weights)
            async with serving((reborn := StandIn(model.folder)).app(), int(url.rpartition(":")[2])):
                await eventually(lambda: engine.replicas[0].version)
                sample = await engine.generate(PROMPT, Sampling(5, seed=7, episode=7))
    assert (seeds(reborn), set(sample.versions), gaps(new, sample).max() < 1e-4) == ([7], {1}, True)


async def test_when_no_server_comes_back_the_call_is_a_fault(model):
    async with AsyncExitStack() as first:
        url = await first.enter_async_context(serving(StandIn(model.folder).app()))
        async with Sglang(urls=url, timeout=2).open(model) as engine:
            await first.aclose()
            with pytest.raises(Fault, match=f"no server came back within engine.timeout: {url}: .* got no answer"):
                await engine.generate(PROMPT, Sampling(2))


async def test_cancelling_stops_the_generation_on_the_server(model):
    server = StandIn(model.folder)
    async with serving(server.app()) as url, Sglang(urls=url).open(model) as engine:
        reply = asyncio.create_task(engine.generate(PROMPT, Sampling(3000)))
        await eventually(lambda: server.running)
        [aborted] = server.running
        reply.cancel()
        for _ in range(100):  # the stand-in samples one token in each turn of the event loop
            await asyncio.sleep(0)
        assert (server.running, aborted.is_set()) == ([], False)


async def test_a_stop_text_that_lies_across_two_parts_ends_the_reply(model):
    class Interrupted(StandIn):
        async def sample(self, model, fed, settings, aborted):
            return "abort", (await super().sample(model, fed, {**settings, "max_new_tokens": 2}, aborted))[1]

    decode = AutoTokenizer.from_pretrained(model.folder).decode
    async with serving(Interrupted(model.folder).app()) as url, Sglang(urls=url).open(model) as engine:
        whole = (await engine.generate(PROMPT, Sampling(8))).ids.tolist()
        stopped = await engine.generate(PROMPT, Sampling(8, stop_texts=(decode(whole[2:5]),)))
    assert stopped.ids.tolist() == whole[:5]


async def test_a_server_that_cannot_serve_is_named_at_the_start_with_the_fix(model):
    async def refusal(settings):
        with pytest.raises(InputError) as error:
            async with settings.open(model):
                pass
        return str(error.value)

    async with serving(StandIn(model.folder).app(without=["abort_request"])) as url:
        assert re.search("lacks the control routes: .* 404.* not a router", await refusal(Sglang(urls=url)))
        assert re.search("/v1/models answered 404.* Is it of this engine.kind", await refusal(Vllm(urls=url)))
    assert re.search(f"engine.urls: {url}: .* no answer.* Start it", await refusal(Sglang(urls=url)))
    assert re.search(r"did not start: .*No module named 'vllm'.* See .*vllm-0\.txt", await refusal(Vllm()))


@pytest.mark.integration
async def test_a_server_that_longrein_starts_is_started_again_and_ends_with_the_job(model):
    def process():
        return int(re.findall(r"process (\d+)", (model.out / "sglang-0.txt").read_text())[-1])

    weights, new = changed(model, 1, lora=False)
    async with Sglang(env=f"PYTHONPATH={STAND_IN}").open(model) as engine:
        await engine.update(weights)
        os.kill(first := process(), signal.SIGKILL)
        assert gaps(new, await engine.generate(PROMPT, Sampling(5))).max() < 1e-4
    assert process() != first
    await eventually(lambda: not os.path.exists(f"/proc/{process()}/fd/0"))


def test_replicas_get_devices_of_their_own_among_those_that_we_see(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5,6")
    taken = [*device_ids("cuda", (), 2, 2), *device_ids("cuda", (0,), 1, 1)]
    assert [device_variables("cuda", ids) for ids in taken] == [
        {"CUDA_VISIBLE_DEVICES": s} for s in ("3,4", "5,6", "2")
    ]
    with pytest.raises(InputError, match="need 6 cuda devices, and this machine shows 5"):
        device_ids("cuda", (), 3, 2)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [(Vllm, "--enable-sleep-mode --gpu-memory-utilization 0.60"), (Sglang, "--mem-fraction-static 0.50")],
)
def test_only_a_server_on_a_device_of_the_learner_is_made_to_sleep(model, monkeypatch, kind, flags):
    def started(spare):
        return kind(replicas=2)._processes(replace(model, colocation=Colocation((0,), spare)))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setattr("longrein.models.device.choose", lambda *_: (torch.device("cuda"), torch.bfloat16))
    assert [(each.colocated, flags in " ".join(each._command)) for each in started(0.6)] == [(True,) * 2, (False,) * 2]
    with pytest.raises(InputError, match=r"shares device 0 with the learner, .* Take learner\.lora"):
        started(0.1)


async def test_a_server_that_cannot_sleep_stops_the_job_with_the_fix(model):
    app = StandIn(model.folder).app(without=["release_memory_occupation"])
    async with serving(app) as url, Sglang(urls=url).open(model) as engine:
        engine.replicas[0].colocated = True
        with pytest.raises(JobError, match=r"cannot sleep: .* 404.* Name another device"):
            await engine.sleep()


@pytest.mark.integration
async def test_a_server_that_dies_in_its_sleep_is_started_again_only_once_the_learner_rests(model, tmp_path):
    def processes():
        return re.findall(r"process (\d+)", (tmp_path / "sglang-0.txt").read_text())

    weights, new = changed(model, 1, lora=False)
    shared = replace(model, out=tmp_path, colocation=Colocation((0,), 0.6))
    async with Sglang(env=f"PYTHONPATH={STAND_IN}").open(shared) as engine:
        await engine.sleep()
        os.kill(int(processes()[0]), signal.SIGKILL)
        await eventually(lambda: not engine.replicas[0].version)
        await asyncio.sleep(0.5)
        assert engine.replicas[0].process.why_ended() is not None
        await engine.update(weights)
        assert gaps(new, await engine.generate(PROMPT, Sampling(5))).max() < 1e-4
    assert len(processes()) == 2
