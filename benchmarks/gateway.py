"""The gateway under 256 agents whose histories grow to 32,000 tokens in 30 turns, beside rllm-model-gateway.

Both record every call's tokens, and ask the same stand-in for vLLM, which answers at once. Ours renders and tokenises
each prompt itself. The peer is handed the ids by the stand-in. Agents, gateway and stand-in are three processes.
"""

import asyncio
import multiprocessing
import random
import socket
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import aiohttp
import orjson
from aiohttp import web

from benchmarks.race import Contestant, race
from benchmarks.workload import model
from longrein.core.chat import Rules
from longrein.engines.servers.launch import free_ports

AGENTS, TURNS, TOKENS, REPLY = 256, 30, 32_000, 32
_CONTEXT = 40_000
_WORDS = "file test value error line code name list time path data type user call case text read make find work"
_JSON = {"Content-Type": "application/json"}


def longrein(turns):
    from longrein.engines.vllm import Vllm
    from longrein.gateway.config import GatewayConfig
    from longrein.gateway.responder import SamplingResponder
    from longrein.gateway.server import Gateway
    from longrein.gateway.template import ChatTemplate

    async def main(url, out):
        served = replace(model(), context=_CONTEXT, out=out)
        async with Vllm(urls=[url]).open(served) as engine:
            gateway = Gateway(SamplingResponder(ChatTemplate(served.folder), engine, _CONTEXT))
            async with gateway.listening(GatewayConfig()):
                for turn in turns:
                    with ExitStack() as stack:
                        sessions = [stack.enter_context(gateway.open(Rules(n, 1.0, REPLY))) for n in _agents(turn)]
                        await asyncio.to_thread(_load, [session.endpoint.base_url for session in sessions], turn)
                        assert all(len(session.calls) == TURNS for session in sessions)
                        turn.notes["tokens at the end"] = len(sessions[0].calls[-1].prompt)

    with _serving(_stand_in, str(model().folder)) as url, tempfile.TemporaryDirectory() as out:
        asyncio.run(main(url, Path(out)))


def rllm(turns):
    from rllm_model_gateway import GatewayClient

    with _serving(_stand_in, str(model().folder)) as engine, _serving(_rllm_gateway, engine) as url:
        client = GatewayClient(url, timeout=600)
        for turn in turns:
            sessions = [f"{turn.seed}-{number}" for number in _agents(turn)]
            _load([client.get_session_url(session) for session in sessions], turn)
            assert [client.delete_session(session) for session in sessions] == [TURNS] * len(sessions)


def _rllm_gateway(port, engine):
    """With its own command's keep-alive of 5 s, a stall of its loop resets the agents' connections."""
    import uvicorn
    from rllm_model_gateway import GatewayConfig, create_app

    app = create_app(GatewayConfig(workers=[{"url": f"{engine}/v1", "worker_id": "0"}], store_worker="memory"))
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning", timeout_keep_alive=3600)


def _agents(turn):
    return range(AGENTS if turn.seed and turn.case != _ALONE else 1)


def _load(urls, turn):
    with multiprocessing.get_context("fork").Pool(1) as agents:
        turn.notes.update(agents.apply(_play, [urls, f"{turn.case} {turn.seed}"]))


def _play(urls, seed):
    """Each word is a token, and no two observations are the same."""
    rng, words, waits = random.Random(seed), TOKENS // TURNS - REPLY - 10, []
    text = " ".join(rng.choices(_WORDS.split(), k=200_000))

    async def agent(session, url):
        history = []
        for _ in range(TURNS):
            start = rng.randrange(len(text) - 6 * words)
            observation = " ".join(text[start : start + 6 * words].split()[1 : words + 1])
            history.append({"role": "user", "content": observation})
            body, began = orjson.dumps({"model": "policy", "messages": history}), time.perf_counter()
            async with session.post(f"{url}/chat/completions", data=body, raise_for_status=True) as answer:
                history.append(orjson.loads(await answer.read())["choices"][0]["message"])
            waits.append(1000 * (time.perf_counter() - began))

    async def main():
        limits = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(None)}
        async with aiohttp.ClientSession(headers=_JSON, **limits) as session:
            await asyncio.gather(*(agent(session, url) for url in urls))

    began = time.perf_counter()
    asyncio.run(main())
    if len(urls) == 1:
        return {"ms for an early call": median(waits[1:6]), "ms for a late one": median(waits[-5:])}
    return {"calls a second": len(waits) / (time.perf_counter() - began)}


@contextmanager
def _serving(serve, *arguments):
    (port,) = free_ports(1)
    server = multiprocessing.get_context("fork").Process(target=serve, args=[port, *arguments], daemon=True)
    server.start()
    try:
        _await_port(port)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()


def _stand_in(port, root):
    """It parses no request, and its answers are ready."""
    ids, prompt_ids = [1000] * (REPLY - 1) + [2], b"1000," * _CONTEXT
    choice = {"index": 0, "finish_reason": "stop", "token_ids": ids}
    completion = orjson.dumps({"choices": [{**choice, "logprobs": {"token_logprobs": [-1.5] * REPLY}}]})
    choice["message"] = {"role": "assistant", "content": " work" * (REPLY - 1)}
    chat = orjson.dumps({"choices": [{**choice, "logprobs": {"content": [{"logprob": -1.5}] * REPLY}}]})
    models = orjson.dumps({"data": [{"id": "policy", "root": root, "max_model_len": _CONTEXT}]})

    async def answer(request):
        size, body = len(await request.read()), models
        if request.path == "/v1/completions":
            body = completion
        elif request.path == "/v1/chat/completions":  # an id for every five bytes
            body = b'{"prompt_token_ids":[%s1],%s' % (prompt_ids[: size // 5 * 5], chat[1:])
        return web.Response(body=body, headers=_JSON)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, backlog=1024)


def _await_port(port):
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")


_ALONE, _CROWD = "one agent", f"{AGENTS} agents"


def measure(repeats):
    contestants = [Contestant("longrein", longrein), Contestant("rllm-model-gateway", rllm, "rllm")]
    return race(contestants, {_ALONE: None, _CROWD: None}, repeats)[_CROWD]
