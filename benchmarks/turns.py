"""What a call costs the gateway as its episode grows to 1,000 turns, beside what a server does with the same history.

A server applies the chat template and tokenises all of its text. The gateway also reads, checks and records the call.
"""

import asyncio
import time
from statistics import median

import numpy as np
import orjson

from benchmarks.workload import model
from longrein.core.agent import Endpoint
from longrein.core.chat import Rules, tool_call, with_json_arguments
from longrein.core.engine import Sample
from longrein.core.tokens import as_tokens

LENGTHS, REPEATS = (10, 100, 1000), 9
_OUTPUT = "drwxr-xr-x 2 root root 4096 Jan 1 00:00 folder\n" * 4


class _AtOnce:
    async def generate(self, prompt, sampling):
        return Sample(as_tokens([1000, 2]), np.full(2, -1, np.float32), np.zeros(2, np.int32))


def _history(turns):
    messages = [{"role": "user", "content": "Look around."}]
    for turn in range(turns):
        call = with_json_arguments(tool_call("bash", {"command": f"ls -l {turn}"}, f"call{turn}"))
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"{_OUTPUT}total {turn}"})
    return messages


async def _measure():
    from longrein.gateway.dialects.chat_completions import complete, read_request
    from longrein.gateway.limits import parse_json
    from longrein.gateway.responder import SamplingResponder
    from longrein.gateway.session import RecordingSession
    from longrein.gateway.template import ChatTemplate

    template = ChatTemplate(model().folder)
    session = RecordingSession(Endpoint("", "", True), Rules(0, 1.0, 8), SamplingResponder(template, _AtOnce(), 2**20))
    for length in LENGTHS:
        ours, plain = [], []
        for turns in range(length - REPEATS, length):
            body = orjson.dumps({"messages": _history(turns)})
            messages, began = read_request(parse_json(body)).messages, time.perf_counter()
            await complete(parse_json(body), session)
            ours.append((between := time.perf_counter()) - began)
            template.tokenizer.apply_chat_template(messages, tokenizer_kwargs={"verbose": False})
            plain.append(time.perf_counter() - between)
        own, peer, tokens = 1000 * median(ours), 1000 * median(plain), len(session.calls[-1].prompt)
        print(f"    turn {length:5}, {tokens:7} tokens: {own:6.1f} ms, and {peer:6.1f} ms to render and tokenise")
    return peer / own


def measure():
    return asyncio.run(_measure())
