"""`algorithm.branch` in the real command, with a tiny model."""

import shutil
from collections import defaultdict
from pathlib import Path
from statistics import fmean, pstdev

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from longrein.learner.saving import load_tensors
from tests.cli.commands import exported, longrein, metric, result_of, started
from tests.tiny import reference_logprobs

pytestmark = pytest.mark.integration

STAIRS = ["job.yaml", "env.kind=stairs.py:Stairs", "learner.lr=1e-3", "rollout.max_reply_tokens=3"]
BACKPLAY = [*STAIRS, "algorithm.branch.kind=backplay"]
RULES = """
from longrein.core.algorithm import Branch, Prefix

class TwoCalls(Branch):
    def needs_reference(self, history):
        return True

    def prefix(self, history):
        return Prefix(history.reference, 2)

class Whole(TwoCalls):
    def prefix(self, history):
        return Prefix(history.reference, history.reference.calls)

class IfAny(TwoCalls):
    def prefix(self, history):
        return history.reference and super().prefix(history)

class Longest(Branch):
    def prefix(self, history):
        parent = max((each for group in history.groups for each in group), key=lambda each: each.calls, default=None)
        return parent and Prefix(parent, parent.calls - 1)
"""
OUTAGE = """
from contextlib import asynccontextmanager
from longrein.core.errors import Fault
from stairs import Climb, Stairs

asked = []

class Flaky(Climb):
    async def reference(self):
        asked.append(self)
        if len(asked) == 1:
            raise Fault("the store of solutions is down")
        return await super().reference()

class Outage(Stairs):
    @asynccontextmanager
    async def open(self, task, runtime):
        yield Flaky(task.id, self.height)
"""


@pytest.fixture
def project(project):
    shutil.copy(Path(__file__).parents[1] / "stairs.py", project)
    (project / "rules.py").write_text(RULES)
    return project


def groups_of(episodes):
    groups = defaultdict(list)
    for episode in episodes:
        if episode["split"] == "train":
            groups[episode["step"], episode["group"]].append(episode)
    return list(groups.values())


def own(episode):
    return [call for call in episode["calls"] if not call["replayed"]]


@pytest.mark.parametrize(("rule", "step"), [("TwoCalls", 1), ("Longest", 2)])
def test_the_gradient_is_that_of_plain_transformers_on_the_sampled_calls_alone(project, rule, step):
    settings = ["learner.lr=1e-12", "learner.betas=[0, 0.9]", "learner.max_grad_norm=1e6", "env.height=3"]
    settings += ["rollout.group_size=24"]  # Some of each group then reach the last stair.
    result = result_of(
        project, "train", *STAIRS, f"algorithm.branch.kind=rules.py:{rule}", f"learner.steps={step}", *settings
    )
    groups = [group for group in groups_of(exported(project, "run")) if group[0]["step"] == step]
    episodes = [episode for group in groups for episode in group]
    assert {tuple(call["replayed"] for call in episode["calls"]) for episode in episodes} == {(True, True, False)}

    model, loss = AutoModelForCausalLM.from_pretrained(project / "model"), 0
    vocabulary = len(AutoTokenizer.from_pretrained(project / "model"))
    tokens = sum(len(call["reply_ids"]) for episode in episodes for call in own(episode))
    for group in groups:
        rewards = [episode["reward"] for episode in group]
        for episode in group:
            [call] = own(episode)
            advantage = (episode["reward"] - fmean(rewards)) / (pstdev(rewards) + 1e-6)
            loss -= (
                advantage
                * reference_logprobs(model, call["prompt_ids"], call["reply_ids"], 1, vocabulary).sum()
                / tokens
            )
    loss.backward()
    # With a first beta of 0, AdamW's first moment is the step's gradient.
    moments = load_tensors(Path(result["model"]).with_name("optimizer.safetensors"))
    pairs = [(moments[f"exp_avg/{name}"].flatten(), weight.grad.flatten()) for name, weight in model.named_parameters()]
    ours, theirs = map(torch.cat, zip(*pairs, strict=True))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert metric(project / "run", "trained_tokens")[step] <= tokens


