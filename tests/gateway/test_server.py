"""The gateway as the official client meets it."""

import asyncio
import io
import json

import aiohttp
import openai
import pytest

from longrein.core.errors import Fault, JobError
from longrein.gateway.config import GatewayConfig
from longrein.gateway.server import Gateway
from tests.gateway.chats import (
    ARGUMENTS,
    FORMS,
    HELLO,
    JSON_CALL,
    RULES,
    TOOLS,
    XML_CALL,
    branches,
)
from tests.gateway.clients import create, respond


@pytest.mark.parametrize("template", FORMS)
async def test_a_tool_call_is_parsed_and_the_next_prompt_continues_the_sampled_tokens(serve, templates, template):
    async with serve(FORMS[template], "Done.", template=template) as it:
        choice = (await it.ask(tools=TOOLS)).choices[0]
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == ("read", ARGUMENTS)
        assert getattr(choice.message, "reasoning_content", None) == ("Why." if "Why" in FORMS[template] else None)
        await it.ask([*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "R3"}], tools=TOOLS)
    shown = templates(template).tokenizer.decode(it.session.calls[1].prompt)
    assert "Reads." in shown
    assert "R3" in shown
    assert branches(it.session) == 1
    assert it.session.endpoint.native_tools == (template not in ("smollm2", "llama3", "gemma3"))


def late(reply):
    return lambda: asyncio.sleep(1.5, reply)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.integration
async def test_a_late_reply_reaches_a_client_that_gives_up_on_silence(serve, monkeypatch, streamed):
    monkeypatch.setattr("longrein.gateway.server._KEEP_ALIVE_SECONDS", 0.05)

    async def chat():
        if not streamed:
            return await it.ask(timeout=1)
        async with it.client.chat.completions.stream(model="any", messages=HELLO, timeout=1) as stream:
            return await stream.get_final_completion()

    async with serve(late("Hi.")) as it:
        assert (await chat()).choices[0].message.content == "Hi."
        response, message = await asyncio.gather(respond(it, streamed, input="Hello."), create(it, streamed))
    assert (response.output_text, message.content[0].text, len(it.engine.requests)) == ("Hi.", "Hi.", 3)


async def test_a_late_error_is_in_the_body(serve, monkeypatch):
    monkeypatch.setattr("longrein.gateway.server._KEEP_ALIVE_SECONDS", 0.05)
    async with serve(late(Fault("it broke"))) as it:
        whole, chunks = await asyncio.gather(it.ask(), it.ask(stream=True))
        assert whole.error["message"] == "it broke"
        with pytest.raises(openai.APIError, match="it broke"):
            await anext(chunks)


async def test_streamed_and_not_give_the_same_reply_and_record(serve):
    reply = f"<think>\nWhy.\n</think>\n\nLooking.\n{JSON_CALL}\n{JSON_CALL}"
    async with serve(reply) as plain, serve(reply) as streamed:
        whole = await plain.ask(tools=TOOLS)
        options = {"model": "any", "messages": HELLO, "tools": TOOLS, "stream_options": {"include_usage": True}}
        async with streamed.client.chat.completions.stream(**options) as stream:
            joined = await stream.get_final_completion()

    def seen(completion):
        message = completion.choices[0].message
        calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
        return message.content, message.reasoning_content, calls, completion.choices[0].finish_reason, completion.usage

    assert seen(whole) == seen(joined)
    assert whole.choices[0].message.content == "Looking."
    assert len({call.id for call in whole.choices[0].message.tool_calls}) == 2
    [a], [b] = plain.session.calls, streamed.session.calls
    assert (a.tokens.tolist(), a.messages) == (b.tokens.tolist(), b.messages)
    assert plain.engine.requests[0][1] == streamed.engine.requests[0][1]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(a.prompt), len(a.reply.ids))


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "read", "arguments": {"path": \n</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "read", "arguments": "x"}\n</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "read", "arguments": {"path": "\\ud800"}}\n</tool_call>'),
        ("qwen2_5", "<tool_call>\n[1]\n</tool_call>"),
        ("qwen2_5", "<tool_call>\n{}\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\nread\n</tool_call>"),
        ("llama3_1", '{"name": "read", "parameters": {"path"}'),
    ],
)
async def test_a_tool_call_that_does_not_parse_is_text_and_is_recorded(serve, templates, template, text):
    async with serve(text, template=template) as it:
        choice = (await it.ask(tools=TOOLS)).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")
    assert templates(template).tokenizer.decode(it.session.calls[0].reply.ids[:-1]) == text


async def test_a_tool_call_that_was_cut_or_not_allowed_is_text(serve):
    async with serve(XML_CALL, template="qwen3_coder") as it:
        cut = (await it.ask(tools=TOOLS, max_completion_tokens=50)).choices[0]
        forbidden = (await it.ask(tools=TOOLS, tool_choice="none")).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert XML_CALL.startswith(cut.message.content)
    assert forbidden.message.content == XML_CALL


async def test_sampled_ids_are_kept_where_the_tokenizer_would_choose_others(serve, templates):
    tokenizer = templates("qwen2_5").tokenizer
    spelt = tokenizer.convert_tokens_to_ids(list("hello"))
    assert spelt != tokenizer.encode("hello")
    async with serve(spelt, template="qwen2_5") as it:
        await it.ask([*HELLO, (await it.ask()).choices[0].message, *HELLO])
    assert it.session.calls[0].reply.ids[:-1].tolist() == spelt
    assert branches(it.session) == 2


