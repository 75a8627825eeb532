"""Episodes that start from the first calls of another."""

from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

import pytest

from longrein.agents.basic import Basic
from longrein.core.chat import Request, Rules
from longrein.core.episode import Parent
from longrein.core.session import Refused
from longrein.engines.reference import Reference
from longrein.envs.terminal import Terminal
from longrein.gateway.config import GatewayConfig
from longrein.gateway.server import Gateway
from longrein.rollout.playback import Playback, PlaybackResponder
from tests.envs.folders import harbor
from tests.envs.tau2.talks import CANCEL, REFUND, STOP, Says, own
from tests.episodes import Counting, branching, fenced, native
from tests.records import call, episode
from tests.scripted import scripted_gateway

RIGHT = [native("add", amount=2), "Two.", native("add", amount=3), "Five."]
RULES = Rules(0, 1.0, 8)


def replayed(episode):
    return [call.replayed for call in episode.calls]


async def test_a_branch_gets_the_parents_world_and_tokens_and_samples_only_the_rest(templates):
    replies = [*RIGHT, native("add", amount=3), "Five.", native("add", amount=4), "Five."]
    async with (
        scripted_gateway(templates("qwen2_5"), replies) as (gateway, engine),
        branching(gateway, Counting(), Basic()) as group,
    ):
        [parent] = await group()
        [right], [wrong] = await group(parent, 2), await group(parent, 2)
    assert (right.reward, wrong.reward, len(engine.requests)) == (1, 0, 8)
    assert (replayed(right), right.departure, right.missed_fork) == ([True, True, False, False], None, False)
    assert [each.tokens.tolist() for each in right.calls] == [each.tokens.tolist() for each in parent.calls]
    assert right.sampled_tokens == sum(len(each.reply.ids) for each in parent.calls[2:])
    assert replace(right.parent, seed=0) == Parent(1, 0, 0, 2, 0)
    assert len({sampling.seed for _, sampling in engine.requests}) == 8


async def test_replayed_calls_count_towards_the_limit(templates):
    async with (
        scripted_gateway(templates("qwen2_5"), [native("add", amount=1)]) as (gateway, _),
        branching(gateway, Counting(), Basic(max_calls=3)) as group,
    ):
        [branch] = await group((await group())[0], 2)
    assert (branch.outcome, replayed(branch)) == ("max_calls", [True, True, False])


async def test_all_descendants_have_the_prompt_and_the_tool_names_that_were_drawn_for_the_first():
    varied = {"prompts": [{"system": f"Be {n}."} for n in range(50)], "rename_tools": {"add": list("abcdefgh")}}
    async with (
        Reference().open() as backend,
        Gateway(backend).listening(GatewayConfig()) as gateway,
        branching(gateway, Counting(), Basic(vary="random", **varied)) as group,
    ):
        first, other = await group(size=2)
        children = await group(first, 1, size=2)
        family = [first, *children, *await group(children[1], 3, size=2)]
    assert first.calls[0].messages != other.calls[0].messages
    assert [(each.passed, each.departure) for each in family] == [(True, None)] * 5


async def test_another_output_is_a_departure_that_reaches_the_fork_and_an_early_end_misses_it(templates, tmp_path):
    replies = [fenced("date +%N"), fenced("touch done"), "Done."]
    async with scripted_gateway(templates("smollm2"), replies) as (gateway, _):
        async with branching(gateway, Terminal(val=harbor(tmp_path)), Basic()) as group:
            [parent] = await group()
            [early], [late] = await group(parent, 1), await group(parent, 2)
        async with branching(gateway, Terminal(val=tmp_path), Basic(max_calls=1)) as group:
            [short] = await group(parent, 2)
    for branch in (early, late):
        assert (branch.missed_fork, branch.departure.call, branch.departure.what) == (False, 1, "message 4 (user)")
    assert (late.passed, late.calls[1].messages[3] == parent.calls[1].messages[3]) == (True, False)
    assert (short.missed_fork, short.departure.what, short.departure.now) == (
        True,
        "the end",
        "max_calls after 1 calls",
    )


def chat(topic, *replies):
    said = [
        {"role": role, "content": text} for reply in replies for role, text in (("assistant", reply), ("user", "ok"))
    ]
    return [{"role": "user", "content": topic}, *said]


def recorded(*conversations):
    """Each is a topic with all its replies so far, of which the last is that call's."""
    return episode(1, [call([1], [2], messages=chat(*each)[:-1]) for each in conversations])


async def answers(record, fork, *conversations):
    responder = PlaybackResponder(Playback.of(record, fork, RULES), Says("sampled"), 0)
    responses = [await responder.respond(Request(chat(*each)), RULES, 0) for each in conversations]
    return [response.message["content"] for response in responses]


async def test_subagents_get_their_own_replies_in_any_order_and_one_that_is_ahead_is_sampled():
    record = recorded(("a", "a1"), ("b", "b1"), ("a", "a1", "a2"), ("b", "b1", "b2"))
    assert await answers(record, 3, ("b",), ("b", "b1"), ("a",), ("a", "a1")) == ["b1", "sampled", "a1", "a2"]


async def test_a_side_call_that_only_one_of_the_two_made_takes_no_other_calls_reply():
    record = recorded(("a", "a1"), ("title", "t1"), ("a", "a1", "a2"), ("a", "a1", "a2", "a3"))
    asked = [("a",), ("summary", "s1"), ("a", "a1"), ("a", "a1", "a2"), ("a", "a1", "a2", "sampled")]
    assert await answers(record, 3, *asked) == ["a1", "sampled", "a2", "sampled", "sampled"]


async def test_a_whole_replay_goes_on_in_order_and_never_samples():
    record = recorded(("a", "a1"), ("a", "a1", "a2"))
    assert await answers(record, 2, ("a",), ("other", "x", "y")) == ["a1", "a2"]
    with pytest.raises(Refused, match="only 2 model calls"):
        await answers(record, 2, ("a",), ("a", "a1"), ("a", "a1", "a2"))


@asynccontextmanager
async def with_customer(folder, customer):
    async with (
        own(folder).ready(lambda model, place: nullcontext(customer)) as env,
        Gateway(Says()).listening(GatewayConfig()) as gateway,
        branching(gateway, env, Basic()) as group,
    ):
        yield group


def heard(episode):
    return [message["content"] for message in episode.calls[-1].messages if message["role"] == "user"]


async def test_a_simulated_user_is_replayed_up_to_the_fork_and_asked_after_it(tmp_path):
    customer = Says("Hello.", "Cancel it.", "Sure?", STOP, "Something new.", STOP)
    async with with_customer(tmp_path, customer) as group:
        [parent] = await group(responder=Says("What?", CANCEL, "It is done.", REFUND))
        [branch] = await group(parent, 2, responder=Says("Anything else?", REFUND))
    assert heard(parent) == ["Hello.", "Cancel it.", "Sure?"]
    assert heard(branch) == ["Hello.", "Cancel it.", "Something new."]
    assert (branch.passed, branch.departure, len(customer.requests)) == (True, None, 6)


async def test_a_branch_of_the_reference_has_its_scripted_customer_up_to_the_fork(tmp_path):
    async with with_customer(tmp_path, Says(STOP)) as group, Reference().open() as reference:
        [parent] = await group(responder=reference)
        [branch] = await group(parent, 1, responder=Says(REFUND))
    assert (branch.passed, branch.departure, heard(branch)) == (True, None, heard(parent))
