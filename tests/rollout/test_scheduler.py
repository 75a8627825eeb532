import asyncio
from collections import Counter
from contextlib import contextmanager
from dataclasses import asdict

import pytest

from longrein.core.algorithm import Matcher
from longrein.core.chat import Rules
from longrein.core.errors import JobError
from longrein.core.world import Grade
from longrein.jobs.train.rl import why_no_signal
from longrein.rollout.config import RolloutConfig
from longrein.rollout.mix import tasks_of_step
from longrein.rollout.play import Result
from longrein.rollout.scheduler import Round, Scheduler
from longrein.rollout.scores import reward_metrics, score
from longrein.system.running import Progress
from tests.records import empty_session, episode, task_ref

PASSED, VOID = Result("done", Grade(1.0, True)), Result("void", None, "the sandbox did not start")


class Sessions:
    @contextmanager
    def open(self, rules):
        yield empty_session(rules)


def scheduler(runner, **settings):
    return Scheduler(RolloutConfig(**settings), Sessions(), runner, Progress())


def round_of(tasks="a", step=1):
    return Round("train", step, [task_ref(name) for name in tasks], 8, Rules(0, 1.0, 8))


@pytest.mark.parametrize(("failures", "rewards"), [(1, [1] * 8), (2, [None] + [1] * 7)])
async def test_a_void_episode_is_retried_and_then_left_out_and_named(failures, rewards, caplog):
    results = [VOID] * failures + [PASSED] * 8

    async def runner(task, split, session):
        return results.pop(0)

    playing = scheduler(runner, concurrency=1)
    [group] = await playing.play(round_of())
    playing.check_voids([group])
    assert [episode.reward for episode in group] == rewards
    assert ("a: 1 void: the sandbox did not start" in caplog.text) == (None in rewards)


async def test_when_most_are_void_the_job_stops_with_the_cause():
    async def runner(task, split, session):
        return PASSED if task.id == "a" else VOID

    playing = scheduler(runner)
    with pytest.raises(JobError, match="16 of the last 24 episodes were void: the sandbox did not start"):
        playing.check_voids(await playing.play(round_of("abc")))


async def test_concurrency_is_bounded_and_each_episode_has_a_seed_of_its_own_that_repeats():
    running, seeds = set(), Counter()

    async def runner(task, split, session):
        running.add(session.rules.seed)
        seeds[session.rules.seed] += 1
        await asyncio.sleep(0)
        assert len(running) <= 3
        running.remove(session.rules.seed)
        return PASSED

    for step in (1, 2, 1):
        await scheduler(runner, concurrency=3).play(round_of("aa", step))
    assert Counter(seeds.values()) == {2: 16, 1: 16}


async def test_cancelling_a_round_cancels_a_grader_that_sleeps():
    ended = []

    async def runner(task, split, session):
        try:
            await asyncio.sleep(600)
        finally:
            ended.append(task.id)

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(scheduler(runner).play(round_of()), 0.05)
    assert len(ended) == 8


def test_each_epoch_takes_every_task_once_in_a_new_order():
    taken = [task.id for step in range(1, 8) for task in tasks_of_step(list(map(task_ref, range(7))), 0, step, 2)]
    assert sorted(taken[:7]) == sorted(taken[7:]) == list(range(7))
    assert taken[:7] != taken[7:]
    assert [task.id for task in tasks_of_step(list(map(task_ref, range(7))), 1, 1, 7)] != taken[:7]


def test_scores_keep_voids_apart():
    groups = [[episode(1), episode(0)], [episode(1), episode(None)], [episode(0), episode(0)], [episode(None)] * 2]
    assert asdict(score(groups)) == {
        "episodes": 8,
        "void": 3,
        "mean_reward": 2 / 5,
        "mean_reward_voids_as_zero": 2 / 8,
        "pass_at_k": 2 / 3,
        "pass_all_k": 1 / 3,
        "pass_hat_k": {1: 1 / 2, 2: 0},
        "outcomes": {"done": 5, "void": 3},
        "usage": {},
        "unparsed_tool_calls": 0,
        "refused_requests": 0,
        "tampered": 0,
        "tool_errors": 0,
        "grader_errors": 0,
    }


def test_success_counts_passes_and_not_partial_rewards():
    assert reward_metrics([[episode(1), episode(0.9), episode(0.9), episode(0), episode(None)]])["success"] == 1 / 4


def test_pass_hat_k_is_the_chance_that_k_episodes_all_pass():
    assert score([list(map(episode, (1, 1, 1, 0)))]).pass_hat_k == {1: 3 / 4, 2: 3 / 6, 3: 1 / 4, 4: 0}


def test_a_matcher_needs_all_its_values():
    episodes = [episode(1, outcome="max_calls"), episode(0, outcome="max_calls"), episode(1), episode(None)]
    assert list(map(Matcher(outcome="max_calls", passed=True).matches, episodes)) == [True, False, False, False]


@pytest.mark.parametrize(
    ("member", "cause"),
    [(episode(None), "void"), (episode(1), "algorithm.filter"), (episode(1, trained=True), "equal")],
)
def test_each_way_of_having_nothing_to_train_on_has_its_message(member, cause):
    assert cause in why_no_signal([[member, member]])