async def test_dropped_reasoning_and_edited_history_branch(serve, templates):
    async with serve("<think>\nSecret.\n</think>\n\nYes.") as it:
        await it.ask([*HELLO, (await it.ask()).choices[0].message, *HELLO])
        await it.ask([{"role": "user", "content": "A summary."}])
    assert "Secret" not in templates("qwen3").tokenizer.decode(it.session.calls[1].prompt)
    assert branches(it.session) == 3


async def test_the_gateway_owns_the_sampling_settings_and_each_call_has_its_seed(serve):
    async with serve("a") as it:
        for _ in range(2):
            await it.ask(temperature=0, top_p=0.1, seed=5, extra_body={"top_k": 1})
    first, second = (sampling for _, sampling in it.engine.requests)
    assert (first.temperature, first.top_p, it.session.calls[0].temperature) == (0.7, 1.0, 0.7)
    assert first.seed != second.seed


async def test_the_reply_budget_is_clamped_and_only_a_prompt_that_does_not_fit_is_refused(serve):
    async with serve("a" * 900, context=100) as it:
        assert (await it.ask(max_tokens=32000)).usage.total_tokens == 100
        with pytest.raises(openai.BadRequestError, match="maximum context length is 100") as refused:
            await it.ask([{"role": "user", "content": "x" * 100}], stream=True)
    assert refused.value.code == it.session.refusal.code == "context_length_exceeded"
    assert len(it.session.calls) == 1


async def test_a_stop_text_ends_the_reply_and_is_left_out(serve):
    async with serve("Act.\nObservation:") as it:
        choice = (await it.ask(stop="\nObservation")).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Act.", "stop")
    assert it.engine.requests[0][1].stop_texts == ("\nObservation",)


async def test_a_dropped_connection_stops_the_generation_and_the_retry_takes_its_place(serve):
    started, stopped = asyncio.Event(), asyncio.Event()

    async def endless():
        started.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async with serve(endless, "Second.", max_calls=1) as it:
        first = asyncio.create_task(it.ask())
        await started.wait()
        first.cancel()
        await asyncio.wait_for(stopped.wait(), 30)
        assert (await it.ask()).choices[0].message.content == "Second."
    assert len(it.session.calls) == 1
    assert it.engine.requests[0][1].seed == it.engine.requests[1][1].seed


async def test_the_limit_on_calls_holds_for_calls_made_at_once(serve):
    async with serve("a", max_calls=3) as it:
        answers = await asyncio.gather(*(it.ask() for _ in range(8)), return_exceptions=True)
        assert await it.session.wait_for_limit(60) == "max_calls"
    assert sum(isinstance(answer, openai.BadRequestError) for answer in answers) == 5
    assert len(it.session.calls) == 3


async def test_a_lost_engine_is_a_fault_and_the_client_does_not_retry(serve):
    async with serve(Fault("the engine is gone")) as it:
        with pytest.raises(openai.InternalServerError):
            await it.ask()
        with pytest.raises(Fault, match="gone"):
            await it.session.wait_for_limit(60)
    assert len(it.engine.requests) == 1


async def test_each_endpoint_is_private_and_ends_with_its_episode(serve):
    async with serve("a") as it:
        assert [model.id async for model in it.client.models.list()] == ["policy"]
        with it.gateway.open(RULES) as other:
            await it.ask()
        assert not other.calls
        with pytest.raises(openai.NotFoundError):
            await it.client.with_options(base_url=other.endpoint.base_url).models.list()


async def test_the_shapes_that_harnesses_send_render_like_the_plain_ones(serve):
    def history(role, content, /, **fields):
        call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        return [
            {"role": role, "content": "s"},
            {"role": "user", "content": content},
            {"role": "assistant", "tool_calls": [call], **fields},
            {"role": "tool", "tool_call_id": "1", "content": content},
        ]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    async with serve("a") as it:
        await it.ask(history("system", "a\nb", content="", reasoning_content="r"))
        await it.ask(history("developer", parts, reasoning="r"))
    assert it.session.calls[0].prompt.tolist() == it.session.calls[1].prompt.tolist()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "expected keys and values"),
        (b'{"messages": []}', 400, "messages"),
        (b'{"messages": [{"role": "king", "content": "a"}]}', 400, "messages.0.role"),
        (b'{"messages": [{"role": "user", "content": [{"type": "scent"}]}]}', 400, "neither text nor"),
        (b'{"messages": [{"role": "user", "content": "a"}], "n": 2}', 400, "n:"),
        (b'{"messages": [{"role": "user", "content": "a"}], "tools": [{}]}', 400, "tools.0"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', 200, None),
        (b" " * (17 * 1024**2), 413, "size"),
        (b'{"messages": [{"role": "user", "content": "half \\ud83d"}]}', 200, None),
    ],
    ids=lambda value: str(value)[:20] if not isinstance(value, bytes) else "",
)
async def test_a_bad_request_names_its_place_and_cause(serve, body, status, cause):
    async with serve("a", template="gemma3") as it, aiohttp.ClientSession() as http:
        response = await http.post(f"{it.session.endpoint.base_url}/chat/completions", data=io.BytesIO(body))
        answer = await response.json()
    assert response.status == status
    assert cause in answer["error"]["message"] if cause else answer["choices"]


async def test_a_port_in_use_is_named(serve):
    async with serve("a") as it:
        port = it.client.base_url.port
        with pytest.raises(JobError, match=f"cannot listen on 127.0.0.1:{port}"):
            async with Gateway(it.gateway.responder).listening(GatewayConfig(port=port)):
                pass
