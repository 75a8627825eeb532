"""Our own parsers on mutations of good input. Each gives a result or its stated error, and never anything else."""

import copy
import json
import random
from contextlib import suppress
from pathlib import Path

import aiohttp
import orjson
import pytest
import yaml

import longrein
from longrein import InputError
from longrein.config.schema import STARTER, load_config
from longrein.core.chat import Request
from longrein.core.tokens import as_tokens
from longrein.envs.rows import read_rows
from longrein.envs.swe.instances import read_instances
from longrein.envs.swe.patches import changed_files
from longrein.envs.terminal import Terminal
from longrein.envs.terminal.results import PARSERS, parse_reward
from longrein.runs.calls import encode_calls
from longrein.runs.images import ImageFolder
from tests.envs.folders import CLIENT, harbor, tbench
from tests.envs.swe.samples import ROW
from tests.faults.scale import SEED, sized
from tests.gateway.chats import FORMS, HELLO, RULES, TOOLS
from tests.scripted import scripted_gateway

ROUNDS = sized(80, 5000)
ODD = [
    None,
    True,
    0,
    -1,
    1e308,
    2**70,
    "",
    " ",
    "x",
    "\0",
    "é\ud800",
    "${",
    "${a}",
    "../..",
    "a:b:c:d",
    "{{ 1/0 }}",
    "'",
]
ODD += [[], [[]], [None], [1, "a"], {}, {"": None}, {"type": []}, {"type": "text"}, [{"role": "tool"}], "<|im_end|>"]
PIECES = [
    *"\"'\\{}[]:,;=#&*!|>-\n\r\t\0é\ufeff",
    "\\ud800",
    "\\x",
    "9" * 5000,
    "[" * 2000,
    "&a [*a]",
    "1e999",
    "NaN",
    "${",
]


def twisted(rng, data):
    """With one to three values dropped, doubled or replaced."""
    root = [copy.deepcopy(data)]
    for _ in range(rng.randint(1, 3)):
        places, holders = [], [root]
        for holder in holders:
            for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
                places.append((holder, key))
                holders += [holder[key]] if isinstance(holder[key], dict | list) else []
        (holder, key), (other, its) = rng.choice(places), rng.choice(places)
        if holder is not root and rng.random() < 0.25:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(other[its] if rng.random() < 0.2 else rng.choice(ODD))
    return root[0]


def garbled(rng, text):
    for _ in range(rng.randint(1, 3)):
        start, other = rng.randint(0, len(text)), rng.randint(0, len(text))
        text = (
            text[:start]
            + rng.choice(["", rng.choice(PIECES), text[other : other + 30]])
            + text[start + rng.randrange(4) :]
        )
    return text


def mutations(text, load=None, dump=json.dumps):
    """A failure shows its input, as the last that was printed."""
    rng, data = random.Random(SEED), load and load(text)
    for _ in range(ROUNDS):
        mutation = dump(twisted(rng, data)) if load and rng.random() < 0.7 else garbled(rng, text)
        print(ascii(mutation)[:2000])
        yield mutation


