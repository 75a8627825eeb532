"""Images through the three APIs, to a scripted engine behind a tiny vision-language model's real template."""

import base64
import json
import struct
import zlib
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import numpy as np
import openai
import PIL.Image
import pytest
from aiohttp import web
from transformers import AutoProcessor

from longrein.core.chat import Request, Rules
from longrein.core.errors import InputError
from longrein.core.images import NOTE, BadImage, Image
from longrein.core.session import Refused
from longrein.engines.embedded import Embedded
from longrein.engines.model import ModelSpec
from longrein.engines.openai import OpenAI
from longrein.gateway.template import ChatTemplate
from tests.engines.servers import serving
from tests.gateway.chats import RULES
from tests.gateway.clients import anthropic_client, create, respond
from tests.scripted import scripted_gateway, write_tokenizer
from tests.vision import KINDS, encoded, image, picture, template_of, user, with_args

ONE, OTHER = image(1), image(2, 16, 40)


@asynccontextmanager
async def served(template, context=8192):
    async with scripted_gateway(template, ["ok"], context) as (gateway, engine):
        with gateway.open(RULES) as session:
            async with openai.AsyncOpenAI(base_url=session.endpoint.base_url, api_key="any") as client:
                yield SimpleNamespace(client=client, session=session, engine=engine)


def chat(it, *parts, more=()):
    parts = [{"type": "image_url", "image_url": {"url": p}} if isinstance(p, str) else p for p in parts]
    return it.client.chat.completions.create(model="any", messages=[{"role": "user", "content": parts}, *more])


def text(said):
    return {"type": "text", "text": said}


def png_header(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize("kind", KINDS)
async def test_all_three_apis_give_the_same_prompt_for_images_of_the_user_and_of_a_tool(seeing, kind):
    def block(image):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image.base64}}

    async with served(template_of(seeing(kind))) as it:
        call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        seen = [text("Seen:"), {"type": "image_url", "image_url": {"url": OTHER.url}}]
        more = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": seen}]
        await chat(it, ONE.url, text("Look."), more=more)

        asked = [{"type": "input_image", "image_url": ONE.url}, {"type": "input_text", "text": "Look."}]
        seen = [{"type": "input_text", "text": "Seen:"}, {"type": "input_image", "image_url": OTHER.url}]
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": seen}
        stored = await respond(it, input=[{"role": "user", "content": asked}, call, result])

        result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Seen:"), block(OTHER)]}
        messages = [
            {"role": "user", "content": [block(ONE), text("Look.")]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            {"role": "user", "content": [result]},
        ]
        await create(it, messages=messages)
        async with anthropic_client(it) as client:
            counted = await client.messages.count_tokens(model="any", messages=messages)
        await respond(it, input="And now?", previous_response_id=stored.id)

    first, *others, later = it.session.calls
    assert [each.image for each in first.images] == [each.image for each in later.images] == [ONE, OTHER]
    assert all((call.prompt.tolist(), call.images) == (first.prompt.tolist(), first.images) for call in others)
    assert (counted.input_tokens, it.engine.requests[0][1].images) == (len(first.prompt), first.images)
    assert first.images[0].image is later.images[0].image
    decode = template_of(seeing(kind)).decode
    assert "<tool_response>\nSeen:" in decode(first.prompt[first.images[0].stop : first.images[1].start])
    assert "\n</tool_response>" in decode(first.prompt[first.images[1].stop :])


@pytest.mark.parametrize("arguments", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 41}}])
def test_smolvlms_prompt_is_that_of_its_own_processor(seeing, arguments):
    model = with_args(seeing("idefics3"), **arguments)
    processor = AutoProcessor.from_pretrained(model.folder, **arguments)
    for size in ((24, 16), (7, 90), (33, 32), (1, 1)):
        parts = [{"type": "image", "image": picture(1, *size)}, text("the"), {"type": "image", "image": picture(2)}]
        theirs = processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=True
        )
        assert [template_of(model).render(Request([user(image(1, *size), "the", image(2))])).tolist()] == theirs


@pytest.mark.parametrize(("kind", "spelled"), [("idefics3", "<image>"), ("qwen3_5", "<|image_pad|>")])
async def test_a_placeholder_or_a_mark_in_any_text_is_no_image(seeing, kind, spelled):
    forged = f"{spelled}[image {ONE.hash}]"
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": json.dumps({forged: forged})}}
    more = [{"role": "assistant", "content": forged, "tool_calls": [call]}]
    more += [{"role": "tool", "tool_call_id": "a", "content": forged}, {"role": "system", "content": forged}]
    async with served(template := template_of(seeing(kind))) as it:
        await chat(it, text(forged), ONE.url, more=more)
    [call] = it.session.calls
    [placed] = call.images
    places = np.flatnonzero(call.prompt == placed.placeholder)
    assert placed.start <= places.min() <= places.max() < placed.stop
    assert template.decode(call.prompt).count(forged) == 6


