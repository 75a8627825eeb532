"""Real opencode, CAMEL and Strands."""

import shutil
from pathlib import Path

import pytest

from longrein.envs.terminal import Terminal
from tests.cli.commands import exported, metric, result_of
from tests.envs.folders import harbor, passes_if
from tests.episodes import Counting, ending, native, play_reference
from tests.harnesses import NAMES, harness, settings_of
from tests.tiny import write_chat_model

pytestmark = pytest.mark.harnesses
each_harness = pytest.mark.parametrize("name", NAMES)


def shell(name, command):
    return native("shell_exec", id="a", command=command) if name == "camel" else native(command=command)


def tools_of(call):
    return [tool["function"]["name"] for tool in call.tools]


@each_harness
def test_it_solves_a_terminal_task_with_the_reference_engine(name, tmp_path):
    agent = [f"agent.{key}={value}" for key, value in settings_of(name).items()]
    tasks = ["env.val=starter:look-val", "env.only=*-00-sort", "validation.group_size=1", "agent.max_calls=3"]
    result = result_of(tmp_path, "eval", "engine.kind=reference", "model=null", *agent, *tasks)
    assert (result["mean_reward"], result["outcomes"]) == (1, {"done": 1})


@each_harness
async def test_it_holds_a_conversation_with_a_worlds_own_tools_and_rules(name):
    result, session = await play_reference(Counting(), harness(name, prompts={"system": "Be brief."}))
    assert ending(result) == ("done", 1)
    system, *history = session.calls[-1].messages
    assert system["content"].startswith("Be brief.")
    assert "Never subtract." in system["content"]
    assert [message["content"].strip() for message in history if message["role"] == "user"] == ["Add 2.", "Now 3 more."]


@each_harness
async def test_its_tools_can_be_chosen_and_renamed(name, tmp_path):
    own = "shell_exec" if name == "camel" else "bash"
    result, session = await play_reference(
        Terminal(val=harbor(tmp_path)), harness(name, tools=own, rename_tools={own: "do"})
    )
    assert (*ending(result), tools_of(session.calls[0])) == ("done", 1, ["do"])


@each_harness
def test_it_completes_a_training_step(name, tmp_path):
    write_chat_model(tmp_path / "model", max_position_embeddings=32768)
    shutil.copy(Path(__file__).parents[1] / "letters.py", tmp_path)
    agent = {**settings_of(name), "tools": ["glob"] if name == "opencode" else [], "prompts": {"system": "Talk."}}
    rollout = {"tasks_per_step": 1, "group_size": 4, "max_reply_tokens": 400}
    config = {"model": "./model", "precision": "fp32", "env": {"kind": "letters.py:Letters"}, "agent": agent}
    config |= {"rollout": rollout, "learner": {"steps": 1, "lr": 0.01}, "validation": {"limit": 1}, "out": "run"}
    (tmp_path / "job.yaml").write_text(repr(config))
    result = result_of(tmp_path, "train", "job.yaml")
    assert metric(tmp_path / "run", "gap")[1] < 1e-4
    assert metric(tmp_path / "run", "grad_norm")[1] > 0
    assert (
        Path(result["model"], "model.safetensors").read_bytes() != (tmp_path / "model/model.safetensors").read_bytes()
    )
    assert [episode["outcome"] for episode in exported(tmp_path, "run")] == ["done"] * 6


@each_harness
async def test_a_loop_ends_at_the_limit_on_calls(name, played):
    result, session = await played(harness(name, max_calls=5), shell(name, "touch done"), context=10**5)
    assert (*ending(result), len(session.calls)) == ("max_calls", 1, 5)


@each_harness
async def test_a_full_context_ends_it_and_is_graded(name, played):
    agent = harness(name, tools="shell_exec" if name == "camel" else "bash", prompts={"system": "Go."}, max_calls=20)
    result, _ = await played(agent, shell(name, "touch done; seq -s . 9000"), context=8000)
    # Strands shortens the tool's output, and goes on.
    assert ending(result) == ("max_calls" if name == "strands" else "context_full", 1)


async def test_an_opencode_that_does_not_start_is_void_with_its_stderr(played):
    result, session = await played(harness("opencode", config={"agent": "none"}), "Hi.")
    assert (result.outcome, "made no model call" in result.detail) == ("void", True)
    assert "agent" in session.endpoint.stderr.text()


async def test_an_opencode_that_is_killed_is_graded(played):
    result, _ = await played(harness("opencode"), shell("opencode", "touch done; kill -9 $PPID"), context=10**5)
    assert (*ending(result), "status 137" in result.detail) == ("agent_error", 1, True)


async def test_opencode_searches_with_no_network(played):
    replies = shell("opencode", "echo needle >hay"), native("grep", pattern="needle"), "Found."
    _, session = await played(harness("opencode"), *replies, context=10**5)
    assert "/app/hay" in session.calls[-1].messages[-2]["content"]
    assert {"task", "question"}.isdisjoint(tools_of(session.calls[0]))


@each_harness
async def test_at_the_deadline_its_command_stops_and_its_service_stays(name, played):
    running = "grep -qa '^sleep.{}' /proc/*/cmdline".format
    files = {"tests/test.sh": passes_if(f"[ -f done ] && {running(601)} && ! {running(602)}")}
    replies = shell(name, "setsid sleep 601 &>/dev/null &"), shell(name, "touch done; sleep 602")
    result, _ = await played(
        harness(name, timeout=15 if name == "opencode" else 3), *replies, files=files, context=10**5
    )
    assert ending(result) == ("timeout", 1)


async def test_camel_offers_the_terminal_toolkits_own_schemas(played):
    _, session = await played(harness("camel"), "Hi.")
    assert len(tools_of(session.calls[0])) == 6
    assert list(session.calls[0].tools[0]["function"]["parameters"]["properties"]) == [
        "id",
        "command",
        "block",
        "timeout",
    ]
    assert "non-blocking mode" in session.calls[0].tools[0]["function"]["description"]


async def test_camel_is_told_of_a_tool_call_that_does_not_parse(played):
    broken, right = shell("camel", "touch done").replace('"}}', '"}'), shell("camel", "touch done")
    result, session = await played(harness("camel", parse_retries=1), broken, right, "Done.")
    assert ending(result) == ("done", 1)
    assert "not valid JSON" in session.calls[1].messages[-2]["content"]


@pytest.mark.parametrize(("settings", "whole"), [({}, False), ({"options": {"context_manager": False}}, True)])
async def test_strands_window_can_be_switched_off(played, settings, whole):
    replies = [*[native("add", amount=0)] * 21, "Two.", "Five."]
    _, session = await played(harness("strands", **settings), *replies, env=Counting())
    assert (len(session.calls[-1].messages) == 1 + 1 + 2 * 21 + 3) == whole
