"""`make learning`: how well longrein learns, against TRL and on a multi-turn benchmark."""

import argparse
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product, repeat
from pathlib import Path

import psutil

from benchmarks.learning import gym, notes, run
from benchmarks.learning.curves import SEEDS, interval, relative_cost
from longrein.system.cpu import usable_cores

LOSSES, LOSS_STEPS = ("ppo", "dppo", "gspo", "cispo"), 16
_RUN_BYTES = 7 * 10**9


def against_trl(folder):
    """Each run has all the cores, so the machine must be quiet."""
    peer = subprocess.run(["benchmarks/install-peer", "gym"], stdout=subprocess.PIPE, text=True, check=True)
    python = f"{peer.stdout.split()[-1]}/bin/python"
    rows = "import sys; from benchmarks.learning import gym; gym.write_rows(sys.argv[1])"
    subprocess.run([python, "-c", rows, folder], check=True)
    (job := folder / "job.yaml").write_text(json.dumps(gym.CONFIG))
    ours, theirs = [], []
    for seed in SEEDS:
        ours.append(run.curve(folder / f"longrein-{seed}.json", "longrein", job, f"seed={seed}", python=python))
        theirs.append(run.curve(folder / f"trl-{seed}.json", "trl", folder, json.dumps({"seed": seed}), python=python))
    cost, low, high = relative_cost(ours, theirs, "seconds")
    return {
        "gym": {"longrein": _summary(ours), "trl": _summary(theirs)},
        "time_to_trl_reward": 1 / cost,
        "time_to_trl_reward_interval": [1 / high, 1 / low],
    }


def multi_turn(folder):
    """The runs of a seed start from one warm start. They are compared by episodes, so each takes one core."""
    notes.write_tasks(folder)
    (job := folder / "job.yaml").write_text(json.dumps(notes.CONFIG))
    short = [f"learner.steps={LOSS_STEPS}", f"validation.every={LOSS_STEPS}"]
    choices = {kind: [f"algorithm.selector.kind={kind}"] for kind in ("shuffle", "difficulty")}
    for loss, staleness in product(LOSSES, (0, 2)):
        choices[f"{loss}-{staleness}"] = [f"algorithm.loss.kind={loss}", f"rollout.max_staleness={staleness}", *short]
    del choices["ppo-0"]  # It is the start of `shuffle`.

    def curve(name, seed):
        warm = folder / f"warm-{seed}"
        overrides = [f"out={warm}", *notes.WARM_START] if name == "warm" else [f"model={warm}", *choices[name]]
        return run.curve(folder / f"{name}-{seed}.json", "longrein", job, f"seed={seed}", *overrides, threads=1)

    with ThreadPoolExecutor(min(usable_cores(), psutil.virtual_memory().available // _RUN_BYTES) or 1) as pool:
        list(pool.map(curve, repeat("warm"), SEEDS))
        started = {name: pool.map(curve, repeat(name), SEEDS) for name in choices}
        curves = {name: list(own) for name, own in started.items()}
    episodes = {point["episodes"] for point in curves["ppo-2"][0]}
    curves["ppo-0"] = [[point for point in curve if point["episodes"] in episodes] for curve in curves["shuffle"]]
    cost, *bounds = relative_cost(curves["difficulty"], curves["shuffle"], "episodes")
    return {
        "notes": {name: _summary(own) for name, own in curves.items()},
        "difficulty_episodes": cost,
        "difficulty_episodes_interval": bounds,
    }


def _summary(curves):
    """For each point, the mean over the seeds and half the width of its 95% interval."""
    return [
        {"episodes": points[0]["episodes"]}
        | {key: interval([point[key] for point in points]) for key in ("seconds", "reward")}
        | {
            "gain": interval(
                [point["reward"] - curve[0]["reward"] for point, curve in zip(points, curves, strict=True)]
            )
        }
        for points in zip(*curves, strict=True)
    ]


def _print(report):
    for part in ("gym", "notes"):
        for name, points in report.get(part, {}).items():
            for point in points:
                figures = (f"{key} {point[key][0]:.3f} ± {point[key][1]:.3f}" for key in ("reward", "gain", "seconds"))
                print(f"{part:6} {name:11} {point['episodes']:5} episodes  " + "  ".join(figures))
    for name in ("time_to_trl_reward", "difficulty_episodes"):
        if name in report:
            print("{} {:.2f} ({:.2f} to {:.2f})".format(name, report[name], *report[f"{name}_interval"]))


def main():
    parts = {"trl": against_trl, "agent": multi_turn}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--only", choices=parts, help="run one of the two benchmarks")
    parser.add_argument("--folder", type=Path, default="build/learning", help="a finished run in it is not repeated")
    parser.add_argument("--json", type=Path, help="write the report here")
    arguments, report = parser.parse_args(), {}
    for name in [arguments.only] if arguments.only else parts:
        (folder := arguments.folder.resolve() / name).mkdir(parents=True, exist_ok=True)
        report |= parts[name](folder)
    _print(report)
    if arguments.json:  # JSON has no infinity, so a reward that was never reached costs null.
        arguments.json.write_text(json.dumps(report, indent=2).replace("Infinity", "null"))


if __name__ == "__main__":
    main()
