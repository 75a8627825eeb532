"""The `compare` job: two runs' latest held-out rewards, task by task."""

from pathlib import Path

from longrein.core.errors import InputError
from longrein.rollout import uncertainty
from longrein.runs.folder import RunFolder


def compare(first: Path, second: Path) -> uncertainty.Comparison:
    rewards = held_out_rewards(first), held_out_rewards(second)
    if rewards[0].keys().isdisjoint(rewards[1]):
        raise InputError(f"{first} and {second} have no held-out task in common")
    return uncertainty.compare(*rewards)


def held_out_rewards(run: Path) -> dict[str, float]:
    with RunFolder(run).reading() as database:
        if not (rewards := database.rewards("val", database.last_step("val"))):
            raise InputError(f"{run} has no held-out episode with a reward")
        return rewards