@pytest.mark.parametrize("staleness", [0, 2])
def test_backplay_goes_from_the_reference_to_its_own_successes_and_reports_them_apart(project, staleness):
    result_of(project, "train", *BACKPLAY, "env.height=8", f"rollout.max_staleness={staleness}")
    episodes = exported(project, "run")
    by_place = {(e["step"], e["task"], e["sample"]): e for e in episodes if e["split"] == "train"}
    branches = [episode for episode in episodes if episode["parent"]]
    assert {episode["split"] for episode in branches} == {"train"}
    assert {episode["parent"]["step"] is None for episode in branches} == {True, False}
    for episode in branches:
        fork, calls = episode["parent"], episode["calls"]
        assert [call["replayed"] for call in calls] == [number < fork["calls"] for number in range(len(calls))]
        assert [call["trained"] for call in calls] == [not call["replayed"] for call in calls]
        assert episode["departure"] is None
        if fork["step"]:
            parent = by_place[fork["step"], fork["task"], fork["sample"]]["calls"]
            assert fork["step"] < episode["step"] - staleness
            assert calls[fork["calls"]]["prompt_ids"] == parent[fork["calls"]]["prompt_ids"]
    assert any(episode["advantage"] for episode in branches)

    run, last = project / "run", branches[-1]["step"]
    in_last = [episode for episode in branches if episode["step"] == last]
    assert metric(run, "branched_reward")[last] == pytest.approx(fmean(episode["reward"] for episode in in_last))
    assert metric(run, "replayed_calls")[last] == sum(episode["parent"]["calls"] for episode in in_last)
    assert set(metric(run, "reward")) == {e["step"] for e in by_place.values() if not e["parent"]}
    assert max(metric(run, "missed_forks").values()) == max(metric(run, "departures").values()) == 0
    assert max(metric(run, "gap").values()) < 1e-4


def test_a_killed_run_resumes_with_the_same_choices_and_weights(project):
    job = [*BACKPLAY, "env.height=8", "rollout.concurrency=1", "rollout.group_size=4", "checkpoint.every=2"]
    whole = result_of(project, "train", *job, "out=whole")
    with started(project, "train", *job) as process:
        next(line for line in process.stderr if line.startswith("step 5/"))
        process.kill()
    resumed = result_of(project, "train", *job)
    assert exported(project, "run") == exported(project, "whole")
    assert len({str(episode["parent"]) for episode in exported(project, "run")}) > 5
    weights = [Path(result["model"], "model.safetensors").read_bytes() for result in (whole, resumed)]
    assert weights[0] == weights[1]


def test_a_rule_that_leaves_nothing_to_sample_is_refused(project):
    done = longrein(project, "train", *STAIRS, "algorithm.branch.kind=rules.py:Whole")
    assert (done.returncode, "algorithm.branch: " in done.stderr, "fewer calls" in done.stderr) == (1, True, True)


def test_without_a_reference_or_a_success_backplay_changes_nothing(project):
    job = ["job.yaml", "learner.steps=3", "rollout.concurrency=1", "rollout.group_size=2", "validation.group_size=1"]
    result_of(project, "train", *job, "algorithm.branch.kind=backplay")
    result_of(project, "train", *job, "out=plain")
    assert exported(project, "run") == exported(project, "plain")


def test_a_reference_that_an_outage_made_void_is_played_again(project):
    (project / "outage.py").write_text(OUTAGE)
    settings = ["env.kind=outage.py:Outage", "env.limit=1", "rollout.tasks_per_step=1", "rollout.retries=0"]
    result_of(project, "train", *STAIRS, *settings, "algorithm.branch.kind=rules.py:IfAny", "learner.steps=2")
    assert [bool(group[0]["parent"]) for group in groups_of(exported(project, "run"))] == [False, True]
