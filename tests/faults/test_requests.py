"""Hostile requests get a 4xx, and another episode goes on."""

import asyncio
import gzip
import json
import re
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from longrein.gateway.limits import MAX_BYTES
from longrein.runs.calls import encode_calls
from longrein.runs.images import ImageFolder
from tests.gateway.chats import HELLO, RULES
from tests.scripted import scripted_gateway


def post(body, headers=None, route="chat/completions"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = headers or f"Content-Length: {len(body)}"
    return f"POST PATH/{route} HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n".encode() + body


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def tool(parameters):
    return {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}


def called(arguments):
    return {
        "messages": [*HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
    }


def zipped(data):
    return post(body := gzip.compress(data), f"Content-Encoding: gzip\r\nContent-Length: {len(body)}")


HOSTILE = {
    "not HTTP": (lambda: b"\x16\x03\x01\x00\xff\r\n\r\n", 400),
    "a huge header": (lambda: post(b"", f"X: {'x' * 10**5}"), 400),
    "bad chunks": (lambda: post(b"zz\r\n", "Transfer-Encoding: chunked"), 400),
    "bad gzip": (lambda: post(b"no gzip", "Content-Encoding: gzip\r\nContent-Length: 7"), 400),
    "not JSON": (lambda: post(b"\xff{"), 400),
    "a huge length": (lambda: post(b"", "Content-Length: 10000000000"), 413),
    "a huge body": (lambda: zipped(b" " * (MAX_BYTES + 1)), 413),
    "a huge prompt": (lambda: post({"messages": [{"role": "user", "content": "a b " * 3_000_000}]}), 400),
    "a huge stop text": (lambda: post({"messages": HELLO, "stop": "x" * 10**6}), 400),
    "too many values": (lambda: post({"messages": [{}] * 10**6}), 400),
    "endless nesting": (lambda: post(b"[" * 10**6), 400),
    "deep tools": (lambda: post(tool(nested(300))), 400),
    "slow headers": (lambda: b"POST PATH/chat/completions HTTP/1.1\r\nHo", 408),
    "a slow body": (lambda: post(b"{", "Content-Length: 99"), 408),
    "silence": (lambda: b"", 408),
}


async def status(session, request):
    url = urlsplit(session.endpoint.base_url)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    with closing(writer):
        writer.write(request.replace(b"PATH", url.path.encode(), 1))
        with suppress(ConnectionError):
            await writer.drain()
        return int((await asyncio.wait_for(reader.readline(), 60)).split()[1])


@asynccontextmanager
async def two_sessions(templates, reply="Hi."):
    async with scripted_gateway(templates("qwen3"), [reply]) as (gateway, _):
        with gateway.open(RULES) as session, gateway.open(RULES) as other:
            yield session, other


@pytest.mark.parametrize("name", HOSTILE)
async def test_a_hostile_request_is_refused_and_voids_nothing(templates, monkeypatch, capfd, name):
    request, expected = HOSTILE[name]
    if expected == 408:
        monkeypatch.setattr("longrein.gateway.limits.MAX_SECONDS", 0.5)
    async with two_sessions(templates) as (session, other):
        assert await asyncio.gather(status(session, request()), status(other, post({"messages": HELLO}))) == [
            expected,
            200,
        ]
        assert await status(session, post({"messages": HELLO})) == 200
    assert capfd.readouterr().err == ""


async def test_the_deadline_does_not_count_the_wait_for_the_model(templates, monkeypatch):
    monkeypatch.setattr("longrein.gateway.limits.MAX_SECONDS", 0.5)
    async with two_sessions(templates, lambda: asyncio.sleep(1, "Hi.")) as (session, _):
        assert await status(session, post({"messages": HELLO})) == 200


@pytest.mark.parametrize("depth", [90, 99, 253, 900])
async def test_whatever_is_answered_can_be_stored(templates, depth):
    reply = f'<tool_call>\n{{"name": "f", "arguments": {{"a":{"[" * depth}{"]" * depth}}}}}\n</tool_call>'
    async with scripted_gateway(templates("qwen3"), [reply], 10**5) as (gateway, _):
        with gateway.open(replace(RULES, max_reply_tokens=5000)) as session:
            assert await status(session, post({**tool({}), **called(json.dumps(nested(depth)))})) == 200
    assert len(list(encode_calls(session.calls, ImageFolder(Path("unused"))))) == 1


async def test_references_cannot_make_a_request_huge(templates):
    async with two_sessions(templates) as (session, _):
        assert await status(session, post({"input": "a " * 2000}, route="responses")) == 200
        references = [{"id": next(iter(session.stored))}] * 20_000
        assert await status(session, post({"input": references}, route="responses")) == 400
    assert "too large" in str(session.refusal)


async def test_it_listens_on_loopback_and_a_secret_is_random_and_dies_with_its_episode(templates):
    async with scripted_gateway(templates("qwen3"), ["Hi."]) as (gateway, _):
        urls = set()
        for _ in range(20):
            with gateway.open(RULES) as session:
                urls.add(url := urlsplit(session.endpoint.base_url))
            assert re.fullmatch("/[0-9a-f]{32}/v1", url.path)
            assert await status(session, post({"messages": HELLO})) == 404
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == url.port}
    assert (len(urls), listening) == (20, {"127.0.0.1"})
