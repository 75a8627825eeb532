"""Whole conversations, on a template of each family and on all that trl ships."""

from collections import Counter
from contextlib import suppress
from importlib.metadata import distribution

import pytest

from longrein.core.chat import Request, tool_call
from longrein.core.errors import InputError
from longrein.core.session import Refused
from longrein.gateway.template import ChatTemplate
from tests.gateway.chats import ARGUMENTS, FAMILIES, HELLO, TOOLS, arguments_of, calling, written
from tests.scripted import write_tokenizer

WITHOUT_TOOLS = ["gemma", "gemma3", "deepseek_r1_distill", "mistral_v2"]
ONLY_A_NAME = [{"type": "function", "function": {"name": "wait"}}]


def system(text):
    return {"role": "system", "content": text}


def check_conversation(template):
    """A teacher's replies are written as tokens, read back, and sent again as an agent would."""
    messages = [system("Rule 0."), *HELLO]
    replies = [
        calling({"path": "p1", "lines": 1}),
        calling({"path": "p2", "lines": 2}, content="Looking.", reasoning_content="Why."),
        calling(content="Done.", reasoning_content="Because."),
        calling(content="Bye."),
    ]
    for number, reply in enumerate(replies):
        request = Request(messages, TOOLS)
        prompt, ids = template.render(request), template.write(request, reply)
        message, cut = template.parse(request, prompt, ids)
        assert (arguments_of(message), cut) == (arguments_of(reply), False)
        assert message["content"].strip() in (reply["content"], *([""] if "tool_calls" in reply else []))
        if "Because." in template.tokenizer.decode(ids):
            assert message["reasoning_content"] == "Because."
        id = str(number) * 9
        if "tool_calls" in message:
            message = {**message, "tool_calls": [{**message["tool_calls"][0], "id": id}]}
            messages += [message, {"role": "tool", "tool_call_id": id, "content": f"Result {number}."}]
        else:
            messages += [message, *HELLO]
    shown = template.tokenizer.decode(template.render(Request(messages, TOOLS)))
    assert "Reads." in shown
    assert "wait" in template.tokenizer.decode(template.render(Request(HELLO, ONLY_A_NAME)))
    assert in_order(shown, "p1", "Result 0.", "p2", "Result 1.", "Done.", "Bye.")


def check_system_messages(template):
    calls = [tool_call("read", {"path": path}, id * 9) for path, id in (("p1", "a"), ("p2", "b"))]
    results = [{"role": "tool", "tool_call_id": id * 9, "content": f"Result {id}."} for id in "ab"]
    chat = [*HELLO, {**calling(), "tool_calls": calls}, *results, calling(content="Done."), *HELLO]
    rules = [f"Rule {number}." for number in range(8)]
    messages = [*map(system, rules[:2]), chat[0], system(rules[2]), *chat[1:4], system(rules[3]), chat[4]]
    messages += [*map(system, rules[4:6]), chat[5], *map(system, rules[6:])]
    shown = template.tokenizer.decode(template.render(Request(messages, TOOLS)))
    assert [shown.count(rule) for rule in rules] == [1] * len(rules)
    assert in_order(shown, "Result a.", "Result b.", "Done.")
    assert "p2" in shown
    for messages in ([system("Rule 0."), system("Rule 1."), *HELLO], [*HELLO, system("Rule 0."), system("Rule 1.")]):
        assert in_order(template.tokenizer.decode(template.render(Request(messages))), *rules[:2])


def check_whole_replies(template):
    """A reply of a file is in the tokens, or is refused. Any text can be an argument."""
    request = Request(HELLO, TOOLS)
    with suppress(Refused):
        _, ids = template.write_whole(request, calling(content="Done.", reasoning_content="Because."))
        assert in_order(template.decode(ids), "Because.", "Done.")
    given = {"path": 'it\'s "a\\b"\n', "lines": 7}
    _, ids = template.write_whole(request, calling(given))
    assert arguments_of(template.parse(request, template.render(request), ids)[0]) == [given]


def check_odd_orders(template):
    """Agents send what the hosted APIs take, where a result belongs to the call that has its id."""
    calls = [tool_call("read", {"path": f"p{id}"}, id * 9) for id in "ab"]
    first, second = ({"role": "tool", "tool_call_id": id * 9, "content": f"Result {id}."} for id in "ab")
    asking, one_call = {**calling(), "tool_calls": calls}, {**calling(), "tool_calls": calls[:1]}
    task, note = ({"role": "user", "content": text} for text in ("Task.", "Note."))
    for messages, parts in [
        ([task, asking, second, first], ["Result a.", "Result b."]),
        ([task, asking, second, note, first], ["Result a.", "Result b.", "Note."]),
        ([system("Rule 0."), task, note], ["Rule 0.", "Task.", "Note."]),
        ([task, one_call, first, note, task], ["Result a.", "Note."]),
        ([task, calling(content="One."), calling(content="Two."), note], ["One.", "Two.", "Note."]),
        ([system("Rule 0."), calling(content="Welcome."), task], ["Rule 0.", "Welcome.", "Task."]),
        ([system("Rule 0."), one_call, first], ["Rule 0.", "Result a."]),
        ([system("Rule 0.")], ["Rule 0."]),
    ]:
        assert in_order(template.tokenizer.decode(template.render(Request(messages, TOOLS))), *parts), messages


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


