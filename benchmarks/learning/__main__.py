"""`make learning`: how well longrein learns, against TRL and on multi-turn games that others wrote."""

import argparse
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import psutil

from benchmarks.learning import branching, games, gym, run, vision
from benchmarks.learning.curves import interval, relative_cost
from longrein.system.cpu import usable_cores

_RUN_BYTES = 7 * 10**9


def against_trl(folder):
    """Each run has all the cores, so the machine must be quiet."""
    python = _peer("gym")
    rows = "import sys; from benchmarks.learning import gym; gym.write_rows(sys.argv[1])"
    subprocess.run([python, "-c", rows, folder], check=True)
    (job := folder / "job.yaml").write_text(json.dumps(gym.CONFIG))
    ours, theirs = [], []
    for seed in range(3):
        ours.append(run.curve(folder / f"longrein-{seed}.json", "longrein", job, f"seed={seed}", python=python))
        theirs.append(run.curve(folder / f"trl-{seed}.json", "trl", folder, json.dumps({"seed": seed}), python=python))
    cost, low, high = relative_cost(ours, theirs, "seconds")
    return {
        "gym": {"longrein": _summary(ours), "trl": _summary(theirs)},
        "time_to_trl_reward": 1 / cost,
        "time_to_trl_reward_interval": [1 / high, 1 / low],
    }


def on_games(folder, names, seeds, settings, overrides):
    """Plain GRPO, and each override beside it."""
    python, report = _peer("games"), {"games": {}, "gym_gains": {}, "gym_gains_intervals": {}, "differences": {}}
    for name in names:
        job = _job(folder, name, python)
        start = [f"model={_warmed(job, python)}"] if name == "lake" else []
        curves = _curves(job, start, {"grpo": settings} | {choice: [*settings, choice] for choice in overrides}, seeds)
        report["games"] |= {f"{name} {choice}": _summary(own) for choice, own in curves.items()}
        gain, margin = report["games"][f"{name} grpo"][-1]["gain"]
        report["gym_gains"][name], report["gym_gains_intervals"][name] = gain, [gain - margin, gain + margin]
        for choice in overrides:
            pairs = zip(curves[choice], curves["grpo"], strict=True)
            report["differences"][f"{name} {choice}"] = interval([a[-1]["reward"] - b[-1]["reward"] for a, b in pairs])
    return report


def with_branching(folder, seeds, settings):
    job, curves = _job(folder, "lake", python := _peer("games")), {}
    for start, arms in (([f"model={_warmed(job, python)}"], branching.WARM), ([], branching.COLD)):
        curves |= _curves(job, start, {name: [*own, *settings] for name, own in arms.items()}, seeds)
    return {"branching": {name: _summary(own) for name, own in curves.items()}, **branching.report(curves)}


def _job(folder, name, python):
    (job := folder / f"{name}.yaml").write_text(json.dumps(games.config(name, python)))
    return job


def _curves(job, start, arms, seeds):
    """Each arm's curves. Runs of one seed get the same tasks in the same order, and run side by side on a core each."""

    def curve(given):
        return run.curve(
            job.with_name(quote(f"{job.stem}-{'-'.join(given)}.json", safe="=")),
            "longrein",
            job,
            *start,
            *given,
            threads=1,
        )

    with ThreadPoolExecutor(min(usable_cores(), psutil.virtual_memory().available // _RUN_BYTES) or 1) as pool:
        curves = list(pool.map(curve, [[*given, f"seed={seed}"] for seed in range(seeds) for given in arms.values()]))
    return {name: curves[number :: len(arms)] for number, name in enumerate(arms)}


def _warmed(job, python):
    with (demonstrations := job.with_suffix(".jsonl")).open("w") as file:
        subprocess.run([python, "-m", games.__name__], stdout=file, check=True)
    model = job.with_name("warm")
    run.curve(job.with_name("warm.json"), "longrein", job, f"out={model}", *games.warm_start(demonstrations), threads=1)
    return model


def _peer(name):
    installed = subprocess.run(["benchmarks/install-peer", name], stdout=subprocess.PIPE, text=True, check=True)
    return f"{installed.stdout.split()[-1]}/bin/python"


def _summary(curves):
    """For each point, the mean over the seeds and half the width of its 95% interval."""
    return [
        {"episodes": points[0]["episodes"]}
        | {key: interval([point[key] for point in points]) for key in points[0] if key != "episodes"}
        | {
            "gain": interval(
                [point["reward"] - curve[0]["reward"] for point, curve in zip(points, curves, strict=True)]
            )
        }
        for points in zip(*curves, strict=True)
    ]


def _print(report):
    for part in ("gym", "games", "branching"):
        for name, points in report.get(part, {}).items():
            for point in points:
                figures = (f"{key} {point[key][0]:.3f} ± {point[key][1]:.3f}" for key in ("reward", "gain", "seconds"))
                print(f"{part:6} {name:11} {point['episodes']:5} episodes  " + "  ".join(figures))
    for name in filter(report.get, ("time_to_trl_reward", "branch_tokens", "branch_seconds")):
        print("{} {:.2f} ({:.2f} to {:.2f})".format(name, report[name], *report[f"{name}_interval"]))
    for name, runs in report.get("vision", {}).items():
        print(
            "{}_gain {:.2f} ({:.2f} to {:.2f})".format(name, report[f"{name}_gain"], *report[f"{name}_gain_interval"])
        )
        for each in runs:
            print(f"  in {each['seconds']:.0f} s, with {each['cpu_seconds']:.0f} s of CPU time")
    for name, gain in report.get("gym_gains", {}).items():
        print("gym_gains {} {:.2f} ({:.2f} to {:.2f})".format(name, gain, *report["gym_gains_intervals"][name]))
    for name, (difference, margin) in report.get("differences", {}).items():
        print(f"{name}, less plain GRPO: {difference:+.3f} ± {margin:.3f}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument(
        "--only", choices=["trl", "games", "branching", "vision", *games.GAMES], help="run one benchmark, or one game"
    )
    parser.add_argument("--seeds", type=int, choices=range(1, 11), default=5, help="for each game")
    override = {"action": "append", "default": [], "metavar": "KEY=VALUE"}
    parser.add_argument("--set", **override, help="change every run of the games")
    parser.add_argument("--compare", **override, help="also play the games with this change, under the same seeds")
    parser.add_argument("--folder", type=Path, default="build/learning", help="a finished run in it is not repeated")
    parser.add_argument("--json", type=Path, help="write the report here")
    arguments, report = parser.parse_args(), {}
    names = [arguments.only] if arguments.only in games.GAMES else games.GAMES
    parts = {"trl": against_trl} if arguments.only in (None, "trl") else {}
    if arguments.only in (None, "games", *games.GAMES):
        parts["games"] = lambda folder: on_games(folder, names, arguments.seeds, arguments.set, arguments.compare)
    if arguments.only in (None, "branching"):
        parts["branching"] = lambda folder: with_branching(folder, arguments.seeds, arguments.set)
    if arguments.only in (None, "vision"):
        parts["vision"] = lambda folder: vision.on_screenshots(folder, arguments.seeds)
    for name, part in parts.items():
        (folder := arguments.folder.resolve() / name).mkdir(parents=True, exist_ok=True)
        report |= part(folder)
    _print(report)
    if arguments.json:  # JSON has no infinity, so a reward that was never reached costs null.
        arguments.json.write_text(re.sub("-?Infinity", "null", json.dumps(report, indent=2)))


if __name__ == "__main__":
    main()
