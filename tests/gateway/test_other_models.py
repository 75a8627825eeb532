"""`agent.models`, with the official clients."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import anthropic
import openai
import pytest

from longrein.config.schema import load_config
from longrein.core.chat import Rules
from longrein.core.episode import Episode
from longrein.core.errors import Fault, InputError
from longrein.jobs.rounds import listening
from longrein.rollout.playback import Playback, PlaybackResponder
from longrein.runs.database import Database
from tests.apis import frozen_api
from tests.envs.tau2.talks import Says

SCHEMA = {"type": "object", "properties": {"steps": {"type": "string"}}}
OWN = {"kind": "python", "function": "agent.py:run"}


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-users-own-key")

    @asynccontextmanager
    async def job(models=("planner",), agent=OWN, **others):
        with frozen_api() as (url, requests):
            frozen = {name: {"kind": "openai", "base_url": url, "attempts": 1, **others} for name in models}
            config = load_config({"agent": {**agent, "models": agent.get("models", {}) | frozen}})
            async with listening(config, Says("The work.")) as gateway:

                @asynccontextmanager
                async def episode(responder=gateway.responder):
                    with gateway.answered_by(responder).open(Rules(0, 1.0, 50, 1)) as session:
                        async with openai.AsyncOpenAI(base_url=session.endpoint.base_url, max_retries=0) as client:
                            yield session, client

                yield SimpleNamespace(episode=episode, requests=requests)

    return job


async def ask(client, model, text="Go.", **fields):
    return (await client.chat.completions.create(model=model, messages=said(text), **fields)).choices[0].message.content


async def test_another_models_calls_are_passed_on_and_stored_apart(job, tmp_path):
    async with job(["planner", "embedder"]) as it, it.episode() as (session, client):
        assert [await ask(client, "planner"), await ask(client, "worker")] == ["The plan.", "The work."]
        vectors = await client.embeddings.create(model="embedder", input=["A text."])
    assert vectors.data[0].embedding == [0.5, 0.25]
    assert it.requests[0] == {"model": "planner", "messages": said("Go."), "key": "Bearer the-users-own-key"}
    assert [call.messages[-1]["content"] for call in session.calls] == ["The work."]

    database = Database(tmp_path / "run.sqlite", create=True)
    database.add(0, [Episode("task", "val", 0, "done", None, session.calls, other_calls=session.other_calls)], {})
    [stored] = database.episodes()
    assert [(call.after_calls, call.model, call.kind, call.messages[-1]["content"]) for call in stored.other_calls] == [
        (0, "planner", "chat", "The plan."),
        (1, "embedder", "embeddings", "A text."),
    ]


async def test_it_gets_what_the_agent_asks_for_through_each_api(job):
    wanted = {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA}}
    forced = {"type": "function", "function": {"name": "plan"}}
    tool = {"name": "plan", "parameters": SCHEMA}
    async with job(model="gpt-big") as it, it.episode() as (session, client):
        fields = {"tools": [{"type": "function", "function": tool}], "tool_choice": forced, "response_format": wanted}
        await ask(client, "planner", temperature=0.5, max_tokens=9000, **fields)
        answer = await client.responses.create(
            model="planner",
            input="Go.",
            temperature=0.5,
            max_output_tokens=9000,
            tools=[{"type": "function", **tool}],
            tool_choice={"type": "function", "name": "plan"},
            text={"format": {"type": "json_schema", "name": "output", "schema": SCHEMA}},
        )
        async with anthropic.AsyncAnthropic(base_url=session.endpoint.base_url, api_key="any") as other:
            message = await other.messages.create(
                model="planner",
                messages=said("Go."),
                max_tokens=9000,
                tools=[{"name": "plan", "input_schema": SCHEMA}],
                tool_choice={"type": "tool", "name": "plan"},
                extra_body={"temperature": 0.5, "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            )
    assert (answer.output_text, message.content[0].text, session.calls) == ("The plan.", "The plan.", [])
    keys = ("model", "temperature", "max_tokens", "tool_choice", "response_format")
    assert [[request[key] for key in keys] for request in it.requests] == [["gpt-big", 0.5, 9000, forced, wanted]] * 3


async def test_its_refusal_reaches_the_agent_and_its_outage_makes_the_episode_void(job):
    async with job() as it, it.episode() as (session, client):
        with pytest.raises(openai.BadRequestError):
            await ask(client, "planner", "status 400")
        assert await ask(client, "worker") == "The work."
        with pytest.raises(openai.InternalServerError):
            await ask(client, "planner", "status 503")
        with pytest.raises(Fault, match=r"agent\.models\.planner failed"):
            await session.wait_for_limit(60)


@pytest.mark.parametrize(
    ("models", "first", "cause"),
    [
        ({}, "big", "uses the models 'big', 'small', and the config does not say who answers as 'big', 'small'"),
        ({}, "policy", "who answers as 'small'"),
        ({"worker": "policy"}, "worker", "who answers as 'small'"),
    ],
)
async def test_names_that_the_config_leaves_open_stop_the_job_even_across_episodes(job, models, first, cause):
    async with job((), {**OWN, "models": models}) as it:
        async with it.episode() as (_, client):
            await ask(client, first)
        with pytest.raises(InputError, match=cause):
            async with it.episode() as (_, client):
                with pytest.raises(openai.BadRequestError):
                    await ask(client, "small")


async def test_embeddings_that_no_model_gives_stop_the_job(job):
    async with job() as it:
        with pytest.raises(InputError, match="asks 'text-embedding-3' for embeddings"):
            async with it.episode() as (_, client):
                with pytest.raises(openai.BadRequestError):
                    await client.embeddings.create(model="text-embedding-3", input="A text.")


@pytest.mark.parametrize("agent", [{"kind": "claude-code"}, {**OWN, "models": {"big": "policy", "small": "policy"}}])
async def test_the_policy_may_have_several_names(job, agent):
    async with job((), agent) as it:
        for name in ("big", "small", "policy"):
            async with it.episode() as (_, client):
                assert await ask(client, name) == "The work."


@pytest.mark.parametrize(
    ("model", "cause"),
    [("frozen", "planner: expected `policy`"), ({"kind": "openai", "base_ur": "x"}, "planner.base_ur: unknown key")],
)
def test_a_bad_entry_is_named(model, cause):
    with pytest.raises(InputError, match=f"agent.models.{cause}"):
        load_config({"agent": {"models": {"planner": model}}})


async def test_a_branch_gets_the_parents_plan_for_the_same_request_before_its_fork(job):
    async with job() as running:
        async with running.episode() as (session, client):
            for model, text in (("planner", "Plan."), ("policy", "Go."), ("planner", "Plan again.")):
                await ask(client, model, text)
        parent = Episode("task", "train", 1, "done", None, session.calls * 2, other_calls=session.other_calls)
        for fork, asked_anew in ((0, ["Plan.", "Else.", "Plan again."]), (1, ["Plan.", "Else."])):
            running.requests.clear()
            responder = PlaybackResponder(Playback.of(parent, fork, session.rules), Says("More."), 0)
            async with running.episode(responder) as (branch, client):
                for text in ("Plan.", "Plan.", "Else.", "Plan again."):
                    assert await ask(client, "planner", text) == "The plan."
            assert [request["messages"][0]["content"] for request in running.requests] == asked_anew
            assert len(branch.other_calls) == 4