CALL = {"name": "read", "arguments": '{"path": "a"}'}
FUNCTION = TOOLS[0]["function"]
BODIES = {
    "chat/completions": {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            *HELLO,
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "name": "read", "content": "a"},
        ],
        "tools": TOOLS,
        "stop": ["x"],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 99,
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "chat_template_kwargs": {"enable_thinking": 0},
    },
    "responses": {
        "input": [
            *HELLO,
            {"type": "reasoning", "summary": [{"text": "Hm."}]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "instructions": "Go.",
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "stream": True,
        "store": True,
        "previous_response_id": None,
    },
    "messages": {
        "messages": [
            *HELLO,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
        ],
        "tools": [{"name": "read", "input_schema": FUNCTION["parameters"]}],
        "tool_choice": {"type": "auto"},
        "system": "Go.",
        "stop_sequences": ["x"],
        "stream": True,
        "max_tokens": 99,
    },
}


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("name", sized(["qwen3"], list(FORMS)))
async def test_dialects(templates, route, name):
    statuses = set()
    async with scripted_gateway(templates(name), [FORMS[name]]) as (gateway, _), aiohttp.ClientSession() as http:
        for body in mutations(json.dumps(BODIES[route]), json.loads):
            with gateway.open(RULES) as session:
                data = body.encode(errors="surrogatepass")
                async with http.post(f"{session.endpoint.base_url}/{route}", data=data) as answer:
                    assert answer.status in (200, 400), await answer.text()
                statuses.add(answer.status)
                assert len(list(encode_calls(session.calls, ImageFolder(Path("unused"))))) == (answer.status == 200)
    assert statuses == {200, 400}


@pytest.mark.parametrize("name", FORMS)
def test_replies(templates, name):
    template, request, kinds = templates(name), Request(HELLO, TOOLS), set()
    prompt = template.render(request)
    for text in mutations(FORMS[name]):
        reply = as_tokens([*template.tokenizer.encode(text, add_special_tokens=False), max(template.stop_ids)])
        message, _ = template.parse(request, prompt, reply)
        assert isinstance(orjson.loads(orjson.dumps(message))["content"], str)
        kinds.add("tool_calls" in message)
    assert kinds == {True, False}


def test_test_logs_rewards_and_patches():
    log = "=== short test summary info ===\nPASSED t.py::a[x - y]\nSKIPPED [1] t.py:3: no"
    log += "\nFAILED t.py::b - no\n= 1 failed in 0.1s"
    for text in mutations(f"{log}\nSWEBench results starts here\nPASSED\nSWEBench results ends here"):
        for parse in PARSERS.values():
            assert set(parse(text).values()) <= {"passed", "failed", "error", "skipped", "xfail", "xpass"}
    for text in mutations('{"reward": 0.5, "other": 1}', json.loads):
        assert abs(parse_reward(text.encode(errors="replace")) or 0) < float("inf")
    for text in mutations('diff --git a/a b/a\n--- "a/\\303\\251"\n+++ "b/\\303\\251"\nrename from "x\\ty"\n'):
        assert all(isinstance(name, str) for name in changed_files(text))


def test_a_patch_with_a_stray_quote_in_a_name():
    assert changed_files('--- "a/\\303\\251\\t\\""\n+++ "b/x" y "z"\n') == ['é\t"', 'x" y "z']


TEMPLATES = Path(longrein.__file__).with_name("cli") / "templates"
COMPOSE = CLIENT + "    command: [sh, -c, sleep infinity]\n    build: {context: ., args: {A: b}}\n    env_file: []\n"
TASK_FILES = {
    "task.toml": (harbor, (TEMPLATES / "terminal/tasks/train/back-up/task.toml").read_text(), None),
    "task.yaml": (
        tbench,
        "instruction: Go.\ntags: [a]\nparser_name: pytest\nmax_agent_timeout_sec: 9\n",
        yaml.safe_load,
    ),
    "docker-compose.yaml": (tbench, COMPOSE, yaml.safe_load),
    "solution.yaml": (tbench, "- {command: ls, block: true, min_timeout_sec: 1}\n", yaml.safe_load),
}


@pytest.mark.parametrize("name", TASK_FILES)
def test_task_files(tmp_path, name):
    write, good, load = TASK_FILES[name]
    kinds = set()
    for text in mutations(good, load):
        [task] = Terminal(val=write(tmp_path, {name: text.encode(errors="replace"), "solution.sh": None})).load("val")
        kinds.add(type(task).__name__)
    assert "Broken" in kinds


@pytest.mark.parametrize(
    ("name", "good", "load", "read"),
    [
        ("a.csv", 'task_name,path\none,"a, b"\ntwo,c\n', None, lambda path: read_rows(path, ["path"])),
        ("a.jsonl", '{"task_name": "a", "path": "b"}', json.loads, lambda path: Terminal(val=path).load("val")),
        ("b.jsonl", json.dumps(ROW), json.loads, lambda path: list(read_instances(str(path)))),
        ("a.yaml", STARTER.read_text(), yaml.safe_load, load_config),
    ],
)
def test_lists_and_configs(tmp_path, name, good, load, read):
    read_well = 0
    for text in mutations(good, load):
        (tmp_path / name).write_text(text, errors="replace")
        with suppress(InputError):
            read_well += bool(read(tmp_path / name))
    assert 0 < read_well < ROUNDS


def test_a_nul_in_a_path_a_path_too_long_and_a_number_too_long(tmp_path):
    [task] = Terminal(val=tbench(tmp_path, {"docker-compose.yaml": CLIENT + '    build: "\\0"'})).load("val")
    assert "null byte" in task.cause
    (tmp_path / "a.jsonl").write_text(json.dumps({**ROW, "repo_path": "a" * 5000}))
    assert "repo_path" in next(read_instances(str(tmp_path / "a.jsonl"))).cause
    (tmp_path / "a.yaml").write_text("seed: " + "9" * 5000)
    with pytest.raises(InputError, match=r"a\.yaml: not valid YAML"):
        load_config(tmp_path / "a.yaml")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize("text", [BOMB, "a: &a [*a]", "a: " + "[" * 10**5], ids=["aliases", "a cycle", "nesting"])
def test_yaml_that_would_never_end_is_refused(tmp_path, text):
    [task] = Terminal(val=tbench(tmp_path, {"task.yaml": text})).load("val")
    with pytest.raises(InputError, match=r"task.yaml, line \d+: .* nest") as refusal:
        load_config(tmp_path / "task.yaml")
    assert task.cause == str(refusal.value)
