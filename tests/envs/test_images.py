"""Where images come from: a World and its tools, MCP, a gym, a dataset, and files of demonstrations."""

import json
import pickle
from contextlib import asynccontextmanager

import aiohttp
import pyarrow as pa
import pyarrow.parquet
import pytest
from mcp import types

from longrein.agents.basic import Basic
from longrein.agents.mcp_server import serve_tools
from longrein.agents.python import Python
from longrein.core.errors import InputError
from longrein.core.images import NOTE, parts_of
from longrein.core.masking import add_secrets
from longrein.core.tools import tool
from longrein.core.world import Broken, Environment, Grade, NewConversation, Task, World
from longrein.envs.dataset import Dataset
from longrein.envs.gym import Gym
from longrein.envs.terminal.mcp_client import result_text
from longrein.jobs.train.demonstrations import read_demonstrations
from longrein.rollout.mix import TaskRef
from tests.episodes import branching, ending, native, play_once
from tests.scripted import scripted_gateway
from tests.vision import image, picture, template_of

AGENT = """
def run(message, session):
    session.messages.append({"role": "user", "content": message})
    while calls := (reply := session.complete(session.messages, tools=session.schemas)).get("tool_calls"):
        result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": session.call("look", {})}
        session.messages += [reply, result]
    session.messages.append(reply)
    return reply["content"]
"""
GYM = """
import numpy as np
from PIL import Image

def picture(seed):
    return np.random.default_rng(seed).integers(0, 256, (16, 24, 3), np.uint8)

class Game:
    def reset(self, seed):
        self.later = [["Now:", Image.fromarray(picture(2))], {"goal": "Go.", "screen": picture(3)}, "End."]
        return picture(1), {}

    def step(self, action):
        return self.later.pop(0), 1, not self.later, False, {}
"""


class Gallery(World):
    def __init__(self, first):
        self.opening, self.tools = [first, "Look."], [tool(self.look)]
        self.answers = [None, NewConversation([picture(4), "Anew."]), picture(3)]

    def look(self):
        """Take a screenshot."""
        return ["Seen with hunter2-secret:", picture(2)]

    async def respond(self, text):
        return self.answers.pop()

    async def grade(self):
        return Grade(1.0, True)


class Galleries(Environment):
    kind: str = "galleries"
    size: tuple[int, int] = (24, 16)

    def load(self, split):
        return [Task("one")]

    @asynccontextmanager
    async def open(self, task, runtime):
        yield Gallery(picture(1, *self.size))


def seeds_in(call):
    known = {picture(seed).tobytes(): seed for seed in range(5)}
    return [known[each.image.pixels().tobytes()] for each in call.images]


@pytest.mark.parametrize("kind", ["basic", "python"])
async def test_a_worlds_opening_answers_and_tools_show_images(seeing, kind, tmp_path):
    add_secrets([("", "hunter2-secret", "")])
    (tmp_path / "agent.py").write_text(AGENT)
    prompts = {"prompts": {"user": "Task: {task}!"}}
    agent = Basic(**prompts) if kind == "basic" else Python(function=f"{tmp_path}/agent.py:run", **prompts)
    async with scripted_gateway(template := template_of(seeing("idefics3")), [native("look"), "ok"]) as (gateway, _):
        result, session = await play_once(gateway, Galleries(), agent)
    assert (ending(result), list(map(seeds_in, session.calls))) == (("done", 1), [[1], [1, 2], [1, 2, 3], [4]])
    shown = template.decode(session.calls[1].prompt, skip_special_tokens=True)
    assert all(text in shown for text in ("Task: ", "Look.!", "Seen with ***:"))


async def test_a_text_only_model_gets_notes_and_an_agent_that_takes_only_text_is_not_played_blind(seeing, templates):
    async with scripted_gateway(templates("smollm2"), [native("look"), "ok"]) as (gateway, _):
        result, session = await play_once(gateway, Galleries(), Basic())
        assert (ending(result), str(session.calls[2].messages).count(NOTE)) == (("done", 1), 3)

        class Plain(Basic):
            takes_images = False

        result, _ = await play_once(gateway, Galleries(), Plain())
    assert (result.outcome, "has an image, which the agent basic cannot take" in result.detail) == ("void", True)


async def test_a_refused_image_ends_the_episode_graded_even_in_its_first_call(seeing):
    async with scripted_gateway(template_of(seeing("qwen3_5")), ["ok"]) as (gateway, _):
        result, _ = await play_once(gateway, Galleries(size=(1, 300)), Basic())
    assert (ending(result), "1 by 300 pixels" in result.detail) == (("agent_error", 1), True)


async def test_a_tools_images_go_out_over_mcp_and_those_of_a_tasks_server_come_in():
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "look", "arguments": {}}}
    headers = {"Accept": "application/json, text/event-stream"}
    async with (
        serve_tools(Gallery("").tools, 9) as url,
        aiohttp.request("POST", url, json=call, headers=headers) as got,
    ):
        result = (await got.json())["result"]
    blob = {"uri": "file:///a.png", "mimeType": "image/png", "blob": image(1).base64}
    result["content"].append({"type": "resource", "resource": blob})
    said, seen, read = parts_of(result_text(types.CallToolResult.model_validate(result)))
    assert (said, seen.pixels().tobytes(), read) == ("Seen with hunter2-secret:", picture(2).tobytes(), image(1))