@pytest.mark.parametrize("name", [*FAMILIES, *WITHOUT_TOOLS])
def test_a_family_speaks_its_own_format_and_sees_every_system_message(templates, name):
    template = templates(name)
    assert (template.tool_format, template.native_tools) == (FAMILIES.get(name, "hermes"), name in FAMILIES)
    check_conversation(template)
    check_system_messages(template)
    check_odd_orders(template)


@pytest.mark.integration
def test_every_template_that_trl_ships(tmp_path, caplog):
    files = distribution("trl").locate_file("trl/chat_templates").glob("*.jinja")
    counts, failures = Counter(), {}
    for name in sorted(file.stem for file in files if not file.stem.endswith("_training")):
        tokenizer = write_tokenizer(tmp_path / name, name)
        if name == "llava_next":  # It raises an error for a content that is a plain text.
            with pytest.raises(InputError, match="chat template"):
                ChatTemplate(tmp_path / name)
            continue
        caplog.clear()
        with caplog.at_level("INFO", "longrein"):
            template = ChatTemplate(tmp_path / name)
        shows_tools = "Reads." in tokenizer.apply_chat_template(HELLO, TOOLS, tokenize=False)
        counts[template.tool_format if template.native_tools else "longrein's"] += 1
        try:
            assert template.native_tools == shows_tools == ("longrein's tool format" not in caplog.text)
            check_conversation(template)
            check_system_messages(template)
            check_odd_orders(template)
            check_whole_replies(template)
        except Exception as error:
            failures[name] = error
    print(counts)  # noqa: T201
    assert not failures
    assert counts.total() >= 100


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "glm5", "mistral_medium_3_5"])
async def test_an_agent_gets_the_call_and_the_next_prompt_shows_its_result(serve, templates, name):
    template = templates(name)
    replies = [
        written(template, reply) for reply in (calling(ARGUMENTS, reasoning_content="Why."), calling(content="A"))
    ]
    async with serve(*replies, template=name, context=20_000) as it:
        message = (await it.ask(tools=TOOLS)).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "R3"}
        answer = (await it.ask([*HELLO, message, result], tools=TOOLS)).choices[0].message
    assert answer.content == "A"
    first, second = it.session.calls
    assert arguments_of(first.messages[-1]) == [ARGUMENTS]
    assert in_order(template.tokenizer.decode(second.prompt), replies[0], "R3")


@pytest.mark.parametrize(
    ("name", "after_text", "after_call"),
    [
        ("gptoss", "<|return|>", "<|call|>"),
        ("glm5", "<|user|>", "<|observation|>"),
        ("gemma4_v10", "<turn|>", "<|tool_response>"),
        ("inkling", "<|content_model_end_sampling|>", "<|content_model_end_sampling|>"),
        ("muse_spark", "<|eot|>", "<|eot|>"),
        ("lfm2", "<|im_end|>", "<|im_end|>"),
    ],
)
def test_a_reply_ends_with_its_familys_token_and_no_other_stops_it(templates, name, after_text, after_call):
    template, ids = templates(name), templates(name).tokenizer.convert_tokens_to_ids
    ends = [template.write(Request(HELLO, TOOLS), reply)[-1] for reply in (calling(content="A"), calling(ARGUMENTS))]
    assert ends == ids([after_text, after_call])
    assert template.stop_ids == set(ids([after_text, after_call, "<|endoftext|>"]))


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("deepseek_r1_distill", calling(content="A", reasoning_content="Why."), "Why.</think>A"),
        ("nemotron_3_nano", calling(content="A"), "</think>A"),
        ("gemma4_v10", calling(content="A", reasoning_content="Why."), "A"),
    ],
)
def test_a_teachers_reply_closes_the_thought_that_the_prompt_opens_and_no_other(templates, name, reply, expected):
    assert written(templates(name), reply) == expected


def test_a_late_system_message_leaves_the_start_of_the_prompt_as_it_was(templates):
    template, messages = templates("qwen3_5_nothink"), [system("Rule 0."), *HELLO]
    before = template.tokenizer.decode(template.render(Request(messages))).partition("<think>")[0]
    later = Request([*messages, calling(content="A"), system("Rule 1."), *HELLO])
    assert template.tokenizer.decode(template.render(later)).startswith(
        f"{before}A<|im_end|>\n<|im_start|>user\nRule 1.\n\nhello<|im_end|>"
    )