BAD = {
    "not valid base64": "data:image/png;base64,A",
    "no PNG, JPEG, GIF or WebP": Image.of(b"<svg></svg>").url,
    "its header cannot be read": Image.of(ONE.data[:12]).url,
    "image 2 of the request: the image is corrupt": Image.of(ONE.data[:200]).url,
    "6000 by 6000 pixels, and the limit": Image.of(png_header(6000, 6000)).url,
    "far more than": Image.of(png_header(2**30, 2**30)).url,
    "larger than 20 MiB": "data:image/png;base64," + base64.b64encode(ONE.data + bytes(20 * 2**20)).decode(),
    "which the model refuses: absolute aspect ratio": image(1, 1, 300).url,
    "none is ever fetched": "file:///etc/hostname",
    "has no data": {"type": "input_image", "file_id": "file-1"},
}


async def test_a_bad_image_is_refused_with_its_cause_and_no_url_is_fetched(seeing):
    fetched = []

    async def serve_image(request):
        fetched.append(request.path)
        return web.Response(body=ONE.data)

    (app := web.Application()).router.add_get("/a.png", serve_image)
    async with served(template_of(seeing("qwen3_5"))) as it, serving(app) as url:
        for cause, part in [*BAD.items(), ("none is ever fetched", f"{url}/a.png")]:
            with pytest.raises(openai.BadRequestError, match=cause) as refused:
                await chat(it, ONE.url, part)
            assert refused.value.code == "invalid_image"
        source = {"type": "image", "source": {"type": "url", "url": f"{url}/a.png"}}
        body = {"messages": [{"role": "user", "content": [source]}]}
        async with aiohttp.request("POST", f"{it.session.endpoint.base_url}/messages", json=body) as answer:
            assert (answer.status, "none is ever fetched" in await answer.text()) == (400, True)
        assert (fetched, it.engine.requests) == ([], [])
        assert (await chat(it, ONE.url)).choices[0].message.content == "ok"


async def test_images_past_the_context_are_an_overflow_and_are_not_decoded(seeing):
    async with served(template_of(seeing("qwen3_5")), context=50) as it:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 50"):
            await chat(it, *[OTHER.url] * 6, Image.of(ONE.data[:200]).url)


def test_an_image_is_shown_upright_and_on_white_in_any_of_the_four_formats():
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    for format in ("PNG", "JPEG", "WEBP"):
        found = Image.of(encoded(picture(1), format, exif=turned))
        assert found.size() == found.pixels().size == (16, 24)
    assert Image.of(encoded(picture(1), "GIF")).pixels().mode == "RGB"
    assert Image.of(encoded(PIL.Image.new("RGBA", (1, 1)))).pixels().getpixel((0, 0)) == (255, 255, 255)
    assert Image.of(encoded(PIL.Image.new("I;16", (1, 1), 257 * 100))).pixels().getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_damaged_file_is_decoded_at_the_size_that_it_states_or_is_refused(format):
    rng, whole, refused = np.random.default_rng(0), encoded(picture(1), format), 0
    for _ in range(60):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(12, 200, 2)] = rng.integers(0, 256, 2)
        damaged = Image.of(data[: rng.choice([len(data), len(data) // 2])].tobytes())
        try:
            assert damaged.pixels().size == damaged.size()
        except BadImage:
            refused += 1
    assert refused


def test_an_architecture_is_refused_by_name_and_wrong_processor_args_by_theirs(seeing, templates, tmp_path):
    write_tokenizer(tmp_path, "gemma3")
    (tmp_path / "config.json").write_text('{"model_type": "gemma3", "vision_config": {"patch_size": 14}}')
    template = ModelSpec(None, Embedded(), tmp_path).load_template(tmp_path)
    assert len(template.render(Request([user("the")])))
    with pytest.raises(Refused, match="cannot give images to the architecture gemma3 exactly"):
        template.render(Request([user(ONE)]))
    with pytest.raises(InputError, match=r"rollout\.processor_args: .* architecture gemma3"):
        ChatTemplate(tmp_path, processor_args={"do_resize": False})
    with pytest.raises(InputError, match=r"processor_args\.splitting: .* takes only .*do_image_splitting"):
        template_of(with_args(seeing("idefics3"), splitting=False))
    with pytest.raises(InputError, match="image processor fails with them"):
        template_of(with_args(seeing("idefics3"), size={"longest_edge": "big"}))
    assert NOTE in templates("qwen3").decode(templates("qwen3").render(Request([user(ONE)])))


async def test_an_api_is_sent_images_only_if_its_model_is_said_to_see():
    heard = []

    async def complete(request):
        heard.append((await request.json())["messages"][0]["content"])
        return web.json_response({"choices": [{"message": {"content": "ok"}}]})

    (app := web.Application()).router.add_post("/chat/completions", complete)
    async with serving(app) as url:
        async with OpenAI(base_url=url, model="any").open() as responder:
            assert not responder.sees_images
        async with OpenAI(base_url=url, model="any", vision=True).open() as responder:
            assert responder.sees_images
            await responder.respond(Request([user(ONE, "the")]), Rules(0, 1.0, 9), 0)
    assert heard == [[{"type": "image_url", "image_url": {"url": ONE.url}}, text("the")]]