async def test_a_gyms_observation_may_be_an_array_or_hold_texts_and_images(seeing, tmp_path):
    (tmp_path / "game.py").write_text(GYM)
    async with (
        Gym(make=f"{tmp_path}/game.py:Game").ready(None) as env,
        scripted_gateway(template_of(seeing("qwen3_5")), ["ok"]) as (gateway, _),
    ):
        result, session = await play_once(gateway, env, Basic())
    assert (ending(result), seeds_in(session.calls[-1])) == (("done", 3), [1, 2, 3])
    assert parts_of(session.calls[-1].messages[-2]["content"])[0] == "Go."


def tasks_of(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    return list(Dataset(val=str(path), rewards="unused.py:reward")._read(str(path)))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "shots").mkdir()
    for seed in (1, 2):
        (tmp_path / f"shots/{seed}.png").write_bytes(image(seed).data)
    return tmp_path


ONE, TWO = image(1), image(2)
OPEN = [{"role": "user", "content": [{"type": "text", "text": "A"}, {"type": "image"}, {"type": "image"}]}]


@pytest.mark.parametrize(
    ("name", "rows", "parts"),
    [
        ("a.jsonl", [{"prompt": "A", "image": "shots/1.png"}], (ONE, "A")),
        ("a.jsonl", [{"prompt": "A<image>B<image>", "images": ["shots/2.png", ONE.url]}], ("A", TWO, "B", ONE)),
        ("a.jsonl", [{"prompt": OPEN, "images": ["shots/1.png", "shots/2.png"]}], ("A", ONE, TWO)),
        ("a.jsonl", [{"prompt": [{"role": "user", "content": [{"type": "image", "path": "shots/1.png"}]}]}], (ONE,)),
        ("a.jsonl", [{"prompt": "A <image>", "image": "python:3.11"}], ("A <image>",)),
        ("a.csv", "Prompt,Images\nA,\"['shots\\\\1.png', 'shots/2.png']\"", (ONE, TWO, "A")),
        ("a.parquet", [{"prompt": "A", "image": ONE.data}], (ONE, "A")),
        ("a.parquet", [{"prompt": OPEN, "images": [{"bytes": TWO.data, "path": "b.png"}] * 2}], ("A", TWO, TWO)),
        ("a.parquet", [{"prompt": "A", "image": {"bytes": None, "path": "shots/1.png"}}], (ONE, "A")),
    ],
)
def test_a_datasets_images_are_read_as_trl_and_verl_store_them(folder, name, rows, parts):
    [task] = tasks_of(folder / name, rows)
    assert parts_of(pickle.loads(pickle.dumps(task)).messages[-1]["content"]) == parts


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "shots/3.png"}, "shots/3.png"),
        ({"image": "a.jsonl"}, "a.jsonl: the image is no PNG"),
        ({"image": "https://example.invalid/a"}, "none is ever fetched"),
        ({"prompt": OPEN, "image": "shots/1.png"}, "its columns have 1 images, and its messages have places for 2"),
    ],
)
def test_a_row_with_a_bad_image_is_broken_and_the_others_run(folder, row, cause):
    broken, sound = tasks_of(folder / "a.jsonl", [{"prompt": "A", **row}, {"prompt": "B"}])
    assert (type(broken), "a.jsonl, line 1" in broken.cause, cause in broken.cause) == (Broken, True, True)
    assert sound.statement == "B"


def test_demonstrations_have_their_images_and_a_held_out_task_is_known_by_its_image(folder):
    reply = {"role": "assistant", "content": "B"}
    rows = [{"messages": [{"role": "user", "content": "A"}, reply], "image": f"shots/{seed}.png"} for seed in (1, 2)]
    (data := folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [held_out] = tasks_of(folder / "val.jsonl", [{"prompt": "A", "image": "shots/2.png"}])
    [kept] = read_demonstrations([data], val=[TaskRef("x", "", 1, held_out)], sees_images=True)
    assert parts_of(kept.dialogues[0].request.messages[0]["content"]) == (ONE, "A")
    (folder / "shots/1.png").unlink()
    assert len(read_demonstrations([data])) == 2
    with pytest.raises(InputError, match="all its 2 records show held-out tasks"):
        read_demonstrations([data], val=[TaskRef("x", "", 1, held_out)])
    with pytest.raises(InputError, match=r"data\.jsonl, line 1: .*shots/1\.png"):
        read_demonstrations([data], sees_images=True)


async def test_a_branch_replays_its_parents_images_and_shows_them_to_the_calls_that_it_samples(seeing):
    async with (
        scripted_gateway(template_of(seeing("qwen3_5")), ["ok"]) as (gateway, engine),
        branching(gateway, Galleries(), Basic()) as group,
    ):
        [parent] = await group()
        [child] = await group(parent, 1)
    assert ([call.replayed for call in child.calls], child.departure) == ([True, False, False], None)
    assert [call.images for call in child.calls] == [call.images for call in parent.calls]
    assert (list(map(seeds_in, child.calls)), engine.requests[3][1].images) == (
        [[1], [1, 3], [4]],
        child.calls[1].images,
    )
